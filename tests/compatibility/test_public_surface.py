"""Every name that users' programs rely on is listed in public_surface.txt, and none may leave."""

import dataclasses
import inspect
import json
import pkgutil
import re
import runpy
import typing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill import load_tasks
from rollmill.cli.workflow import workflow_folder
from rollmill.core.config import Config, load_config
from rollmill.prompts.context import SKIPPED, variables
from rollmill.prompts.templates import builtin_templates
from rollmill.report import Results
from rollmill.report.figures import Summary
from rollmill.reward.verl import compute_score
from support.cast import by_seed, pipeline
from support.exported import export
from support.project import CHECKOUT, Project
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer

REFERENCES = runpy.run_path(str(CHECKOUT / "docs/references.py"))
PINNED = Path(__file__).with_name("public_surface.txt")
USED_BY_EXAMPLES = (
    "rollmill.engines.fetching.fetch_model",
    "rollmill.engines.registry.open_engine",
    "rollmill.environments.bash.environment.BashEnvironment",
    "rollmill.environments.base.Session.step",
    "rollmill.environments.base.Step",
    "rollmill.prompts.renderer.Renderer",
    "rollmill.rollout.episode.run_episode",
    "rollmill.rollout.render.opening_messages",
    "rollmill.signals.advantages.advantages",
    "rollmill.tasks.loading.read_tasks",
)
CALLABLES = {
    "rollmill.extract_sql": rollmill.extract_sql,
    "rollmill.load_tasks": rollmill.load_tasks,
    "rollmill.TaskRewarder": rollmill.TaskRewarder,
    "rollmill.TaskRewarder.__call__": rollmill.TaskRewarder.__call__,
    "rollmill.read_tasks": rollmill.read_tasks,
    "rollmill.run": rollmill.run,
    "rollmill.run_in_sandbox": rollmill.run_in_sandbox,
    **{
        f"rollmill.Environment.{name}": getattr(rollmill.Environment, name)
        for name in ("read", "audit", "extract", "score", "score_batch", "feedback", "solution", "tools")
    },
    **{name: pkgutil.resolve_name(name) for name in USED_BY_EXAMPLES},
    "rollmill.report.Results": Results,
    "rollmill.report.Results.sql": Results.sql,
    "rollmill.report.Results.show": Results.show,
    "rollmill.reward.verl.compute_score": compute_score,
    "rollmill.core.config.load_config": load_config,
    "rollmill.cli.workflow.workflow_folder": workflow_folder,
}


def config_keys(section=Config, prefix=""):
    """By YAML path, as a section's class may be renamed and its place may not."""
    for name, field in section.model_fields.items():
        path, hints = prefix + name, list(REFERENCES["nested"](field.annotation))
        yield f"config {path}{' (required)' if field.is_required() else ''}"
        for hint in hints:
            if typing.get_origin(hint) is typing.Literal:
                yield from (f"config {path} = {choice}" for choice in typing.get_args(hint))
        steps = "".join({tuple: "[]", dict: ".*"}.get(typing.get_origin(hint), "") for hint in hints)
        for inner in REFERENCES["sections_in"](field):
            yield from config_keys(inner, f"{path}{steps}.")


def template_names(config):
    yield from (f"template {name}" for name in builtin_templates())
    stage, task = config.stage("validator"), load_tasks(config.output)[0]
    for name, value in variables(task, stage, None, [(config.stage("planner"), SKIPPED)]).items():
        yield f"variable {name}"
        if dataclasses.is_dataclass(value):
            yield from (f"variable {name}.{field.name}" for field in dataclasses.fields(value))


def key_paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, prefix.removesuffix(".") + "[].")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from key_paths(item, f"{prefix}{key}.")


def export_columns(results):
    for path in [*results.glob("export/**/*"), *results.glob("*/train/trajectories.jsonl")]:
        rows = []
        if path.suffix == ".jsonl":
            rows = [json.loads(line) for line in path.read_text().splitlines()]
        elif path.suffix == ".parquet":
            rows = pq.read_table(path).to_pylist()
        if path.is_file():
            name = path.relative_to(results).as_posix()
            yield f"file {name}"
            yield from (f"file {name} {column}" for row in rows for column in key_paths(row))


def summary_keys(hint=Summary, prefix=""):
    """From the types, since one run's summary leaves some of its lists empty."""
    if dataclasses.is_dataclass(hint):
        for name, inner in typing.get_type_hints(hint).items():
            yield f"summary {prefix}.{name}".replace(" .", " ")
            yield from summary_keys(inner, f"{prefix}.{name}")
    for inner in typing.get_args(hint):
        yield from summary_keys(inner, prefix + {list: "[]", dict: ".*"}.get(typing.get_origin(hint), ""))


def rule_names(project):
    listed = project.snakemake("--list-rules").stdout
    return (f"rule {name}" for name in re.findall(r"^([\w.-]+)(?: \(.*)?$", listed, re.MULTILINE))


def names_in_a_run(folder):
    tokenizer = make_tokenizer(folder / "tokenizer")
    with ScriptedServer(by_seed, tokenizer=tokenizer) as server:
        project = Project(folder, train=4, dev=1, **pipeline(server, k=(4, 2, 2)))
        project.settings["models"]["planner"]["model"] = str(tokenizer)
        project.settings["pairs"] = project.settings["pairs"][:1]
        project.settings["exports"] = {"tinker": True, "mixed_only": True} | {
            kind: ["planner"] for kind in ("sft", "kto", "groups", "gold_sft")
        }
        config = export(project)
    yield from template_names(config)
    yield from export_columns(project.results)
    yield from rule_names(project)


def names_in_code():
    for name, function in CALLABLES.items():
        yield f"python {name}"
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            place = (
                position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
            )
            required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
            yield f"python {name} {parameter.name} at {place}{' (required)' if required else ''}"
    for name, command in REFERENCES["all_commands"]():
        yield f"command {name}"
        for parameter in command.params:
            yield from (f"command {name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    yield from config_keys()
    yield from summary_keys()
    for record in REFERENCES["RECORDS"]:
        yield from (f"column {record.__name__}.{column}" for column in record.__dataclass_fields__)


@pytest.fixture(scope="module")
def surface(tmp_path_factory):
    return {*names_in_code(), *names_in_a_run(tmp_path_factory.mktemp("surface"))}


def test_nothing_that_was_released_has_gone(surface):
    assert set(PINNED.read_text().splitlines()) - surface == set()


def test_whatever_is_new_is_pinned(surface):
    assert surface - set(PINNED.read_text().splitlines()) == set(), f"add these to {PINNED.name}"
