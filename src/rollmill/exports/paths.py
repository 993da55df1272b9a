"""The table of exports, and the files that a configuration takes from it.

The Snakefile asks this, so nothing here opens a file or imports what makes the rows.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors, mixed_stages, require_known
from rollmill.core.config.stages import Stage
from rollmill.core.config.training import Recipe, held_out_refusal
from rollmill.core.errors import ConfigError, InputError
from rollmill.core.plan import Plan, RolloutSet, Round
from rollmill.core.task import TRAIN_SPLIT
from rollmill.store.layout import Layout

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Form:
    """Another way to write an export's rows, in a folder beside its file."""

    folder: str
    applies: Callable[[Config, Stage], bool]
    rows: str  # the function in `exports.rows` that turns the export's rows into these


@dataclass(frozen=True)
class Export:
    name: str  # and the key of the config's `exports`, if that has one, which lists its stages
    folder: str  # under `export/`. With `{round}`, its rows come from that round's tree, else from the tasks
    rows: str  # the function in `exports.rows` that makes them
    unasked: Callable[[Config, Round | None], Mapping[str, str]] = lambda config, round_: {}
    """The files that are written though the key does not list them, each with its stage."""
    refusal: Callable[[Config, Stage], str | None] = lambda config, stage: None
    forms: tuple[Form, ...] = ()
    trainers: tuple[str, ...] = ()  # that `exports.check` may put it through

    def listed(self, config: Config) -> Iterable[str]:
        return getattr(config.exports, self.name, None) or ()


def _pair_sets(config: Config, round_: Round | None) -> dict[str, str]:
    return {pair_set.name: pair_set.stage for pair_set in config.pairs}


def _for_sft_recipes(config: Config, sampled_in: Round | None) -> dict[str, str]:
    plan = Plan(config)
    return {
        stage: stage
        for round_ in plan.rounds
        for stage, recipe in plan.recipes(round_).items()
        if recipe.method == "sft"
        and sampled_in == (None if _trains_on_gold(recipe, round_) else round_.previous)
    }


def _for_grpo_recipes(config: Config, sampled_in: Round | None) -> dict[str, str]:
    plan = Plan(config)
    return {
        stage: stage
        for round_ in plan.rounds
        for stage, recipe in plan.recipes(round_).items()
        if sampled_in == round_.previous and _trains_on_tree_prompts(config, stage, recipe)
    }


def _usual_groups(config: Config, round_: Round | None) -> dict[str, str]:
    """A later stage has many times the prompts, and each would have to be tokenised."""
    opening, mixed = opening_stages(config), mixed_stages(config)
    return {
        stage.name: stage.name
        for stage in (config.stages if config.exports.groups is None else ())
        if stage.many_turn or (stage in opening and (stage.k > 1 or stage.name in mixed))
        if not _why_no_groups(config, stage)
    }


def _why_no_gold(config: Config, stage: Stage) -> str | None:
    if stage not in opening_stages(config):
        return f"a gold reply answers only a first stage of one turn, which '{stage.name}' is not."
    return None


def _why_no_prompts(config: Config, stage: Stage) -> str | None:
    if stage in opening_stages(config):
        return f"the prompts of the first stage '{stage.name}' are always written, to export/rl."
    if not stage.is_scored_alone:
        return (
            f"a reward function scores one answer, which '{stage.name}' does not give. "
            "Train it with `method: grpo` or `rollmill.Online`."
        )
    return None


def _why_no_labels(config: Config, stage: Stage) -> str | None:
    if stage.selects:
        return (
            f"the selector '{stage.name}' often sees only wrong answers, and every choice would be "
            "labelled bad. Export it with `sft` or a pair set."
        )
    return None


def _why_no_groups(config: Config, stage: Stage) -> str | None:
    if mixes_temperatures(stage):
        return (
            f"stage '{stage.name}' mixes temperatures, so its samples come from several policies "
            "and their advantages would be biased. Give it one temperature."
        )
    if config.models[stage.model].is_chat:
        return f"groups hold token ids. {no_token_ids(stage)} Export it with `sft`, `kto` or a pair set."
    if config.models[stage.model].model is None:
        return f"groups hold token ids. Name the tokenizer in models.{stage.model}.model."
    return None


def _needs_strings(config: Config, stage: Stage) -> bool:
    model = config.models[stage.model]
    return not model.is_chat and bool(config.exports.rendered or model.chat_format or model.chat_template)


def _is_bare(config: Config, stage: Stage) -> bool:
    """Such prompts can be rendered without the model's files."""
    model = config.models[stage.model]
    return bool(model.chat_format and not model.chat_template)


def _pairs_need_strings(config: Config, stage: Stage) -> bool:
    return not stage.many_turn and _needs_strings(config, stage)


def _needs_mask(config: Config, stage: Stage) -> bool:
    return stage.many_turn and not config.models[stage.model].is_chat


def _suits_tinker(config: Config, stage: Stage) -> bool:
    return config.exports.tinker and not stage.many_turn


