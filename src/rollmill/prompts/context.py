"""All that a template or a `when` can see. The target and every reward are left out here, once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rollmill.core.config.stages import Stage
from rollmill.core.records import Grade, Sample, Status, Verdict
from rollmill.core.task import Task
from rollmill.prompts.critiques import overall
from rollmill.prompts.replies import parse_reply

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
class Candidate:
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
        seen
        | {"max_turns": stage.turn_limit, "tools": bool(stage.tools), "chat_format": chat_format}
        | task.inputs
    )


def choice_variables(
    task: Task, chat_format: str | None, candidates: Sequence[Candidate]
) -> dict[str, object]:
    """A selector has many drafts above it, and so no `draft`. `inputs` lets one template fit any task."""
    return {"candidates": candidates, "inputs": task.inputs, "chat_format": chat_format} | task.inputs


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
