"""The checks behind `rollmill doctor`. Each returns what it found, or raises what is wrong."""

import asyncio
import os
import platform
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.environments import Sandbox
from rollmill.core.config.loading import read_settings
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, InfrastructureError, InputError, RollmillError
from rollmill.core.generation import ModelFiles, Request, Sampling
from rollmill.core.records import Prompt
from rollmill.core.task import Task
from rollmill.dag import slurm
from rollmill.dag.files import Dag
from rollmill.dag.preflight import check_inputs
from rollmill.dag.slurm import JobRequest, request
from rollmill.engines.availability import (
    INSTALL_VLLM,
    VLLM_PROGRAM,
    check_model,
    find_program,
    require_gpu_build,
)
from rollmill.engines.checkpoints import declared_context
from rollmill.engines.fetching import fetch_template
from rollmill.engines.gpus import query_gpus, visible_gpus
from rollmill.engines.server.chat import open_chat
from rollmill.engines.server.client import open_server
from rollmill.engines.toolchain import vllm_shortcomings
from rollmill.environments.bash.image_store import check_tools
from rollmill.environments.bash.sandbox import check_sandbox
from rollmill.environments.loader import models_in_use
from rollmill.prompts.parity.comparison import check_server
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import draws_of
from rollmill.rollout.dry_run import UNKNOWN_WEIGHTS, dry_run
from rollmill.rollout.prepare import questions_of, tasks_of
from rollmill.rollout.preview import first_tree, narrowed
from rollmill.tasks.replies import read_replies
from rollmill.training.settings import check_training, check_training_gpus

PATIENCE_S = 20
LOW_DISK_BYTES = 10**9
TASKS = 3


class Doubt(str):
    """A finding that need not stop a run, but deserves a look."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]
    needed: bool = True


@dataclass(frozen=True)
class FirstPrompt:
    """A stage's shortest. If a model cannot take that, it can take none."""

    stage: Stage
    prompt: Prompt
    model: Model
    folder: str | None  # of its tokenizer

    def lack_of_room(self, tokens: int | None, context: int | None) -> str | None:
        """Raises if not even the prompt fits."""
        stage = self.stage
        if not tokens or not context or tokens + stage.max_tokens <= context:
            return None
        facts = f"a prompt of '{stage.name}' takes {tokens:,} of the context's {context:,} tokens"
        if tokens >= context:
            raise ConfigError(f"{facts}. Raise the context, or shorten the prompt.")
        return f"{facts}, which leaves less than its `max_tokens` of {stage.max_tokens:,}."

    def against_config(self) -> str | None:
        renderer = Renderer(self.model, self.folder)
        tokens = len(renderer.encode(self.prompt.text)) if renderer.has_tokenizer else None
        held = self.declared_context() if self.model.engine == "transformers" else None
        return self.lack_of_room(tokens, self.model.context_length or held)

    def declared_context(self) -> int | None:
        try:
            return declared_context(Path(self.folder)) if self.folder else None
        except FileNotFoundError:  # an earlier download may hold the tokenizer alone
            return None
        except ValueError as error:
            raise ConfigError(f"{self.folder}/config.json cannot be read: {error}") from None

    async def against_server(self, model: Model) -> str | None:
        """Asks as a job would, but for one token."""
        renderer = Renderer(model, self.folder)
        draw, *_ = draws_of([self.prompt], self.stage, stops=renderer.stop, model="", seed=0)
        async with open_server(model, self.folder) as client:
            await check_server(
                f"models.{self.stage.model}", model, renderer, [self.prompt.conversation], client.tokenize
            )
            (reply,) = await client.complete(
                Request(self.prompt.text, replace(draw.sampling, max_tokens=1), 0)
            )
        if reply.finish_reason == "context":
            raise ConfigError(
                f"the server has no room for a prompt of '{self.stage.name}'. Raise its context."
            )
        return self.lack_of_room(reply.prompt_tokens, client.context_length)


def checks(config: Config | None, *, on_cluster: bool, profile: Path | None = None) -> Iterator[Check]:
    used = _models(config) if config else []
    yield Check("versions", _versions)
    yield Check("torch", partial(_installed, "torch", "local"), needed=False)
    if not on_cluster:
        yield Check("GPU", _gpus, needed=False)
    if not (config and any(config.models[name].engine == "vllm" for name in used)):
        yield Check("vLLM", _vllm, needed=False)
    has_agents = config is not None and any(stage.environment == "bash" for stage in config.stages)
    yield Check("sandbox", partial(_sandbox, config.sandbox if config else Sandbox()), needed=has_agents)
    yield Check("SLURM", _slurm, needed=on_cluster)
    if config is None:
        return
    if profile:
        yield Check("profile", partial(_profile, config, profile))
    read: list[Task] = []
    prompts: list[FirstPrompt] = []  # each check fills one of these for the checks after it
    yield Check("tasks", partial(_tasks, config, read))
    if has_agents and any(task.has_image for task in read):
        yield Check("images", partial(_images, read))
    if read:
        yield Check("prompts", partial(_prompts, config, read, prompts))
    yield Check("output", partial(_writable, config.output))
    yield Check("cache", partial(_writable, config.cache_folder))
    for name in used:
        own = [each for each in prompts if each.stage.model == name]
        yield Check(f"models.{name}", partial(_model, f"models.{name}", config.models[name], own, on_cluster))
    if config.recipes:
        yield Check("training", partial(_training, config, on_cluster))