RENDERED = "rendered"
_STRINGS = Form(RENDERED, _needs_strings, "string_rows")
_PAIR_FORMS = (
    Form(RENDERED, _pairs_need_strings, "string_rows"),
    Form(RENDERED, _needs_mask, "masked_rows"),  # a string has no place for a mask
    Form("tinker", _suits_tinker, "comparison_rows"),
)
_BARE_STRINGS = Form(RENDERED, _is_bare, "string_rows")

EXPORTS = (
    Export("pairs", "{round}/pairs", "pair_rows", _pair_sets, forms=_PAIR_FORMS, trainers=("dpo", "orpo")),
    Export("sft", "{round}/sft", "sft_rows", _for_sft_recipes, forms=(_STRINGS,), trainers=("sft",)),
    Export("kto", "{round}/kto", "kto_rows", refusal=_why_no_labels, forms=(_STRINGS,), trainers=("kto",)),
    Export("groups", "{round}/groups", "advantage_rows", _usual_groups, _why_no_groups),
    Export("rl_prompts", "{round}/prompts", "prompt_rows", _for_grpo_recipes, _why_no_prompts, (_STRINGS,)),
    Export("gold_sft", "gold", "gold_rows", _for_sft_recipes, _why_no_gold, forms=(_BARE_STRINGS,)),
)


@dataclass(frozen=True)
class Dataset:
    """One JSONL file of an export, and the other forms in which its rows are written."""

    export: Export
    stage: Stage
    path: Path
    forms: dict[Form, Path]

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.forms.values()]

    @property
    def rendered(self) -> Path | None:
        return next((path for form, path in self.forms.items() if form.folder == RENDERED), None)


def datasets(config: Config, tree: RolloutSet | None = None) -> list[Dataset]:
    """Those of a train tree or, without one, those that need no sampling."""
    if tree and tree.split != TRAIN_SPLIT:
        raise InputError(f"Refused: {held_out_refusal(tree.split)}")
    check_exports(config)
    round_, found = tree.round if tree else None, []
    for export in (each for each in EXPORTS if ("{round}" in each.folder) == bool(tree)):
        folder = Layout(config.output).export / export.folder.format(round=round_ and round_.name)
        stages = {name: name for name in export.listed(config)} | dict(export.unasked(config, round_))
        for name, stage_name in stages.items():
            stage, file = config.stage(stage_name), f"{name}.jsonl"
            forms = {
                form: folder / form.folder / file for form in export.forms if form.applies(config, stage)
            }
            found.append(Dataset(export, stage, folder / file, forms))
    return found


def check_exports(config: Config) -> None:
    """Every stage that `exports` names exists and can give what is asked of it."""
    for export in EXPORTS:
        key = f"exports.{export.name}"
        for name in export.listed(config):
            require_known(key, "stage", name, (stage.name for stage in config.stages))
            if TRAIN_SPLIT not in config.splits:
                raise ConfigError(f"{key}: only the `train` split is exported, and `data` has none.")
            if problem := export.refusal(config, config.stage(name)):
                raise ConfigError(f"{key}: {problem}")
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


@dataclass(frozen=True)
class RlFolder:
    """RL prompts, which TRL and verl each want in files of their own kind."""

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


def export_files(config: Config, tree: RolloutSet) -> list[Path]:
    """Everything that one round's train tree gives."""
    files = [path for dataset in datasets(config, tree) for path in dataset.files]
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
    files = [path for dataset in datasets(config) for path in dataset.files]
    return [*files, gold_folder(config) / MANIFEST] if files else []


def training_file(config: Config, round_: Round, stage: str) -> Path:
    """The file, of messages, that the stage's recipe for this round trains on."""
    recipe = Plan(config).recipes(round_)[stage]
    if _trains_on_tree_prompts(config, stage, recipe):
        return round_folder(config, round_.previous) / "prompts" / f"{stage}.jsonl"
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


def refuse_rl_prompts() -> NoReturn:
    raise ConfigError(
        "data: RL prompts come only from a file with `split: train`. Held-out splits are never exported."
    )


def no_token_ids(stage: Stage) -> str:
    return f"Stage '{stage.name}' has no token ids, as a chat API shows neither its template nor its tokens."


def _trains_on_tree_prompts(config: Config, stage: str, recipe: Recipe) -> bool:
    is_first = config.stage(stage) in opening_stages(config)
    return recipe.method == "grpo" and (recipe.signal == "value" or not is_first)


def _trains_on_gold(recipe: Recipe, round_: Round) -> bool:
    return recipe.method == "sft" and (recipe.data == "gold" or round_.index == 0)


def opening_stages(config: Config) -> list[Stage]:
    return [stage for stage in config.stages if not stage.many_turn and not ancestors(config, stage)]


def mixes_temperatures(stage: Stage) -> bool:
    return len(set(stage.temperatures[: stage.max_k or stage.k])) > 1
