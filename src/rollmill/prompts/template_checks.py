"""Finds mistakes in templates and `when` conditions before any job runs, in every branch."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import get_args

import jinja2
from jinja2 import meta, nodes

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.errors import ConfigError, suggest
from rollmill.core.records import Status, Verdict
from rollmill.core.task import Task
from rollmill.prompts.context import SKIPPED, Ancestor, Candidate, Critique, choice_variables, variables
from rollmill.prompts.templates import jinja_for, template_source

_ANY_TASK = Task(task_id="", split="", family="", question="", inputs_json="{}")
_VALUES = {"status": get_args(Status), "verdict": get_args(Verdict)}
_PRIVATE = ("gold", "target", "reward", "correct", "answer")


def check_templates(config: Config, inputs: Mapping[str, Sequence[str]]) -> None:
    """`inputs` lists what each environment shows of a task."""
    for position, stage in enumerate(config.stages):
        key = f"stages[{position}]"
        visible = variables(_ANY_TASK, stage, None, [(above, SKIPPED) for above in ancestors(config, stage)])
        reserved = {"draft", "critique"}
        if stage.selects:
            visible, reserved = choice_variables(_ANY_TASK, None, []), {"candidates", "inputs"}
        for name in sorted(reserved & visible.keys() & set(inputs[stage.environment])):
            raise ConfigError(
                f"{key}.prompt: the input '{name}' would hide the variable. Rename it in `fields`."
            )
        visible |= dict.fromkeys(inputs[stage.environment], "")
        _check(f"{key}.prompt", template_source(stage.prompt, f"{key}.prompt"), visible)
        if stage.when is not None:
            _check(f"{key}.when", f"{{{{ ({stage.when}) }}}}", visible)


def _check(key: str, source: str, visible: Mapping[str, object]) -> None:
    try:
        template = jinja_for(source).parse(source)
        used = meta.find_undeclared_variables(jinja_for(source).parse(source))  # it alters the tree it gets
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{key}: not valid Jinja at line {error.lineno}: {error.message}") from None
    for name in sorted(used - visible.keys()):
        raise ConfigError(
            f"{key}: unknown variable '{name}'. {_fix(name, visible)} "
            "Of a task's fields, a template sees only its environment's `inputs`."
        )
    if list(meta.find_referenced_templates(template)):
        raise ConfigError(f"{key}: a template cannot load another. Paste that text in.")
    if not used and (field := re.search(r"{(\w+)}", source)):
        raise ConfigError(
            f"{key}: {field[0]} would reach the model as it is. In Jinja, write {{{{ {field[1]} }}}}."
        )
    for access in template.find_all(nodes.Getattr):
        if isinstance(access.node, nodes.Name) and access.node.name in used:
            _check_attribute(key, access.node.name, visible[access.node.name], access.attr)
    for loop in template.find_all(nodes.For):
        if loop.iter == nodes.Name("candidates", "load") and visible.get("candidates") == []:
            for access in loop.find_all(nodes.Getattr):
                if isinstance(loop.target, nodes.Name) and access.node == nodes.Name(
                    loop.target.name, "load"
                ):
                    _check_attribute(key, loop.target.name, Candidate(), access.attr)
    for comparison in template.find_all(nodes.Compare):
        _check_comparison(key, comparison)


def _check_attribute(key: str, name: str, value: object, attribute: str) -> None:
    if isinstance(value, Ancestor | Critique | Candidate):
        known = dict.fromkeys(field.name for field in dataclasses.fields(value))
        if attribute not in known:
            raise ConfigError(f"{key}: '{name}' has no '{attribute}'. {_fix(attribute, known)}")


def _check_comparison(key: str, comparison: nodes.Compare) -> None:
    """A misspelt status would be never equal, and skip a stage without a word."""
    subject = comparison.expr
    if isinstance(subject, nodes.Getattr) and subject.attr in _VALUES:
        for constant in comparison.find_all(nodes.Const):
            if isinstance(value := constant.value, str) and value not in _VALUES[subject.attr]:
                raise ConfigError(
                    f"{key}: a {subject.attr} is never '{value}'. {suggest(value, _VALUES[subject.attr])}"
                )


def _fix(name: str, known: Mapping[str, object]) -> str:
    if name.startswith(_PRIVATE):
        return "Templates never see the target or a score, which would leak the label."
    if name == "candidates":
        return "Only a stage with `output: choice` has them."
    if name in ("draft", "critique") and "candidates" in known:
        return "A selector sees `candidates` in its place."
    if name in ("draft", "critique"):
        return "A task's first stage has nothing above it."
    return suggest(name, known)