def _models(config: Config) -> list[str]:
    try:
        return models_in_use(config)
    except RollmillError:  # the check of the tasks will say why an environment cannot be made
        return list(dict.fromkeys(stage.model for stage in config.stages))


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
    driver = "".join(f"; driver {each}" for each in query_gpus("driver_version")[:1])
    return f"{len(devices)} visible: {', '.join(devices)}{driver}"


def _vllm() -> str:
    if not (program := find_program(VLLM_PROGRAM) or find_program("vllm")):
        raise InputError(f"not installed. {INSTALL_VLLM}")
    return Doubt(" ".join(lacking)) if (lacking := vllm_shortcomings(program)) else program


def _sandbox(sandbox: Sandbox) -> str:
    check_sandbox(sandbox)
    return "bubblewrap starts" if sandbox.kind == "bubblewrap" else "commands run on the host, not isolated"


def _slurm() -> str:
    return "partitions " + ", ".join(map(str, slurm.partitions().values()))


def _profile(config: Config, profile: Path) -> str:
    requests = profile_requests(config, profile)
    if doubts := slurm.check_requests(requests, slurm.partitions()):
        return Doubt(" ".join(doubts))
    if not requests:
        return Doubt(f"{profile} names another cluster or computes its partitions, so it was not checked.")
    return f"{profile} fits those partitions for {', '.join(each.rule for each in requests)}"


def _tasks(config: Config, read: list[Task]) -> str:
    check_inputs(config)
    tasks = questions_of(config)
    places = [place for task in tasks if (place := task.metadata.get("db_path") or task.metadata.get("repo"))]
    absent = {place for place in set(places) if not _exists(place)}
    lost = sum(place in absent for place in places)
    note = f"{lost:,} lack their database or repository, such as {min(absent)}" if absent else ""
    if lost == len(tasks):
        raise InputError(f"all {note}. Check `databases`, whose own entries must be the databases.")
    read += tasks
    return Doubt(f"{len(tasks):,} read; {note}") if note else f"{len(tasks):,} read"


def _exists(place: str) -> bool:
    """A server that is out of reach, or a role that is unsafe, raises."""
    from rollmill.environments.sql.databases import locate
    from rollmill.environments.sql.dialects import MissingDatabaseError, is_server

    try:
        return bool(locate(place)) if is_server(place) else Path(place).exists()
    except MissingDatabaseError:
        return False


def _images(read: list[Task]) -> str:
    check_tools()
    count = len({task.metadata["image"] for task in read if task.has_image})
    return f"the tasks name {count:,}, and skopeo and umoci are there to fetch them"


def _prompts(config: Config, read: list[Task], prompts: list[FirstPrompt]) -> str:
    if not (found := _first_prompts(config, read)):
        return Doubt(
            "no stage takes any of the first tasks. Check each stage's `environment` and `families`."
        )
    doubts = list(filter(None, (each.against_config() for each in found)))
    prompts += found
    return (
        Doubt(" ".join(doubts)) if doubts else f"rendered for {', '.join(each.stage.name for each in found)}"
    )


def _writable(folder: Path) -> str:
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} cannot be written to.")
    if (free := shutil.disk_usage(existing).free) < LOW_DISK_BYTES:
        raise InfrastructureError(f"{folder} has only {free / 1e6:,.0f} MB free.")
    return f"{folder}, {free / 1e9:,.0f} GB free"


def _model(key: str, model: Model, prompts: list[FirstPrompt], on_cluster: bool) -> str:
    check_model(key, model, on_cluster=on_cluster)
    if model.engine == "vllm":
        found = _managed_vllm(model, on_cluster)
        if excess := _excess_context(model, prompts):
            scaled = f"{excess} vLLM refuses that, unless the model or its `args` scale the positions."
            return Doubt(f"{found} {scaled}" if isinstance(found, Doubt) else scaled)
        return found
    if model.path:
        return f"{sum(len(row.keyed()) for row in read_replies(model)):,} replies in {model.path}"
    if model.engine != "server":
        return _transformers(model, prompts, on_cluster)
    doubts = []
    for url in model.urls:
        asking = _ask(model.model_copy(update={"url": url, "retries": 0}), prompts)
        try:
            doubts += asyncio.run(asyncio.wait_for(asking, PATIENCE_S))
        except TimeoutError:
            raise InfrastructureError(f"{url} gave no answer in {PATIENCE_S} s.") from None
    return (
        Doubt(" ".join(dict.fromkeys(doubts))) if doubts else f"sampled a token from {', '.join(model.urls)}"
    )


