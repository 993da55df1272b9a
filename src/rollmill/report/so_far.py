"""A task's exact prompts, with the replies and grades that exist so far."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import RenderableType
from rich.rule import Rule
from rich.text import Text

from rollmill.core.config import Config
from rollmill.core.plan import Tree
from rollmill.core.records import Grade, Prompt, Sample
from rollmill.core.task import Task
from rollmill.report.terminal import printable
from rollmill.report.views import View, outcome_text
from rollmill.report.wording import counted, spaced
from rollmill.rollout.dry_run import dry_run, files_at_hand, is_placeholder
from rollmill.rollout.tree import TaskTree


def cached_view(config: Config, tree: Tree, task: Task, directory: Path) -> View:
    """`directory` is where the config's relative paths start."""
    with contextlib.chdir(directory):
        return exchanges_view(dry_run(config, tree, [task], files_at_hand(config)), most_prompts=None)


def exchanges_view(trees: Sequence[TaskTree], most_prompts: int | None) -> View:
    """`most_prompts` is for each task and stage."""
    return View(*(part for tree in trees for part in _task(tree, most_prompts)))


def _task(tree: TaskTree, most_prompts: int | None) -> Iterator[RenderableType]:
    task = tree.task
    yield Rule(Text(printable(f"Task {task.task_id}"), "bold"), characters="=", align="left")
    yield Text(printable(task.question), "bold")
    for name, fact in (
        ("gold", next(iter(task.shown.golds), None)),
        ("target", task.definition and task.target_json),
    ):
        if fact:
            yield Text.assemble((f"{name}: ", "dim"), printable(fact))
    for stage in (*tree.stages, *filter(None, [tree.selector])):
        prompts, samples = (
            [p for p in tree.prompts.values() if p.stage == stage.name],
            tree.samples_of(stage.name),
        )
        if not prompts:
            yield Text(f"\n{stage.name} has nothing to ask.", "dim")
        for number, prompt in enumerate(prompts[:most_prompts], 1):
            yield Text()
            yield Rule(Text(f"{stage.name}, prompt {number} of {len(prompts)}"), characters="-", align="left")
            yield from _exchange(tree, prompt, [each for each in samples if each.group_id == prompt.group_id])
        if missing := sum(map(is_placeholder, samples)):
            yield Text(
                f"\n{stage.name} has yet to draw {counted(missing, 'sample')} for this task.", "yellow"
            )
            return  # the prompts below would quote placeholders


def _exchange(tree: TaskTree, prompt: Prompt, samples: Sequence[Sample]) -> Iterator[RenderableType]:
    yield Text(printable(prompt.text), "dim")
    for sample in (each for each in samples if not is_placeholder(each)):
        grade = tree.grades[sample.sample_id]
        ending = (
            ""
            if sample.finish_reason in ("stop", "submitted")
            else f", ended by {spaced(sample.finish_reason)}"
        )
        yield Text.assemble((f"\nReply {sample.index + 1}: ", "bold"), _verdict(grade), ending)
        for turn in sample.turns or ():
            yield Text.assemble((f"[{turn.role}] ", "dim"), printable(turn.content))
        if sample.turns is None:
            yield Text(printable(sample.text))
        for name, fact in (("answer", grade.answer), ("result", grade.error or grade.preview)):
            if fact and fact.strip() != sample.text.strip():
                yield Text.assemble((f"{name}: ", "dim"), printable(fact))


def _verdict(grade: Grade) -> Text:
    if grade.status is None:
        return outcome_text(None, grade.verdict)
    outcome = "correct" if grade.correct else "wrong" if grade.status == "ok" else grade.status
    marks = "".join(f", {spaced(kind)}" for kind in (*grade.mistakes, *grade.flags))
    return outcome_text(outcome, None).append(f", reward {grade.reward or 0:g}{marks}")
