"""Which files a configuration exports. The Snakefile asks this, so nothing here opens a file."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from rollmill.core.config import Config
from rollmill.core.config.exports import held_out_refusal
from rollmill.core.config.references import ancestors, mixed_stages, require_known
from rollmill.core.config.stages import Stage
from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError, InputError
from rollmill.core.plan import Plan, Round, Tree
from rollmill.core.task import TRAIN_SPLIT
from rollmill.store.layout import Layout

Kind = Literal["pairs", "sft", "kto", "groups", "gold"]

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Dataset:
    """One JSONL file of messages, and the other forms in which its rows are written."""

    kind: Kind
    stage: Stage
    path: Path
    rendered: Path | None = None
    tinker: Path | None = None

    @property
    def pairs_episodes(self) -> bool:
        return self.kind == "pairs" and self.stage.many_turn

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.path, self.rendered, self.tinker) if path]


@dataclass(frozen=True)
class RlFolder:
    config: Config
    path: Path
    mixed_in: Round | None  # the round whose mixed groups choose the tasks

    @property
    def prompts(self) -> Path:
        return self.path / "train_prompts.jsonl"

    @property
    def parquet(self) -> Path:
        return self.path / "train.parquet"

    @property
    def compute_score(self) -> Path:
        return self.path / "compute_score.py"

    @property
    def by_stage(self) -> dict[str, Path]:
        """Only where families begin with different stages, whose models are trained apart."""
        stages = opening_stages(self.config)
        return {
            stage.name: self.path / "stages" / f"{stage.name}.jsonl" for stage in stages if len(stages) > 1
        }

    @property
    def rendered(self) -> dict[str, Path]:
        """Any other template than a bare format's needs the model's files, which only a round has."""
        stages = [stage.name for stage in opening_stages(self.config) if _needs_strings(self.config, stage)]
        names = stages if self.mixed_in else self._bare_stages
        return {name: self.path / "rendered" / f"{name}.jsonl" for name in names}

    @property
    def chat_templates(self) -> dict[str, Path]:
        return {name: self.path / "chat_templates" / f"{name}.jinja" for name in self._bare_stages}

    @property
    def files(self) -> list[Path]:
        by_stage = (self.by_stage, self.rendered, self.chat_templates)
        return [
            self.prompts,
            self.parquet,
            self.compute_score,
            *(p for each in by_stage for p in each.values()),
        ]

    @property
    def _bare_stages(self) -> list[str]:
        return [stage.name for stage in opening_stages(self.config) if _is_bare(self.config, stage)]


def export_files(config: Config, tree: Tree) -> list[Path]:
    """Everything that one round's train tree gives."""
    files = [path for dataset in tree_datasets(config, tree) for path in dataset.files]
    mixed = rl_folder(config, tree.round).files if config.exports.mixed_only else []
    return [*files, *mixed, round_folder(config, tree.round) / MANIFEST]


def rl_prompt_files(config: Config) -> list[Path]:
    """None without a train split."""
    folder = rl_folder(config)
    return (
        [*folder.files, folder.path / MANIFEST, Layout(config.output).rl_validation]
        if TRAIN_SPLIT in config.splits
        else []
    )


def gold_sft_files(config: Config) -> list[Path]:
    files = [path for dataset in gold_datasets(config) for path in dataset.files]
    return [*files, gold_folder(config) / MANIFEST] if files else []


def training_file(config: Config, round_: Round, stage: str) -> Path:
    """The file, of messages, that the stage's recipe for this round trains on."""
    recipe = Plan(config).recipes(round_)[stage]
    if recipe.method == "grpo":
        folder = rl_folder(config, round_.previous if config.exports.mixed_only else None)
        return folder.by_stage.get(stage, folder.prompts)
    if _trains_on_gold(recipe, round_):
        return gold_folder(config) / f"{stage}.jsonl"
    name = f"sft/{stage}" if recipe.method == "sft" else f"pairs/{recipe.data}"
    return round_folder(config, round_.previous) / f"{name}.jsonl"


def round_folder(config: Config, round_: Round) -> Path:
    return Layout(config.output).export / round_.name


def gold_folder(config: Config) -> Path:
    return Layout(config.output).export / "gold"


def rl_folder(config: Config, mixed_in: Round | None = None) -> RlFolder:
    parent = round_folder(config, mixed_in) if mixed_in else Layout(config.output).export
    return RlFolder(config, parent / "rl", mixed_in)