def _transformers(model: Model, prompts: list[FirstPrompt], on_cluster: bool) -> str:
    if excess := _excess_context(model, prompts):
        raise ConfigError(f"{excess} Lower it.")
    if model.gpus:
        require_gpu_build()
        if not on_cluster and not visible_gpus():
            raise ConfigError("`gpus` is 1, and this machine shows none. Use a cluster, or set `gpus: 0`.")
    return f"{model.engine} is there to run {model.model}"


def _excess_context(model: Model, prompts: list[FirstPrompt]) -> str | None:
    held = prompts[0].declared_context() if prompts else None
    if not held or not model.context_length or model.context_length <= held:
        return None
    return f"`context_length` is {model.context_length:,}, but {model.model} holds {held:,} tokens."


def _managed_vllm(model: Model, on_cluster: bool) -> str:
    if not (program := find_program(model.command[0])):
        return Doubt(f"there is no program '{model.command[0]}' here. It must exist on the compute nodes.")
    if not (lacking := " ".join(vllm_shortcomings(program) if model.job_gpus else ())):
        return f"{program} is there to run {model.model}"
    if on_cluster:
        return Doubt(f"{lacking} The compute nodes may differ from this machine.")
    if Path(program).name != "vllm":
        return Doubt(f"{lacking} {program} may bring its own.")
    raise InfrastructureError(lacking)


async def _ask(model: Model, prompts: list[FirstPrompt]) -> list[str]:
    """Returns the doubts. A chat API charges for a prompt, so it gets only a greeting."""
    if model.is_chat or not prompts:
        await _one_token(model)
        return []
    return [doubt for each in prompts if (doubt := await each.against_server(model))]


async def _one_token(model: Model) -> None:
    request = Request("SELECT", Sampling(temperature=0, max_tokens=1), seed=0)
    if model.is_chat:  # a reasoning model may refuse to write a single token
        request = Request(
            "", Sampling(temperature=1, max_tokens=16), 0, 1, [{"role": "user", "content": "Hi"}]
        )
        model = model.model_copy(update={"max_cost": None})
    async with open_chat(model, "doctor", None) if model.is_chat else open_server(model) as engine:
        await engine.complete(request)


def _training(config: Config, on_cluster: bool) -> str:
    for key, recipe in config.recipes.items():
        check_training(key, recipe)
    if lacking := check_training_gpus(config, on_cluster=on_cluster):
        return Doubt(f"{' '.join(lacking)} The compute nodes may differ from this machine.")
    return f"{len(config.recipes)} recipes can run"


def profile_requests(config: Config, profile: Path) -> list[JobRequest]:
    """`prepare` stands for every rule that the profile does not name."""
    if not profile.exists():
        raise InputError(f"{profile} does not exist. Give --profile the path of the profile's folder.")
    settings = read_settings(profile / "config.yaml" if profile.is_dir() else profile)
    defaults, by_rule = _mapping(settings.get("default-resources")), _by_rule(settings.get("set-resources"))
    dag = Dag(config)
    gpus = {"prepare": 0, "generate": max(map(dag.generate_gpus, dag.generate_jobs))}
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


def _first_prompts(full: Config, questions: Sequence[Task]) -> list[FirstPrompt]:
    """Later stages quote placeholders in place of replies. Of a model, only the tokenizer is fetched."""
    files = {stage.model: _tokenizer(stage.model, full.models[stage.model]) for stage in full.stages}
    with tempfile.TemporaryDirectory(prefix="rollmill-") as scratch:
        config = narrowed(full.model_copy(update={"output": Path(scratch), "cache": None}), TASKS)
        audited = tasks_of(config, questions, cached=False, fetches=False)
        if not (tasks := [task for task in audited if not task.excluded]):
            raise InputError(f"no task can run. The first is excluded as {audited[0].excluded}")
        trees = dry_run(config, first_tree(config, config.splits[0]), tasks, files)
    found = []
    for stage in config.stages:
        if own := [each for tree in trees for each in tree.prompts.values() if each.stage == stage.name]:
            shortest = min(own, key=lambda prompt: len(prompt.text))
            found.append(FirstPrompt(stage, shortest, config.models[stage.model], files[stage.model].folder))
    return found


def _tokenizer(name: str, model: Model) -> ModelFiles:
    try:
        return ModelFiles(folder=fetch_template(model) if model.model else None, fingerprint=UNKNOWN_WEIGHTS)
    except RollmillError as error:
        raise ConfigError(f"models.{name}.model: {error}") from None
