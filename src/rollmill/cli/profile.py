"""What a SLURM profile would ask for, read without starting Snakemake."""

from pathlib import Path
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.loading import read_settings
from rollmill.core.errors import InputError
from rollmill.dag.files import Dag
from rollmill.dag.slurm import JobRequest, request


def profile_requests(config: Config, profile: Path) -> list[JobRequest]:
    """`prepare` stands for every rule that the profile does not name."""
    if not profile.exists():
        raise InputError(f"{profile} does not exist. Give --profile the path of the profile's folder.")
    settings = read_settings(profile / "config.yaml" if profile.is_dir() else profile)
    defaults, by_rule = _mapping(settings.get("default-resources")), _by_rule(settings.get("set-resources"))
    dag = Dag(config)
    gpus = {"prepare": 0, "generate": max(dag.generate_gpus(stage.name) for stage in config.stages)}
    if config.fuse:
        gpus["generate"] = max(dag.fused_gpus(tree.name) for tree in dag.plan.trees)
    trained = [(each.name, stage) for each in dag.plan.rounds for stage in dag.plan.recipes(each)]
    if trained:
        gpus["train"] = max(dag.training_gpus(*each) for each in trained)
    rules = [*gpus, *sorted(by_rule.keys() - {*gpus, "train"})]
    asked = (request(rule, defaults | {"gpu": gpus.get(rule)} | by_rule.get(rule, {})) for rule in rules)
    return list(filter(None, asked))


def _mapping(given: Any) -> dict[str, Any]:
    """Snakemake takes a mapping, or a list of `key=value`."""
    if isinstance(given, dict):
        return given
    entries = [given] if isinstance(given, str) else given or []
    return {key: value for key, _, value in (str(entry).partition("=") for entry in entries)}


def _by_rule(given: Any) -> dict[str, dict[str, Any]]:
    """In a list, an entry is `rule:key=value`."""
    found: dict[str, dict[str, Any]] = {}
    for name, value in _mapping(given).items():
        rule, _, key = name.partition(":")
        found.setdefault(rule, {}).update({key: value} if key else _mapping(value))
    return found
