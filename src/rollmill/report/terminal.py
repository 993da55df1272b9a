"""The few lines that end a run."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from rollmill.core.task import TRAIN_SPLIT
from rollmill.report.figures import Summary, read_summary
from rollmill.report.findings import cache_in_words
from rollmill.report.headline import gains_in_words
from rollmill.report.wording import counted, figure, percent, share
from rollmill.store.layout import Layout

MOST_FAMILIES = 8


def print_summary(output: Path) -> None:
    summary, console = read_summary(output), Console(highlight=False, markup=False, emoji=False)
    console.print()
    console.print(summary.headline.title, style="bold")
    console.print(" ".join(summary.headline.details))
    for table in (_accuracy(summary), _rewards(summary), _families(summary), _pairs(summary)):
        if table.row_count:
            console.print()
            console.print(table)
    console.print()
    if summary.rule:
        console.print(f"Grading rule: {summary.rule}.")
    for gain in gains_in_words(summary):
        console.print(gain, soft_wrap=True)
    for note in summary.notes:
        console.print(f"Note: {printable(note)}", style="yellow", soft_wrap=True)
    costs = [*cache_in_words(summary), *(bill.sentence for bill in summary.bills)]
    for line in (*costs, *_exclusions(summary), *_places(Layout(output))):
        console.print(line, soft_wrap=True)
    if any(tree.seed is not None for tree in summary.trees):  # whose rows push the answer off the screen
        console.print(f"\n{summary.headline.title}", style="bold", soft_wrap=True)


def plain_table(*headers: str, labels: int = 1) -> Table:
    """Its first `labels` columns hold words, the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if position < labels else "right", overflow="fold")
    return table


def printable(text: str) -> str:
    """A control character would drive the terminal, so it is shown by its code."""
    if text.isprintable():
        return text
    lines = text.replace("\r\n", "\n")
    return "".join(c if c.isprintable() or c in "\n\t\xa0\u200d" else ascii(c)[1:-1] for c in lines)


def _accuracy(summary: Summary) -> Table:
    names = list(dict.fromkeys(s.stage for tree in summary.trees for s in tree.stages if s.scores))
    table = plain_table("Accuracy", "tasks", *names, "vote", "oracle")
    for tree in summary.trees:
        if (scores := tree.scores) and not summary.scale:
            stages = {stage.stage: stage.scores.accuracy for stage in tree.stages if stage.scores}
            shares = [*map(stages.get, names), *([None] * 2 if tree.greedy else [scores.vote, scores.oracle])]
            table.add_row(tree.tree, f"{scores.tasks:,}", *map(percent, shares))
    return table


def _rewards(summary: Summary) -> Table:
    """A stage's parts go down the table, as there may be many."""
    names = list(dict.fromkeys(s.stage for tree in summary.trees for s in tree.stages if s.scores))
    table = plain_table("Mean", "of", *names, labels=2)
    for tree in summary.trees if summary.shows_rewards else ():
        means = {s.stage: {"reward": s.scores.reward} | s.parts for s in tree.stages if s.scores}
        for at, part in enumerate(("reward", *summary.part_names) if means else ()):
            figures = (figure(means.get(name, {}).get(part)) for name in names)
            table.add_row("" if at else tree.tree, Text(printable(part)), *figures)
    return table


def _families(summary: Summary) -> Table:
    tree = next((tree for tree in summary.trees if tree.tree == summary.headline.tree), None)
    table = plain_table(
        f"Families in {summary.headline.tree}", "tasks", "reward" if summary.scale else "accuracy"
    )
    if tree and 1 < len(tree.by["family"]) <= MOST_FAMILIES:
        for family, scores in tree.by["family"].items():
            level = figure(scores.reward) if summary.scale else percent(scores.accuracy)
            table.add_row(Text(printable(family)), f"{scores.tasks:,}", level)
    return table


def _pairs(summary: Summary) -> Table:
    table = plain_table("Pair set", "round", "pairs", "groups", "no signal", "chosen longer", labels=2)
    for tree in summary.trees:
        for each in tree.pair_sets:
            shares = share(each.groups_without_signal, each.groups), percent(each.length_bias)
            table.add_row(each.pair_set, tree.round, f"{each.pairs:,}", f"{each.groups:,}", *shares)
    return table


def _exclusions(summary: Summary) -> Iterator[RenderableType]:
    for split in summary.audit:
        if split.split == TRAIN_SPLIT and (barred := split.runnable - split.trainable):
            yield (
                f"{split.split}: {barred:,} of {counted(split.runnable, 'runnable task')} are flagged, "
                "and so in no export."
            )
        if split.gold_columns_checked:
            yield (
                f"{split.split}: the schema text keeps every gold column for {split.gold_columns_kept:,} of "
                f"{counted(split.gold_columns_checked, 'task')}."
            )
        if not split.excluded:
            yield f"{split.split}: {counted(split.tasks, 'task')}, none excluded."
            continue
        kinds = ", ".join(f"{count:,} {printable(kind)}" for kind, count in split.excluded.items())
        excluded = split.tasks - split.runnable
        yield f"{split.split}: {excluded:,} of {counted(split.tasks, 'task')} excluded ({kinds})."
        ran = [
            tree for tree in summary.trees if tree.split == split.split and tree.scores and not summary.scale
        ]
        for tree in ran:
            if tree.round == ran[-1].round and (scores := tree.scores):
                yield (
                    f"  {tree.tree} scores {percent(scores.accuracy)} of the {scores.tasks:,} that ran "
                    f"and {percent(tree.accuracy_of_all)} of all {scores.tasks + excluded:,}."
                )


def _places(layout: Layout) -> Iterator[RenderableType]:
    yield ""
    yield f"Report   {layout.report}"
    place = "" if layout.root == Path("results") else f" -r {shlex.quote(str(layout.root))}"
    yield f"Tables   {layout.catalog}  (rollmill sql{place}, rollmill show{place})"
    if layout.export.is_dir():
        yield f"Exports  {layout.export}"
