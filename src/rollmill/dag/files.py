"""The files and resources of each rule."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.references import ancestors, frozen_stages
from rollmill.core.config.section import NAME_PATTERN
from rollmill.core.config.stages import Stage
from rollmill.core.errors import exit_on_error
from rollmill.core.ids import digest
from rollmill.core.plan import Plan, RolloutSet, Round
from rollmill.dag import workflow_folder
from rollmill.dag.triggers import Triggers
from rollmill.engines.gpus import SHARED_CAPACITY, place_on_gpus
from rollmill.engines.sharing import held_models
from rollmill.environments.loader import Environments
from rollmill.environments.reading import read_questions
from rollmill.exports import paths as exports
from rollmill.store.layout import SAMPLED_TABLES, Layout, PairTable, StageTable, TreeTable

GRADING_THREADS = 3  # of a job that grades between its stages
_STAGE_TABLES: tuple[StageTable, ...] = ("prompts", "nodes", "samples", "grades")
_TREE_TABLES: tuple[TreeTable, ...] = ("standings", "leaves", "credit", "scores")
_PAIR_TABLES: tuple[PairTable, ...] = ("pairs", "pair_yield")


class Dag:
    def __init__(self, config: Config) -> None:
        self.config, self.plan, self.layout = config, Plan(config), Layout(config.output)
        self.environments = Environments.of(config)
        self.triggers = Triggers(self.plan, self.environments)

    @property
    def wildcard_patterns(self) -> dict[str, str]:
        return {
            "tree": "|".join(re.escape(tree.name) for tree in self.plan.trees),
            "round": "|".join(re.escape(round_.name) for round_ in self.plan.rounds),
            "stage": NAME_PATTERN,
            "model": NAME_PATTERN,
            "shard": r"\d+",
        }

    @property
    def needs_network_to_prepare(self) -> bool:
        """Only the audit finds out which tasks take the places of those that it excludes from a `sample`."""
        return any(
            (source.prompts and not Path(source.prompts).exists())
            or (source.sample and str(source.path) in self._files_with_images)
            for source in self.config.data
        )

    def fetched_images(self) -> list[Path]:
        return [self.layout.fetched_images] if self._files_with_images else []

    @cached_property
    def _files_with_images(self) -> set[str]:
        if all(stage.environment != "bash" for stage in self.config.stages):
            return set()
        with exit_on_error():
            return {t.source for t in read_questions(self.config.data, self.environments) if t.has_image}

    @cached_property
    def is_fused(self) -> bool:
        """Whether one job takes all stages of a shard. Otherwise each stage has jobs of its own."""
        config, stages = self.config, self.config.stages
        if len(stages) == 1 or config.budget:  # one job must see every group to share a budget out
            return len(stages) > 1
        if config.fuse is not None:
            return config.fuse
        asked = self.environments.asked(stages)
        return all(_go_together(held_models(self.plan, each, stages, asked)) for each in self.plan.rounds)

    def stages_of(self, wildcards: Mapping[str, str]) -> list[str]:
        """The stages whose tables a generate or grade job writes."""
        return [stage.name for stage in self.config.stages] if self.is_fused else [wildcards["stage"]]

    def grown(self, wildcards: Mapping[str, str]) -> list[Stage]:
        """The stages that a generate job may sample."""
        return self.plan.grown_for(self.plan.tree(wildcards["tree"]), self.stages_of(wildcards))

    def models_of(self, stages: Sequence[Stage]) -> list[str]:
        """Those that a generate job samples from, or that its environments ask."""
        return list(dict.fromkeys([*(stage.model for stage in stages), *self.environments.asked(stages)]))

    def place(self, tree: str = "{tree}", stage: str = "{stage}", shard: str = "{shard}") -> list[str]:
        """The wildcards of the jobs that sample and grade this stage."""
        return [tree, shard] if self.is_fused else [tree, stage, shard]

    def written(self, *tables: StageTable) -> list[Path]:
        """The outputs of a rule that writes these tables of its stages."""
        names = self.stages_of({"stage": "{stage}"})
        return [self.layout.stage_table("{tree}", name, each, "{shard}") for name in names for each in tables]

    def rule_name(self, step: str, subject: str) -> str:
        return f"{step}_{subject}".replace("/", "_")

    def conda(self, *stages: Stage) -> str:
        """For a job that samples these stages. Only a model in the job's own process needs torch."""
        engines = {self.config.models[name].engine for name in self.models_of(stages)}
        return _environment_file("train" if "transformers" in engines else "rollmill")

    @property
    def training_conda(self) -> str:
        return _environment_file("train")

    def memory_marker(self) -> Path:
        """As old as Snakemake's memory of this output.

        With `.snakemake/` gone, Snakemake cannot tell that a setting changed and would keep stale results.
        A new marker reruns every job instead, and those take their rows from the cache.
        """
        marker = Path(".snakemake/rollmill") / digest(str(self.config.output))
        if not marker.exists():
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        return marker

    def to_generate(self, job: Mapping[str, str]) -> list[Path]:
        """The models, and the tree that earlier jobs have grown."""
        models = self._stage_models(self.plan.tree(job["tree"]).round, self.grown(job))
        return [*models, *self._fetched(self.environments.asked(self.grown(job))), *self._above(job)]

    def to_grade(self, job: Mapping[str, str]) -> list[Path]:
        """A choice is graded as the answer that it names, so a selector needs the tree above it."""
        names = self.stages_of(job)
        own = [
            self.layout.stage_table(job["tree"], e, t, job["shard"]) for e in names for t in SAMPLED_TABLES
        ]
        own += self._fetched(self.environments.asked(map(self.config.stage, names), in_episodes=False))
        return [*own, *(self._above(job) if self.config.stage(names[-1]).selects else ())]

    def stage_tables(self, tree: str, shard: str | None = None) -> list[Path]:
        stages = list(self.config.stages)
        return [path for each in self._shards(shard) for path in self._tables_of(tree, stages, each)]

    def credit_tables(self, tree: str, shard: str | None = None) -> list[Path]:
        return [self.layout.tree_table(tree, t, each) for each in self._shards(shard) for t in _TREE_TABLES]

    def tree_tables(self, tree: str, shard: str | None = None) -> list[Path]:
        """Everything stored of a finished tree, or of one shard of it."""
        return [*self.stage_tables(tree, shard), *self.credit_tables(tree, shard)]

    def pair_tables(self, tree: str, shard: str | None = None) -> list[Path]:
        return [
            self.layout.pair_table(tree, pair_set.name, table, each)
            for each in self._shards(shard)
            for pair_set in self.config.pairs
            for table in _PAIR_TABLES
        ]

    def export_files(self, tree: RolloutSet) -> list[Path]:
        return exports.export_files(self.config, tree)

    def rl_prompt_files(self) -> list[Path]:
        return exports.rl_prompt_files(self.config)

    def refuse_rl_prompts(self) -> NoReturn:
        with exit_on_error():
            exports.refuse_rl_prompts()

    def gold_sft_files(self) -> list[Path]:
        return exports.gold_sft_files(self.config)

    def prediction_files(self, tree: RolloutSet) -> list[Path]:
        return [
            path
            for name in dict.fromkeys(stage.environment for stage in self.config.stages)
            for _, paths in self.layout.predictions(
                self.config, tree, self.environments[name].prediction_formats
            )
            for path in paths
        ]

    def training_base(self, round_name: str, stage: str) -> Path:
        return self.layout.model_for(self.plan, self.plan.round(round_name).previous, stage)

    def training_others(self, round_name: str, name: str) -> list[Path]:
        """The models that an online recipe samples from or asks, besides the one that it trains."""
        config, round_ = self.config, self.plan.round(round_name)
        if not (recipe := self.plan.recipes(round_)[name]).is_online:
            return []
        above, below = frozen_stages(config, config.stage(name), recipe.signal)
        asked = self.environments.asked([*above, config.stage(name), *below])
        return [*self._stage_models(round_.previous, [*above, *below]), *self._fetched(asked)]

    def training_rows(self, round_name: str, stage: str) -> Path:
        return exports.training_file(self.config, self.plan.round(round_name), stage)

    def generate_threads(self, job: Mapping[str, str], *, on_cluster: bool) -> int:
        """Snakemake lowers these to the cores that it has."""
        stages, tree = self.grown(job), self.plan.tree(job["tree"])

        def threads(stage: Stage, model: Model) -> int:
            executes = stage.many_turn or stage.is_adaptive or self.plan.asking_for_more(tree, [stage.name])
            own = 8 if model.engine == "transformers" else 4 if executes else 1
            # vLLM keeps a server, a scheduler and a worker for each GPU busy, and a cluster confines it to
            # what was asked for. On a workstation, counting those would leave GPUs idle.
            return own + 2 + max(model.job_gpus, 1) if on_cluster and model.engine == "vllm" else own

        most = max(threads(e, self.config.models[name]) for e in stages for name in self.models_of([e]))
        return most + GRADING_THREADS * (len(stages) > 1)

    def grade_threads(self, job: Mapping[str, str]) -> int:
        return 4 if any(self.config.stage(name).output == "answer" for name in self.stages_of(job)) else 1

    def held_models(self, job: Mapping[str, str]) -> list[Model]:
        stages = self.grown(job)
        return held_models(
            self.plan, self.plan.tree(job["tree"]).round, stages, self.environments.asked(stages)
        )

    def generate_gpus(self, job: Mapping[str, str]) -> int:
        return len({gpu for place in place_on_gpus(self.held_models(job)) for gpu in place})

    @property
    def generate_jobs(self) -> list[dict[str, str]]:
        """Wildcards that stand for every generate job."""
        return [{"tree": tree.name, "stage": e.name} for tree in self.plan.trees for e in self.config.stages]

    def training_gpus(self, round_name: str, stage: str) -> int:
        model = self.config.models[self.config.stage(stage).model]
        return self.plan.recipes(self.plan.round(round_name))[stage].job_gpus(model.job_gpus)

    def _stage_models(self, round_: Round, stages: Sequence[Stage]) -> list[Path]:
        return [
            self.layout.model_for(self.plan, round_, stage.name)
            for stage in stages
            if self.config.models[stage.model].has_files or self.plan.trained_for(round_, stage.name)
        ]

    def _fetched(self, names: Sequence[str]) -> list[Path]:
        return [self.layout.fetched_model(name) for name in names if self.config.models[name].has_files]

    def _above(self, job: Mapping[str, str]) -> list[Path]:
        first = self.config.stage(self.stages_of(job)[0])
        return self._tables_of(job["tree"], ancestors(self.config, first), job["shard"])

    def _tables_of(self, tree: str, stages: list[Stage], shard: str) -> list[Path]:
        return [
            self.layout.stage_table(tree, s.name, table, shard) for s in stages for table in _STAGE_TABLES
        ]

    def _shards(self, shard: str | None) -> list[str]:
        return [str(index) for index in range(self.config.shards)] if shard is None else [shard]


def _environment_file(name: str) -> str:
    """For `--sdm conda`: the one that `rollmill init` wrote here, or else the one that ships."""
    own = Path("envs", f"{name}.yaml")
    return str(own.absolute() if own.is_file() else workflow_folder() / own)


def _go_together(models: Sequence[Model]) -> bool:
    """Whether a job can hold them all on the GPUs that one needs, with none idle while a server answers."""
    local = [model for model in models if model.loads_weights]
    if local and any(model.engine == "server" for model in models):
        return False
    shares = [model.gpu_memory_share for model in local]
    return len(local) <= 1 or sum(shares) <= SHARED_CAPACITY + 1e-9
