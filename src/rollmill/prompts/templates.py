"""A stage's prompt template and `when`: what they can see, their rendering, and their checks before a run.

The target and every reward are left out of the variables here, once.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import jinja2
from jinja2 import meta, nodes

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, InputError, suggest
from rollmill.core.records import Grade, Sample, Status, Verdict
from rollmill.core.task import DEFAULT_DIALECT, Task
from rollmill.core.text import read_text
from rollmill.prompts.messages import read_messages, transcript
from rollmill.prompts.replies import overall, parse_reply
from rollmill.prompts.tools import Json
from rollmill.tasks.rows import conversation_in

NO_OBJECTIONS = "No problems were found."


class Sections(dict[str, str]):
    """A section that the model left out reads as empty, since bad output must not stop a run."""

    def __missing__(self, name: str) -> str:
        return ""


@dataclass(frozen=True, slots=True)
class Ancestor:
    """A sample higher up the tree. It prints as its text, and is false if its stage was skipped."""

    text: str = ""  # without the reasoning
    reasoning: str = ""
    finish_reason: str | None = None
    answer: str = ""  # in any environment
    sql: str = ""
    patch: str = ""
    status: Status | None = None
    feedback: str = ""
    error: str = ""
    result: str = ""
    verdict: Verdict | None = None
    sections: Sections = field(default_factory=Sections)
    skipped: bool = False

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return not self.skipped


SKIPPED = Ancestor(skipped=True)


@dataclass(frozen=True, slots=True)
class Critique:
    """The critiques since the draft, read as one. With none, it is false and finds nothing wrong."""

    text: str
    reasoning: str
    verdict: Verdict | None
    sections: Sections
    parts: tuple[Ancestor, ...]

    def __str__(self) -> str:
        return self.text

    def __iter__(self) -> Iterator[Ancestor]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


@dataclass(frozen=True, slots=True)
class ShownCandidate:
    """One of a task's distinct final answers, as a selector sees it. It prints as the answer."""

    answer: str = ""
    result: str = ""
    votes: int = 0

    def __str__(self) -> str:
        return self.answer


def ancestor_of(sample: Sample, grade: Grade, answer_name: str) -> Ancestor:
    answer, reply = grade.answer or "", parse_reply(sample.text, sample.open_thought)
    return Ancestor(
        text=reply.content,
        reasoning=reply.reasoning,
        finish_reason=sample.finish_reason,
        answer=answer,
        sql=answer if answer_name == "sql" else "",
        patch=answer if answer_name == "patch" else "",
        status=grade.status,
        feedback=grade.feedback or "",
        error=grade.error or "",
        result=grade.preview or "",
        verdict=grade.verdict,
        sections=Sections((section.name, section.text) for section in grade.sections),
    )


def variables(
    task: Task,
    stage: Stage,
    chat_format: str | None,
    lineage: Sequence[tuple[Stage, Ancestor]],
    *,
    verbatim: bool = False,
) -> dict[str, object]:
    """`lineage` runs from the root down. `verbatim` keeps the white space around a critique, as MATS does.

    A stage named like a built-in variable does not hide it.
    """
    seen: dict[str, object] = {above.variable: ancestor for above, ancestor in lineage}
    draft, critiques = SKIPPED, list[tuple[Stage, Ancestor]]()
    for above, ancestor in lineage:
        if ancestor and above.output == "critique":
            critiques.append((above, ancestor))
        elif ancestor:
            draft, critiques = ancestor, []
    if lineage:
        seen |= {"draft": draft, "critique": _combine(critiques, verbatim)}
    return (
        {"dialect": DEFAULT_DIALECT}
        | seen
        | {"max_turns": stage.turn_limit, "tools": bool(stage.tools), "chat_format": chat_format}
        | task.inputs
    )


def choice_variables(
    task: Task, chat_format: str | None, candidates: Sequence[ShownCandidate]
) -> dict[str, object]:
    """A selector has many drafts above it, and so no `draft`. `inputs` lets one template fit any task."""
    shared = {"candidates": candidates, "inputs": task.inputs, "chat_format": chat_format}
    return shared | {"dialect": DEFAULT_DIALECT} | task.inputs


def _combine(critiques: Sequence[tuple[Stage, Ancestor]], verbatim: bool) -> Critique:
    texts, sections = [], Sections()
    for stage, critique in critiques:
        text = critique.text if verbatim else critique.text.strip()
        if stage.section and stage.section not in critique.sections:
            sections[stage.section] = text.strip()
            text = f"<{stage.section}>\n{text}\n</{stage.section}>"
        sections |= critique.sections
        texts.append(text)
    return Critique(
        text="\n\n".join(texts) if critiques else NO_OBJECTIONS,
        reasoning="\n\n".join(critique.reasoning for _, critique in critiques if critique.reasoning),
        verdict=overall([critique.verdict for _, critique in critiques]),
        sections=sections,
        parts=tuple(critique for _, critique in critiques),
    )


