"""Every name that users' programs rely on is listed in public_surface.txt, and none may leave."""

import inspect
import runpy
from pathlib import Path

import rollmill
from rollmill.cli.workflow import workflow_folder
from rollmill.core.config import Config, load_config
from rollmill.report import Results
from rollmill.reward.verl import compute_score
from support.project import CHECKOUT

REFERENCES = runpy.run_path(str(CHECKOUT / "docs/references.py"))
PINNED = Path(__file__).with_name("public_surface.txt")
CALLABLES = {
    "rollmill.extract_sql": rollmill.extract_sql,
    "rollmill.load_tasks": rollmill.load_tasks,
    "rollmill.TaskRewarder": rollmill.TaskRewarder,
    "rollmill.TaskRewarder.__call__": rollmill.TaskRewarder.__call__,
    "rollmill.report.Results": Results,
    "rollmill.report.Results.sql": Results.sql,
    "rollmill.report.Results.show": Results.show,
    "rollmill.reward.verl.compute_score": compute_score,
    "rollmill.core.config.load_config": load_config,
    "rollmill.cli.workflow.workflow_folder": workflow_folder,
}


def config_keys(section=Config):
    for name, field in section.model_fields.items():
        yield f"config {section.__name__}.{name}{' (required)' if field.is_required() else ''}"
        for inner in REFERENCES["sections_in"](field):
            yield from config_keys(inner)


def surface():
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
    for record in REFERENCES["RECORDS"]:
        yield from (f"column {record.__name__}.{column}" for column in record.__dataclass_fields__)


def test_nothing_that_was_released_has_gone():
    assert set(PINNED.read_text().splitlines()) - set(surface()) == set()


def test_whatever_is_new_is_pinned():
    assert set(surface()) - set(PINNED.read_text().splitlines()) == set(), f"add these to {PINNED.name}"
