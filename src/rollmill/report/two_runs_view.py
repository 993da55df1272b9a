"""What `rollmill compare` prints for people."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.console import Console, RenderableType
from rich.text import Text

from rollmill.report.changed_settings import changed_settings
from rollmill.report.figures import StageFigures, Summary, read_summary
from rollmill.report.headline import change_in_words, power_in_words
from rollmill.report.statistics import task_change
from rollmill.report.terminal import plain_table, printable
from rollmill.report.two_runs import Run, SharedTree, TwoRuns
from rollmill.report.wording import counted, percent

LISTED_EACH_WAY = 10

_TITLES = {
    "better": "B is better than A.",
    "worse": "B is worse than A.",
    "no_gain": "B is no better than A.",
    "cannot_tell": "These tasks cannot tell B from A.",
}


def print_two_runs(runs: TwoRuns) -> None:
    summaries = {"A": read_summary(runs.a.folder), "B": read_summary(runs.b.folder)}
    sections = [
        iter([f"A  {runs.a.folder}", f"B  {runs.b.folder}"]),
        *(_finding(runs, tree) for tree in runs.trees),
        _settings(runs),
        _costs(runs, summaries),
        *(_changed_tasks(runs, tree) for tree in runs.trees),
    ]
    console = Console(highlight=False, markup=False, emoji=False)
    for position, parts in enumerate(filter(None, map(list, sections))):
        if position:
            console.print()
        for part in parts:
            if isinstance(part, str):  # unbroken, so that a command can be copied
                console.print(printable(part), soft_wrap=True)
            else:
                console.print(part)


def _finding(runs: TwoRuns, tree: SharedTree) -> Iterator[RenderableType]:
    found = runs.comparison(tree)
    a, b = (percent(fmean(own.accuracy[each] for each in tree.task_ids)) for own in (tree.a, tree.b))
    yield Text(f"{tree.name}: {_TITLES[found.finding]}", "bold")
    yield f"Accuracy is {a} in A and {b} in B: {change_in_words(found)}."
    yield power_in_words([found])


def _settings(runs: TwoRuns) -> Iterator[RenderableType]:
    table = plain_table("Setting", "A", "B", labels=3)
    for changed in changed_settings(runs.a.settings, runs.b.settings):
        table.add_row(*(Text(printable(cell)) for cell in changed))
    yield table if table.row_count else "No setting differs."
    # A checkpoint or a template can change under the same name.
    retrained = {
        stage: None
        for tree in runs.trees
        for stage, weights in sorted(tree.a.weights.items())
        if tree.b.weights.get(stage, weights) != weights
    }
    if retrained:
        yield f"These stages sampled from different models: {', '.join(retrained)}."
    reworded = {
        each for tree in runs.trees for each in tree.task_ids if tree.a.prompts[each] != tree.b.prompts[each]
    }
    if reworded:
        yield f"The first prompt differs for {counted(len(reworded), 'task')}."


def _costs(runs: TwoRuns, summaries: dict[str, Summary]) -> Iterator[RenderableType]:
    table = plain_table("Cost", "run", "samples", "prompt tokens", "generated tokens", labels=2)
    parts: list[str | None] = [tree.name for tree in runs.trees]
    if any(len(summary.trees) > 1 for summary in summaries.values()):
        parts.append(None)
    for part in parts:
        for label, summary in summaries.items():
            table.add_row(part or "whole run", label, *_sums(_stages(summary, part)))
    yield table
    for label, summary in summaries.items():
        if uncounted := sum(stage.uncounted for stage in _stages(summary, None)):
            yield f"{label}: generated tokens leave out {counted(uncounted, 'sample')} with no count."
        yield from (f"{label}: {bill.sentence}" for bill in summary.bills)


def _stages(summary: Summary, name: str | None) -> list[StageFigures]:
    return [stage for tree in summary.trees if name in (None, tree.tree) for stage in tree.stages]


def _sums(stages: Sequence[StageFigures]) -> Iterator[str]:
    for count in ("samples", "prompt_tokens", "completion_tokens"):
        yield f"{sum(getattr(stage, count) for stage in stages):,}"


def _changed_tasks(runs: TwoRuns, tree: SharedTree) -> Iterator[RenderableType]:
    changes = {each: task_change(tree.a.accuracy[each], tree.b.accuracy[each]) for each in tree.task_ids}
    largest_first = sorted(changes, key=lambda each: -abs(changes[each]))
    better = [each for each in largest_first if changes[each] > 0]
    worse = [each for each in largest_first if changes[each] < 0]
    if not (listed := better[:LISTED_EACH_WAY] + worse[:LISTED_EACH_WAY]):
        return
    table = plain_table("Task", "A", "B", "question")
    table.columns[0].no_wrap = True
    table.columns[-1].justify = "left"
    for each in listed:
        question = Text(printable(" ".join(runs.b.tasks[each]["question"].split())))
        question.truncate(100, overflow="ellipsis")
        scores = (percent(own.accuracy[each]) for own in (tree.a, tree.b))
        table.add_row(Text(printable(each)), *scores, question)
    title = f"{tree.name}: B did better on {counted(len(better), 'task')} and worse on {len(worse):,}."
    yield Text(title, "bold")
    yield table
    if unlisted := len(better) + len(worse) - len(listed):
        yield f"These changed most, and {unlisted:,} more are not listed."
    yield "To read a task in each run:"
    yield from (_show_command(run, tree.name, listed[0]) for run in (runs.a, runs.b))


def _show_command(run: Run, tree: str, task_id: str) -> str:
    name = ["--", task_id] if task_id.startswith("-") else [task_id]
    return "  " + shlex.join(["rollmill", "show", "-r", str(run.folder), "--tree", tree, *name])