_ENVIRONMENTS = Path(__file__).parents[1] / "environments"  # each keeps its own, beside the shared ones


def builtin_templates() -> dict[str, Path]:
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for folder in sorted(_ENVIRONMENTS.glob("**/templates"))
        for path in sorted(folder.rglob("*.jinja"))
    }


def template_source(prompt: str | None, key: str = "prompt") -> str:
    if prompt is None:
        return ""
    builtins = builtin_templates()
    if prompt in builtins:
        return builtins[prompt].read_text(encoding="utf-8")
    path = Path(os.path.expanduser(prompt))  # noqa: PTH111, never raises
    if not path.is_file():
        fix = f"Paths start at {Path.cwd()}." if path.suffix else suggest(prompt, builtins)
        raise ConfigError(f"{key}: '{prompt}' is neither a built-in template nor a file. {fix}")
    source = read_text(path)
    # Jinja writes one kind of line end throughout, and a template must reach the model byte for byte.
    if "\r" in source and not source.count("\r") == source.count("\n") == source.count("\r\n"):
        raise ConfigError(
            f"{key}: {prompt} mixes kinds of line end. Save it with LF or with CRLF throughout."
        )
    return source


def jinja_for(source: str) -> jinja2.Environment:
    jinja = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        newline_sequence="\r\n" if "\r\n" in source else "\n",
        finalize=_unless_messages,
    )
    jinja.filters["transcript"] = transcript
    return jinja


class ConversationError(ConfigError):
    """A row's conversation cannot be sent as the stage asks."""


def _unless_messages(value: object) -> object:
    if isinstance(value, list) and conversation_in(value):
        raise ConversationError("it would show the model a list of messages as Python prints it")
    return value


class StageTemplate:
    def __init__(self, stage: Stage) -> None:
        source = template_source(stage.prompt)
        jinja = jinja_for(source)
        self._stage = stage
        self._template = jinja.from_string(source)
        self._when = jinja.compile_expression(stage.when, undefined_to_none=False) if stage.when else None

    def applies(self, variables: Mapping[str, object]) -> bool:
        try:
            return self._when is None or bool(self._when(variables))
        except Exception as error:
            raise ConfigError(f"Stage '{self._stage.name}': `when` failed: {error}.") from error

    def messages(self, variables: Mapping[str, object]) -> list[Json]:
        stage = self._stage
        messages = self._conversation(stage.messages, variables) if stage.messages else []
        if stage.system is not None and not (messages and messages[0]["role"] in ("system", "developer")):
            messages.insert(0, {"role": "system", "content": stage.system})
        if stage.prompt is not None:
            messages.append({"role": "user", "content": self._text(variables)})
        return messages

    def _conversation(self, name: str, variables: Mapping[str, object]) -> list[Json]:
        where = f"Stage '{self._stage.name}' cannot send `{name}`"
        try:
            messages = read_messages(variables[name])
        except InputError as error:
            raise ConversationError(f"{where}: {error}") from None
        last = messages[-1]["role"] if messages else None
        if self._stage.prompt is None and last not in ("user", "tool"):
            problem = f"it ends with the {last}'s turn" if last else "it is empty"
            raise ConversationError(
                f"{where}: {problem}, so there is nothing to reply to. End it with a user's message or a "
                "tool's result, or give the stage a `prompt`."
            )
        return messages

    def _text(self, variables: Mapping[str, object]) -> str:
        where = f"Stage '{self._stage.name}': {self._stage.prompt} failed"
        try:
            return self._template.render(variables)
        except ConversationError as error:
            name = next((name for name, value in variables.items() if conversation_in(value)), "INPUT")
            raise ConversationError(
                f"{where}: {error}. To send them as turns, give the stage `messages: {name}` and take them "
                f"out of the template. To quote them as text, write {{{{ {name} | transcript }}}}."
            ) from None
        except Exception as error:
            raise ConfigError(f"{where}: {error}.") from error


_ANY_TASK = Task()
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
        if stage.messages is not None and stage.messages not in inputs[stage.environment]:
            raise ConfigError(
                f"{key}.messages: '{stage.messages}' is not among the `inputs` of '{stage.environment}'. "
                f"{suggest(stage.messages, inputs[stage.environment])}"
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
                    _check_attribute(key, loop.target.name, ShownCandidate(), access.attr)
    for comparison in template.find_all(nodes.Compare):
        check_comparison(key, comparison)


def _check_attribute(key: str, name: str, value: object, attribute: str) -> None:
    if isinstance(value, Ancestor | Critique | ShownCandidate):
        known = dict.fromkeys(field.name for field in dataclasses.fields(value))
        if attribute not in known:
            raise ConfigError(f"{key}: '{name}' has no '{attribute}'. {_fix(attribute, known)}")


def check_comparison(key: str, comparison: nodes.Compare) -> None:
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
