"""Checks that span sections: every name refers to something that exists and fits."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from rollmill.core.config.environments import BUILT_IN, Flag
from rollmill.core.config.root import Config
from rollmill.core.config.stages import PairSet, Stage
from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError, suggest
from rollmill.core.task import TRAIN_SPLIT

FEWEST_TO_SETTLE = 5


def check_references(config: Config) -> None:
    _refuse_repeats("stages", [stage.variable for stage in config.stages])
    _refuse_repeats("pairs", [pair_set.name for pair_set in config.pairs])
    _check_environments(config)
    for position, stage in enumerate(config.stages):
        _check_stage(config, f"stages[{position}]", stage, config.stages[:position])
    for position, pair_set in enumerate(config.pairs):
        _check_pair_set(config, f"pairs[{position}]", pair_set)
    _check_budget(config)
    _check_rounds(config)


def advice(config: Config) -> list[str]:
    """Settings that are allowed but cannot do what they seem meant to."""
    notes = []
    for position, pair_set in enumerate(config.pairs):
        stage = config.stage(pair_set.stage)
        drawn = next((each for each in descendants(config, stage) if any(each.temperatures)), None)
        if pair_set.confidence and drawn and drawn.most_draws < FEWEST_TO_SETTLE:
            notes.append(
                f"pairs[{position}]: each sample of '{drawn.name}' is one piece of evidence, and "
                f"{drawn.max_k} can seldom settle a pair. Remove that stage's `max_k`, or raise it."
            )
        if (stage.max_k or stage.k) == 1 and pair_set.within == "prompt" and not stage.selects:
            follows_critique = any(above.output == "critique" for above in ancestors(config, stage))
            fix = ", or set `within: draft` to pair fixes of one draft across its critiques"
            notes.append(
                f"pairs[{position}]: stage '{stage.name}' has k: 1, so each group holds one sample and "
                f"'{pair_set.name}' will be empty. Raise k{fix if follows_critique else ''}."
            )
    used = {stage.name for pair_set in config.pairs for stage in drawn_for(config, pair_set)}
    for position, stage in enumerate(config.stages):
        if stage.is_adaptive and stage.name not in (*used, *mixed_stages(config)):
            notes.append(f"stages[{position}].max_k: no pair set asks '{stage.name}' for more than `k`.")
    for stage in config.selectors:
        if not config.evaluation.k and all(above.k == 1 for above in ancestors(config, stage)):
            notes.append(f"stages: with `k: 1` in every stage above it, '{stage.name}' has one candidate.")
        if config.evaluation.greedy or not config.evaluation.sampled:
            notes.append(f"evaluation: a greedy tree has one answer, so it cannot test '{stage.name}'.")
    if config.pairs and TRAIN_SPLIT not in config.splits:
        notes.append("pairs: only the `train` split makes pairs, and `data` has none.")
    return notes


def ancestors(config: Config, stage: Stage) -> list[Stage]:
    """The earlier stages that some task of `stage` passes through."""
    return [
        above
        for above in config.stages[: [each.name for each in config.stages].index(stage.name)]
        if above.environment == stage.environment
        and (above.families is None or stage.families is None or set(above.families) & set(stage.families))
    ]


def descendants(config: Config, stage: Stage) -> list[Stage]:
    """The later stages whose samples decide the value of this one's. A selector's do not."""
    later = (below for below in config.stages if not below.selects)
    return [below for below in later if stage.name in (each.name for each in ancestors(config, below))]


def frozen_stages(config: Config, stage: Stage, signal: str | None) -> tuple[list[Stage], list[Stage]]:
    """In online RL, those that make the stage's prompts, and those that decide its rewards."""
    by_value = (signal or stage.usual_signal) == "value"
    return ancestors(config, stage), descendants(config, stage) if by_value else []


def is_read_below(config: Config, stage: Stage, among: Iterable[Stage]) -> bool:
    """Whether the prompts of any of these stages may show this one's grades."""
    return any(above.name == stage.name for each in among for above in ancestors(config, each))


def drawn_for(config: Config, pair_set: PairSet) -> list[Stage]:
    """The stages that this set can make draw more than `k`: its own and, to test a value, those below."""
    stage = config.stage(pair_set.stage)
    if pair_set.signal == "value" and not pair_set.confidence:
        return []
    below = [each for each in descendants(config, stage) if any(each.temperatures) and pair_set.confidence]
    # A sequential test draws at the first stage that chance decides, and one that is skipped decides nothing.
    reach = next((at for at, each in enumerate(below) if _always_runs(each)), len(below))
    own = [stage] if stage.is_adaptive and reach == len(below) else []  # where its values may be certain
    return own + [each for each in below[: reach + 1] if each.most_draws > each.k]


def mixed_stages(config: Config) -> list[str]:
    """The stages whose groups draw on until their rewards differ, for `exports.extra_draws`."""
    stages = config.stages if config.exports.extra_draws else ()
    exported = config.exports.groups
    return [
        stage.name
        for stage in stages
        if stage.is_adaptive and stage.output == "answer"
        if (stage.many_turn or not ancestors(config, stage) if exported is None else stage.name in exported)
    ]


