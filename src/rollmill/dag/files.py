"""The files and resources of each rule."""

import re
from pathlib import Path
from typing import NoReturn

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.references import ancestors
from rollmill.core.config.section import NAME_PATTERN
from rollmill.core.config.stages import Stage
from rollmill.core.errors import exit_on_error
from rollmill.core.ids import digest
from rollmill.core.plan import Plan, Tree
from rollmill.dag.conda import environment_file
from rollmill.dag.contexts import context_mark
from rollmill.dag.triggers import Triggers
from rollmill.engines.gpus import place_on_gpus
from rollmill.environments.loader import Environments
from rollmill.signals.exports import paths as exports
from rollmill.store.layout import Layout, PairTable, StageTable, TreeTable

FUSED_GRADERS = 3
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
    def needs_hub_to_prepare(self) -> bool:
        return any(source.prompts and not Path(source.prompts).exists() for source in self.config.data)

    def rule_name(self, step: str, subject: str) -> str:
        return f"{step}_{subject}".replace("/", "_")

    def conda(self, *stages: str) -> str:
        """For a job that samples these stages. Only a model in the job's own process needs torch."""
        engines = {self.config.models[self.config.stage(name).model].engine for name in stages}
        return environment_file("train" if "transformers" in engines else "rollmill")

    @property
    def training_conda(self) -> str:
        return environment_file("train")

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

    def model(self, tree: str, stage: str) -> Path:
        return self.layout.model_for(self.plan, self.plan.tree(tree).round, stage)

    def context_mark(self, tree: str, stage: str, shard: str) -> str:
        return context_mark(self.layout, tree, stage, shard)

    def tables_above(self, tree: str, stage: str, shard: str) -> list[Path]:
        return self._tables_of(tree, ancestors(self.config, self.config.stage(stage)), shard)

    def tables_to_render(self, tree: str, stage: str, shard: str) -> list[Path]:
        """A selector's later prompts depend on its replies, so it is rendered after it is sampled."""
        own = [self.layout.stage_table(tree, stage, "samples", shard)]
        return [*self.tables_above(tree, stage, shard), *(own if self.config.stage(stage).selects else ())]

    def tables_to_generate(self, tree: str, stage: str, shard: str) -> list[Path]:
        """The prompts or, in order to run a knockout or to decide on extra samples, the tree above."""
        settings, above = self.plan.stage(self.plan.tree(tree), stage), self.tables_above(tree, stage, shard)
        prompts, nodes = (self.layout.stage_table(tree, stage, each, shard) for each in _STAGE_TABLES[:2])
        if settings.selects:
            return above
        return [prompts, nodes, *above] if settings.is_adaptive else [prompts]

    def tables_to_grade(self, tree: str, stage: str, shard: str) -> list[Path]:
        """A choice is graded as the answer that it names."""
        nodes, samples = (self.layout.stage_table(tree, stage, each, shard) for each in _STAGE_TABLES[1:3])
        selects = self.config.stage(stage).selects
        return [samples, nodes, *self.tables_above(tree, stage, shard)] if selects else [samples]

    def stage_tables(self, tree: str, shard: str) -> list[Path]:
        return self._tables_of(tree, list(self.config.stages), shard)

    def tree_tables(self, tree: str, shard: str | None = None) -> list[Path]:
        """Everything stored of a finished tree, or of one shard of it."""
        tables = []
        for each in self._shards(shard):
            tables += self.stage_tables(tree, each)
            tables += [self.layout.tree_table(tree, table, each) for table in _TREE_TABLES]
        return tables

    def pair_tables(self, tree: str, shard: str | None = None) -> list[Path]:
        return [
            self.layout.pair_table(tree, pair_set.name, table, each)
            for each in self._shards(shard)
            for pair_set in self.config.pairs
            for table in _PAIR_TABLES
        ]

    def export_files(self, tree: Tree) -> list[Path]:
        return exports.export_files(self.config, tree)

    def rl_prompt_files(self) -> list[Path]:
        return exports.rl_prompt_files(self.config)

    def refuse_rl_prompts(self) -> NoReturn:
        with exit_on_error():
            exports.refuse_rl_prompts()

    def gold_sft_files(self) -> list[Path]:
        return exports.gold_sft_files(self.config)

    def prediction_files(self, tree: Tree | None = None) -> list[Path]:
        return [
            path
            for each in ([tree] if tree else self.plan.trees)
            for name in dict.fromkeys(stage.environment for stage in self.config.stages)
            for _, paths in self.layout.predictions(
                self.config, each, self.environments[name].prediction_suffixes
            )
            for path in paths
        ]

    def training_base(self, round_name: str, stage: str) -> Path:
        return self.layout.model_for(self.plan, self.plan.round(round_name).previous, stage)

    def training_rows(self, round_name: str, stage: str) -> Path:
        return exports.training_file(self.config, self.plan.round(round_name), stage)

    def generate_threads(self, stage: str, *, on_cluster: bool) -> int:
        """Snakemake lowers these to the cores that it has."""
        settings = self.config.stage(stage)
        model = self.config.models[settings.model]
        own = 8 if model.engine == "transformers" else 4 if settings.many_turn or settings.is_adaptive else 1
        # vLLM keeps a server, a scheduler and a worker for each GPU busy, and a cluster confines it to what
        # was asked for. On a workstation, counting those would leave GPUs idle.
        return own + 2 + max(model.job_gpus, 1) if on_cluster and model.engine == "vllm" else own

    def grade_threads(self, stage: str) -> int:
        return 4 if self.config.stage(stage).output == "answer" else 1

    def generate_gpus(self, stage: str) -> int:
        return self.config.models[self.config.stage(stage).model].job_gpus

    def fused_threads(self, *, on_cluster: bool) -> int:
        stages = self.config.stages
        return (
            max(self.generate_threads(stage.name, on_cluster=on_cluster) for stage in stages) + FUSED_GRADERS
        )

    def fused_models(self, tree: str) -> list[Model]:
        """What a fused job holds at once. If it loads them in turn, the largest."""
        models = self.plan.models((own := self.plan.tree(tree)).round)
        return [max(models, key=lambda model: model.job_gpus)] if self.plan.loads_in_turn(own) else models

    def fused_gpus(self, tree: str) -> int:
        return len({gpu for place in place_on_gpus(self.fused_models(tree)) for gpu in place})

    def training_gpus(self, round_name: str, stage: str) -> int:
        return self.plan.recipes(self.plan.round(round_name))[stage].job_gpus(self.generate_gpus(stage))

    def _tables_of(self, tree: str, stages: list[Stage], shard: str) -> list[Path]:
        return [
            self.layout.stage_table(tree, s.name, table, shard) for s in stages for table in _STAGE_TABLES
        ]

    def _shards(self, shard: str | None) -> list[str]:
        return [str(index) for index in range(self.config.shards)] if shard is None else [shard]
