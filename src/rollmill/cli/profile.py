"""What a SLURM profile would ask for, read without starting Snakemake."""

from pathlib import Path
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.loading import read_settings
from rollmill.dag.files import Dag
from rollmill.dag.slurm import Request


def profile_requests(config: Config, profile: Path) -> list[Request]:
    """`prepare` stands for every CPU job. Values that Snakemake would have to compute are left out."""
    settings = read_settings(profile / "config.yaml" if profile.is_dir() else profile)
    dag = Dag(config)
    gpus = {"prepare": 0, "generate": max(dag.generate_gpus(stage.name) for stage in config.stages)}
    trained = [
        dag.training_gpus(each.name, stage) for each in dag.plan.rounds for stage in dag.plan.recipes(each)
    ]
    if trained:
        gpus["train"] = max(trained)
    requests = []
    for rule, count in gpus.items():
        own = _section(settings, "default-resources") | _section(_section(settings, "set-resources"), rule)
        minutes = own.get("runtime")
        partition = str(own.get("slurm_partition") or "").strip("'\"")
        requests.append(Request(rule, partition, count, minutes if isinstance(minutes, int) else None))
    return requests


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := settings.get(key), dict) else {}
