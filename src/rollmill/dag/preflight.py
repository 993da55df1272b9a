"""Checks of the files and programs that a configuration names. None loads a model or uses the network."""

import math
from collections.abc import Collection
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors, require_known
from rollmill.core.errors import ConfigError, suggest
from rollmill.engines.availability import check_model, check_model_files
from rollmill.prompts.template_checks import check_templates
from rollmill.signals.exports.paths import check_exports
from rollmill.tasks.loading import read_tasks
from rollmill.training.availability import check_training

MAX_LEAVES_PER_TASK = 65_536


def check_machine(config: Config, *, sampled: Collection[str], trains: bool, on_cluster: bool) -> None:
    """Only what the jobs about to run need, so that a laptop can prepare or report on a GPU experiment."""
    stages = [config.stage(name) for name in sorted(sampled)]
    for name in dict.fromkeys(stage.model for stage in stages):
        check_model(f"models.{name}", config.models[name], on_cluster=on_cluster)
    for key, recipe in config.recipes.items() if trains else ():
        check_training(key, recipe)
    if not on_cluster and any(stage.environment == "bash" for stage in stages):
        from rollmill.environments.bash.sandbox import check_sandbox

        check_sandbox(config.sandbox)


def check_inputs(config: Config) -> None:
    """What holds on any machine: paths, templates, families and the tree's size."""
    for position, source in enumerate(config.data):
        _require_path(f"data[{position}].path", source.path)
        _require_path(f"data[{position}].databases", source.databases)
        _require_path(f"data[{position}].repos", source.repos)
    for name in dict.fromkeys(stage.model for stage in config.stages):
        check_model_files(f"models.{name}", config.models[name])
    for key, folder in (("output", config.output), ("cache", config.cache_folder)):
        if folder.is_file():
            raise ConfigError(f"{key}: {folder} is a file. Name a folder.")
    if set("{}") & set(str(config.output)):
        raise ConfigError("output: Snakemake reads braces as wildcards. Name a folder without them.")
    check_templates(config)
    check_exports(config)
    _check_families(config)
    _check_tree_size(config)


def _require_path(key: str, path: Path | None) -> None:
    if path is None or path.exists():
        return
    if (archive := path.with_name(f"{path.name}.zip")).is_file():
        raise ConfigError(f"{key}: {path} does not exist. Unzip {archive}.")
    neighbours = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    guess = suggest(path.name, neighbours)
    fix = guess if guess.startswith("Did you mean") else f"Relative paths start at {Path.cwd()}."
    raise ConfigError(f"{key}: {path} does not exist. {fix}")


def _check_families(config: Config) -> None:
    if any(stage.families for stage in config.stages):
        known = {task.family for task in read_tasks(config.data)}
        for position, stage in enumerate(config.stages):
            for family in stage.families or ():
                require_known(f"stages[{position}].families", "family", family, known)


def _check_tree_size(config: Config) -> None:
    for position, stage in enumerate(config.stages):
        nodes = math.prod(each.k for each in (*ancestors(config, stage), stage) if not each.paired_with)
        if nodes > MAX_LEAVES_PER_TASK:
            raise ConfigError(
                f"stages[{position}].k: each task would have {nodes:,} nodes at this stage, "
                f"and the limit is {MAX_LEAVES_PER_TASK:,}. Lower a k."
            )
