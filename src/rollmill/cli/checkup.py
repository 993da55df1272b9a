"""The checks behind `rollmill doctor`. Each returns what it found, or raises what is wrong."""

import asyncio
import os
import platform
import shutil
import sqlite3
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.sandbox import Sandbox
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.generation import ModelFiles, Request, Sampling
from rollmill.dag.preflight import check_inputs
from rollmill.engines.availability import check_model, find_program
from rollmill.engines.gpus import visible_gpus
from rollmill.engines.registry import open_engine
from rollmill.environments.bash.sandbox import check_sandbox
from rollmill.tasks.loading import read_tasks
from rollmill.training.availability import check_training

PATIENCE_S = 20
LOW_DISK_BYTES = 10**9


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]
    needed: bool = True


def checks(config: Config | None, *, on_cluster: bool) -> Iterator[Check]:
    yield Check("versions", _versions)
    yield Check("torch", partial(_installed, "torch", "local"), needed=False)
    yield Check("GPU", _gpus, needed=False)
    yield Check("vLLM", _vllm, needed=False)
    has_agents = config is not None and any(stage.environment == "bash" for stage in config.stages)
    yield Check("sandbox", partial(_sandbox, config.sandbox if config else Sandbox()), needed=has_agents)
    yield Check("SLURM", _slurm, needed=on_cluster)
    if config is None:
        return
    yield Check("tasks", partial(_tasks, config))
    yield Check("output", partial(_writable, config.output))
    yield Check("cache", partial(_writable, config.cache_folder))
    for name in dict.fromkeys(stage.model for stage in config.stages):
        yield Check(f"models.{name}", partial(_model, f"models.{name}", config.models[name], on_cluster))
    if config.recipes:
        yield Check("training", partial(_training, config))


def _versions() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("rollmill", "snakemake"))
    return f"{packages}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"


def _installed(package: str, extra: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        raise InputError(f"not installed. `pip install 'rollmill[{extra}]'` adds it.") from None


def _gpus() -> str:
    if not (devices := visible_gpus()):
        raise InputError("none is visible, so `transformers` runs on the CPU.")
    return f"{len(devices)} visible: {', '.join(devices)}"


def _vllm() -> str:
    return find_program("vllm") or _installed("vllm", "vllm")


def _sandbox(sandbox: Sandbox) -> str:
    check_sandbox(sandbox)
    return "bubblewrap starts" if sandbox.kind == "bubblewrap" else "commands run on the host, not isolated"


def _slurm() -> str:
    if not (shutil.which("sbatch") and shutil.which("sinfo")):
        raise InputError("no sbatch here. Cluster runs start from a login node.")
    try:
        answer = subprocess.run(
            ["sinfo", "-h", "-o", "%P %G"], capture_output=True, text=True, timeout=PATIENCE_S
        )
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"its controller gave no answer in {PATIENCE_S} s.") from None
    if answer.returncode:
        raise InfrastructureError(
            f"its controller cannot be reached: {answer.stderr.strip().rpartition(': ')[2]}"
        )
    return "partitions " + ", ".join(line.removesuffix(" (null)") for line in answer.stdout.splitlines())


def _tasks(config: Config) -> str:
    check_inputs(config)
    tasks = read_tasks(config.data)
    places = [task.db_path or task.repo or "" for task in tasks]
    absent = {place for place in set(places) if not (place and Path(place).exists())}
    lost = sum(place in absent for place in places)
    note = f"{lost:,} lack their database or repository, such as {min(absent)}" if absent else ""
    if lost == len(tasks):
        raise InputError(f"all {note}. Check `databases`.")
    return f"{len(tasks):,} read" + (f"; {note}" if note else "")


def _writable(folder: Path) -> str:
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} cannot be written to.")
    if (free := shutil.disk_usage(existing).free) < LOW_DISK_BYTES:
        raise InfrastructureError(f"{folder} has only {free / 1e6:,.0f} MB free.")
    return f"{folder}, {free / 1e9:,.0f} GB free"


def _model(key: str, model: Model, on_cluster: bool) -> str:
    check_model(key, model, on_cluster=on_cluster)
    if model.engine != "server":
        return f"{model.engine} is there to run {model.model}"
    for url in model.urls:
        try:
            asyncio.run(
                asyncio.wait_for(_one_token(model.model_copy(update={"url": url, "retries": 0})), PATIENCE_S)
            )
        except TimeoutError:
            raise InfrastructureError(f"{url} gave no answer in {PATIENCE_S} s.") from None
    return f"sampled a token from {', '.join(model.urls)}"


async def _one_token(model: Model) -> None:
    files = ModelFiles(folder=None, fingerprint="")
    async with open_engine(model, files, log=Path(os.devnull), threads=1) as engine:
        await engine.complete(Request("SELECT", Sampling(temperature=0, max_tokens=1), seed=0))


def _training(config: Config) -> str:
    for key, recipe in config.recipes.items():
        check_training(key, recipe)
    return f"{len(config.recipes)} recipes can run"