def check_online(config: Config, name: str, signal: str | None, key: str = "") -> None:
    """`key` starts the path of these settings in the config, if they are there."""
    require_known(f"{key}stage", "stage", name, (stage.name for stage in config.stages))
    stage, own = config.stage(name), config.stage(name).output != "critique"
    if (model := config.models[stage.model]).is_chat or model.path or model.model is None:
        raise ConfigError(
            f"models.{stage.model}: online RL needs token ids, so the stage that is trained must name its "
            "checkpoint in `model`, and be neither a chat API nor a replay."
        )
    require_known(f"{key}signal", "signal", signal or "reward", ("reward", "value"))
    if signal == "reward" and not own:
        raise ConfigError(f"{key}signal: a critique has no reward of its own. Use `value`.")
    if not own and all(below.output != "answer" for below in descendants(config, stage)):
        raise ConfigError(f"{key}signal: no stage answers after '{name}', so nothing can pay it.")


def _always_runs(stage: Stage) -> bool:
    return stage.when is None and stage.families is None


def require_known(key: str, kind: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := list(known)):
        raise ConfigError(f"{key}: there is no {kind} named '{name}'. {suggest(name, names)}")


def _refuse_repeats(key: str, names: Sequence[str]) -> None:
    for position, name in enumerate(names):
        if name in names[:position]:
            raise ConfigError(f"{key}[{position}].name: '{name}' is used twice. Rename one.")


def _check_environments(config: Config) -> None:
    for name, defined in config.environments.items():
        if name in BUILT_IN:
            raise ConfigError(f"environments.{name}: a built-in environment has this name. Choose another.")
        if not re.fullmatch(r".+:[^:\\]+", str(defined.get("class", ""))):
            raise ConfigError(f"environments.{name}.class: name it as `file.py:Class` or `module:Class`.")
    known, staged = [*BUILT_IN, *config.environments], {s.environment for s in config.stages}
    for position, stage in enumerate(config.stages):
        require_known(f"stages[{position}].environment", "environment", stage.environment, known)
    for position, source in enumerate(config.data):
        if source.environment:
            require_known(f"data[{position}].environment", "environment", source.environment, known)
        if source.environment and source.environment not in staged:
            raise ConfigError(
                f"data[{position}].environment: no stage has `environment: {source.environment}`."
            )
    if all(source.environment for source in config.data):
        for position, stage in enumerate(config.stages):
            if all(source.environment != stage.environment for source in config.data):
                raise ConfigError(
                    f"stages[{position}].environment: it is '{stage.environment}', and no file in `data` is. "
                    f"Add `environment: {config.data[0].environment}`."
                )
    for position, flag in enumerate(() if config.environments else config.audit.untrainable):
        require_known(f"audit.untrainable[{position}]", "flag", flag, get_args(Flag))


def _check_stage(config: Config, key: str, stage: Stage, earlier: Sequence[Stage]) -> None:
    require_known(f"{key}.model", "model", stage.model, config.models)
    above = ancestors(config, stage)
    if stage.output == "critique" and not above:
        raise ConfigError(f"{key}.output: a critique needs a draft. Put a stage that answers before it.")
    if stage.selects and not above:
        raise ConfigError(
            f"{key}.output: a choice needs answers. Put a stage that answers in '{stage.environment}' before "
            "it, or give this one the `environment` of the stages above."
        )
    if selector := next((each for each in above if each.selects), None):
        raise ConfigError(f"{key}: nothing can follow the selector '{selector.name}'. Move that to the end.")
    if stage.when is not None and not above:
        raise ConfigError(f"{key}.when: a task's first stage always runs. Narrow it with `families`.")
    if config.models[stage.model].engine == "replay":
        _check_replayed(key, stage, above)
    model = config.models[stage.model]
    if stage.many_turn and model.model is None and not model.is_chat:
        raise ConfigError(f"models.{stage.model}.model: episodes extend token ids. Name the tokenizer here.")
    for other in earlier:
        if other.prompt == stage.prompt and _pass_for_one_server(config, other.model, stage.model):
            raise ConfigError(
                f"models.{stage.model}.revision: models.{other.model} has the same served name and "
                "revision at another URL, so one's samples would pass for the other's. Give each its own."
            )
    if stage.paired_with is not None:
        require_known(f"{key}.paired_with", "earlier stage", stage.paired_with, (s.name for s in earlier))
        if not above or above[-1].name != stage.paired_with:
            raise ConfigError(f"{key}.paired_with: '{stage.paired_with}' must come right before this stage.")
        if above[-1].k != stage.k:
            raise ConfigError(f"{key}.k: paired stages need the same k. Set it to {above[-1].k}.")


def _check_replayed(key: str, stage: Stage, above: Sequence[Stage]) -> None:
    if above:
        raise ConfigError(
            f"{key}.model: only a first stage can be replayed, since a stored reply was not written about "
            f"this run's samples of '{above[-1].name}'. To grade the file, put this stage first."
        )
    if stage.many_turn:
        raise ConfigError(
            f"{key}.model: a stage of many turns cannot be replayed, since each reply depends on what the "
            "environment answered to the one before."
        )


