"""The audit as a table for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rollmill.core.task import Task

_EXAMPLE_CHARACTERS = 300


def audit_table(tasks: Sequence[Task]) -> RenderableType:
    """Counts per split, then one example of each kind of exclusion. Flags count runnable tasks only."""
    totals: dict[str, Counter[str]] = {name: Counter() for name in ("tasks", "runnable", "trainable")}
    excluded: dict[str, Counter[str]] = defaultdict(Counter)
    flagged: dict[str, Counter[str]] = defaultdict(Counter)
    examples: dict[str, str] = {}
    for task in tasks:
        totals["tasks"][task.split] += 1
        totals["trainable"][task.split] += task.trainable
        if task.excluded is None:
            totals["runnable"][task.split] += 1
            for flag in task.flags:
                flagged[flag][task.split] += 1
        else:
            kind, _, detail = task.excluded.partition(": ")
            excluded[kind][task.split] += 1
            examples.setdefault(kind, f"{kind}, such as task {task.task_id}: {detail}")

    splits = list(totals["tasks"])
    table = Table("Audit", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for split in splits:
        table.add_column(Text(split), justify="right")
    rows = [
        *totals.items(),
        *((f"excluded: {kind}", counts) for kind, counts in sorted(excluded.items())),
        *((f"flagged: {flag}", counts) for flag, counts in sorted(flagged.items())),
    ]
    for label, counts in rows:
        table.add_row(Text(label), *(f"{counts[split]:,}" for split in splits))
    return Group(table, *(Text(_one_line(examples[kind]), style="dim") for kind in sorted(examples)))


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text[:_EXAMPLE_CHARACTERS])