def tree_datasets(config: Config, tree: Tree) -> list[Dataset]:
    require_train(tree.split)
    check_exports(config)
    exports, folder = config.exports, round_folder(config, tree.round)

    def dataset(kind: Kind, stage_name: str, name: str) -> Dataset:
        stage, file = config.stage(stage_name), f"{name}.jsonl"
        needs_mask = kind == "pairs" and stage.many_turn and not config.models[stage.model].is_chat
        has_twin = needs_mask or (kind != "groups" and _needs_strings(config, stage))
        rendered = folder / kind / "rendered" / file if has_twin else None
        for_tinker = kind == "pairs" and exports.tinker and not stage.many_turn
        tinker = folder / kind / "tinker" / file if for_tinker else None
        return Dataset(kind, stage, folder / kind / file, rendered, tinker)

    needed = [
        stage
        for round_, stage, recipe in _recipes(config)
        if round_.previous == tree.round and recipe.method == "sft" and not _trains_on_gold(recipe, round_)
    ]
    # A later stage has many times the prompts, and each would have to be tokenised.
    usual = [
        s
        for s in config.stages
        if s.many_turn or ((s.k > 1 or s.name in mixed_stages(config)) and s in opening_stages(config))
    ]
    groups = [stage.name for stage in usual if not _why_not(config, "groups", stage)]
    by_kind: dict[Kind, Iterable[str]] = {
        "sft": [*exports.sft, *needed],
        "kto": exports.kto,
        "groups": groups if exports.groups is None else exports.groups,
    }
    return [dataset("pairs", pair_set.stage, pair_set.name) for pair_set in config.pairs] + [
        dataset(kind, name, name) for kind, names in by_kind.items() for name in dict.fromkeys(names)
    ]


def gold_datasets(config: Config) -> list[Dataset]:
    check_exports(config)
    needed = [stage for round_, stage, recipe in _recipes(config) if _trains_on_gold(recipe, round_)]
    folder = gold_folder(config)
    return [
        Dataset(
            "gold",
            stage,
            folder / f"{stage.name}.jsonl",
            folder / "rendered" / f"{stage.name}.jsonl" if _is_bare(config, stage) else None,
        )
        for stage in map(config.stage, dict.fromkeys([*config.exports.gold_sft, *needed]))
    ]


def require_train(split: str) -> None:
    if split != TRAIN_SPLIT:
        raise InputError(f"Refused: {held_out_refusal(split)}")


def refuse_rl_prompts() -> NoReturn:
    raise ConfigError(
        "data: RL prompts come only from a file with `split: train`. Held-out splits are never exported."
    )


def check_exports(config: Config) -> None:
    """Every stage that `exports` names exists and can give what is asked of it."""
    for key in ("sft", "gold_sft", "kto", "groups"):
        for name in getattr(config.exports, key) or ():
            require_known(f"exports.{key}", "stage", name, (stage.name for stage in config.stages))
            if problem := _why_not(config, key, config.stage(name)):
                raise ConfigError(f"exports.{key}: {problem}")
    for stage in config.stages if config.exports.rendered else ():
        if not config.models[stage.model].has_template:
            raise ConfigError(f"exports.rendered: it needs a chat template. Set models.{stage.model}.model.")
    for stage in config.stages if config.exports.check else ():
        if config.models[stage.model].is_chat:
            raise ConfigError(
                f"exports.check: it counts tokens. {no_token_ids(stage)} "
                "Use `rollmill check-export` with the model that you will train."
            )
        if config.models[stage.model].model is None:
            raise ConfigError(
                f"exports.check: it counts tokens. Name the tokenizer in models.{stage.model}.model."
            )


def _why_not(config: Config, key: str, stage: Stage) -> str | None:
    if TRAIN_SPLIT not in config.splits:
        return "only the `train` split is exported, and `data` has none."
    if key == "gold_sft" and stage not in opening_stages(config):
        return f"a gold reply answers only a first stage of one turn, which '{stage.name}' is not."
    if key == "kto" and stage.selects:
        return (
            f"the selector '{stage.name}' often sees only wrong answers, and every choice would be "
            "labelled bad. Export it with `sft` or a pair set."
        )
    if key == "groups" and mixes_temperatures(stage):
        return (
            f"stage '{stage.name}' mixes temperatures, so its samples come from several policies "
            "and their advantages would be biased. Give it one temperature."
        )
    if key == "groups" and config.models[stage.model].is_chat:
        return f"groups hold token ids. {no_token_ids(stage)} Export it with `sft`, `kto` or a pair set."
    if key == "groups" and config.models[stage.model].model is None:
        return f"groups hold token ids. Name the tokenizer in models.{stage.model}.model."
    return None


def no_token_ids(stage: Stage) -> str:
    return f"Stage '{stage.name}' has no token ids, as a chat API shows neither its template nor its tokens."


def _recipes(config: Config) -> list[tuple[Round, str, Recipe]]:
    plan = Plan(config)
    return [(round_, *entry) for round_ in plan.rounds for entry in plan.recipes(round_).items()]


def _trains_on_gold(recipe: Recipe, round_: Round) -> bool:
    return recipe.method == "sft" and (recipe.data == "gold" or round_.index == 0)


def opening_stages(config: Config) -> list[Stage]:
    return [stage for stage in config.stages if not stage.many_turn and not ancestors(config, stage)]


def _needs_strings(config: Config, stage: Stage) -> bool:
    model = config.models[stage.model]
    return not model.is_chat and bool(config.exports.rendered or model.chat_format or model.chat_template)


def _is_bare(config: Config, stage: Stage) -> bool:
    """Such prompts can be rendered without the model's files."""
    model = config.models[stage.model]
    return bool(model.chat_format and not model.chat_template)


def mixes_temperatures(stage: Stage) -> bool:
    return len(set(stage.temperatures[: stage.max_k or stage.k])) > 1