def _pass_for_one_server(config: Config, *names: str) -> bool:
    one, other = (config.models[name] for name in names)
    labels = {(m.engine, m.served_name or m.model, m.model, m.revision) for m in (one, other)}
    return len(labels) == 1 and one.engine == "server" and set(one.urls).isdisjoint(other.urls)


def _check_pair_set(config: Config, key: str, pair_set: PairSet) -> None:
    require_known(f"{key}.stage", "stage", pair_set.stage, (stage.name for stage in config.stages))
    stage = config.stage(pair_set.stage)
    if stage.selects:
        allowed = {"name", "stage", "max_per_group", "true_verdict"}
        for name in pair_set.model_dump(exclude_defaults=True, exclude=allowed):
            raise ConfigError(
                f"{key}.{name}: a selector's pairs are always right against wrong. Remove this key."
            )
    if stage.output == "critique" and pair_set.signal == "reward":
        raise ConfigError(f"{key}.signal: a critique has no reward of its own. Use `signal: value`.")
    if pair_set.within == "draft" and not ancestors(config, stage):
        raise ConfigError(f"{key}.within: stage '{stage.name}' has no draft above it. Remove this key.")


def _check_budget(config: Config) -> None:
    if not config.budget:
        return
    if not any(stage.is_adaptive for stage in config.stages) and not any(
        drawn_for(config, pair_set) for pair_set in config.pairs
    ):
        raise ConfigError("budget: it limits what is drawn beyond `k`, and no stage has a `max_k`. Add one.")
    if config.shards > 1:
        raise ConfigError("budget: one job must see every group to share it out. Set `shards: 1`.")


def _check_rounds(config: Config) -> None:
    trains = bool(config.train or config.arms)
    if config.rounds > 1 and not trains:
        raise ConfigError("rounds: nothing changes between rounds. Add a `train` section.")
    if config.rounds == 1 and trains:
        raise ConfigError("rounds: training happens between rounds. Set `rounds: 2` or more.")
    if config.train_seeds and not trains:
        raise ConfigError("train_seeds: they repeat the recipes of `train` and `arms`, and there are none.")
    if repeated := [seed for seed in config.train_seeds if config.train_seeds.count(seed) > 1]:
        raise ConfigError(f"train_seeds: {repeated[0]} is listed twice, and would give the same weights.")
    if (trains or config.warm_start) and TRAIN_SPLIT not in config.splits:
        raise ConfigError("data: training needs a file with `split: train`.")
    if trains and config.splits == [TRAIN_SPLIT]:
        raise ConfigError("data: the last round only evaluates. Add a held-out split, such as `split: dev`.")
    if not config.evaluation.sampled and config.evaluation.greedy is False:
        raise ConfigError("evaluation: with `greedy` and `sampled` both off, nothing is evaluated.")
    _check_recipes(config, "warm_start", config.warm_start)
    _check_recipes(config, "train", config.train)
    for arm, recipes in config.arms.items():
        _check_recipes(config, f"arms.{arm}", recipes)


def _ask_alike(config: Config, stage: Stage, name: str) -> bool:
    """First stages with one model and prompt differ only in tasks and draws, so they can share pairs."""
    both = stage, config.stage(name)
    if any(each.many_turn or ancestors(config, each) for each in both):
        return stage.name == name
    return (
        len({(each.environment, each.model, each.prompt, each.messages, each.system) for each in both}) == 1
    )


def _check_recipes(config: Config, section: str, recipes: Mapping[str, Recipe]) -> None:
    for name, recipe in recipes.items():
        key = f"{section}.{name}"
        require_known(key, "stage", name, (stage.name for stage in config.stages))
        stage = config.stage(name)
        if not (model := config.models[stage.model]).loads_weights:
            raise ConfigError(
                f"{key}: a `{model.engine}` cannot load new weights. Use `vllm` or `transformers`."
            )
        if section == "warm_start" and (recipe.method != "sft" or recipe.data == "best"):
            raise ConfigError(
                f"{key}: nothing is sampled before a warm start. Use `method: sft, data: gold`."
            )
        if "seed" in recipe.trl and config.train_seeds and section != "warm_start":
            raise ConfigError(f"{key}.trl.seed: it would make all of `train_seeds` alike. Remove this key.")
        if recipe.method in ("orpo", "dpo"):
            own_sets = [each.name for each in config.pairs if _ask_alike(config, stage, each.stage)]
            require_known(f"{key}.data", f"pair set of stage '{name}'", recipe.data or "", own_sets)
        elif recipe.data == "gold" and (ancestors(config, stage) or stage.many_turn):
            raise ConfigError(f"{key}: gold replies fit only a first stage of one turn.")
        elif recipe.is_online:
            check_online(config, name, recipe.signal, f"{key}.")
        elif recipe.method == "grpo" and not stage.is_scored_alone:
            raise ConfigError(f"{key}.command: RL prompts fit only a stage of one answer. Remove this key.")
