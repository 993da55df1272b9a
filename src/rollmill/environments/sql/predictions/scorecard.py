"""Accuracy overall and by difficulty, with both denominators."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from rollmill.core.config.grading import Grading
from rollmill.environments.sql.executor import SQLITE_VERSION
from rollmill.environments.sql.predictions.reading import Prediction
from rollmill.environments.sql.predictions.verdicts import PredictionGrade

_LEVELS = ("simple", "easy", "moderate", "medium", "challenging", "hard", "extra")


def scorecard(
    predictions: Sequence[Prediction], verdicts: Sequence[PredictionGrade], grading: Grading
) -> Group:
    by_level = defaultdict[str, list[PredictionGrade]](list)
    if any(row.difficulty for row in predictions):
        for row, verdict in zip(predictions, verdicts, strict=True):
            by_level[row.difficulty or "unlabelled"].append(verdict)
    partial = grading.rule == "soft_f1"
    table = Table("difficulty", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("correct", "all rows", "without\nexcluded"):
        table.add_column(heading, justify="right", no_wrap=True)
    for heading in ("soft F1,\nall rows", "without\nexcluded") if partial else ():
        table.add_column(heading, justify="right", no_wrap=True)
    for level in [level for level in _LEVELS if level in by_level] + sorted(by_level.keys() - set(_LEVELS)):
        table.add_row(Text(level), *_figures(by_level[level], partial))
    table.add_row("overall", *_figures(verdicts, partial), style="bold")

    lines = [f"Status: {_tally(Counter(verdict.status for verdict in verdicts))}"]
    if reasons := Counter(verdict.excluded.partition(":")[0] for verdict in verdicts if verdict.excluded):
        lines.append(f"Excluded: {_tally(reasons)}")
    title = f"Execution accuracy, rule {grading.rule_label}, SQLite {SQLITE_VERSION}"
    return Group(Text(title), table, *map(Text, lines))


def _figures(verdicts: Sequence[PredictionGrade], partial: bool) -> list[str]:
    correct, reward = sum(v.correct for v in verdicts), sum(v.reward for v in verdicts)
    totals = (len(verdicts), sum(not verdict.excluded for verdict in verdicts))
    figures = [f"{correct:,}", *(f"{correct / total:.2%} of {total:,}" if total else "-" for total in totals)]
    return figures + [f"{reward / total:.2%}" if total else "-" for total in totals if partial]


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
