"""Grades prediction rows and sums them up. A row whose gold cannot run is kept, with the reason."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from rollmill.core.config.grading import Grading
from rollmill.core.errors import InputError
from rollmill.core.records import Status
from rollmill.environments.sql.audit import gold_exclusion, open_databases
from rollmill.environments.sql.executor import SQLITE_VERSION, Executor
from rollmill.environments.sql.grader import Attempt, grade, graded_text
from rollmill.environments.sql.messages import Query
from rollmill.environments.sql.predictions.reading import Prediction
from rollmill.store.atomic import replacing

_LEVELS = ("simple", "easy", "moderate", "medium", "challenging", "hard", "extra")


@dataclass(frozen=True, slots=True)
class PredictionGrade:
    correct: bool
    status: Status
    reward: float
    error: str | None  # of the prediction
    excluded: str | None  # why no prediction could have been right


def judge(predictions: Sequence[Prediction], grading: Grading, jobs: int) -> list[PredictionGrade]:
    with closing(Executor(grading, cache=None, jobs=jobs)) as executor:
        databases, unusable = open_databases(executor, dict.fromkeys(row.db_path for row in predictions))
        if not databases:
            raise InputError(f"No database can be used ({next(iter(unusable.values()))}). Check --databases.")
        attempts = {
            position: Attempt(databases[row.db_path], row.gold_sql or "", row.sql or "")
            for position, row in enumerate(predictions)
            if row.db_path in databases
        }
        outcomes = dict(
            zip(attempts, grade(executor, grading, list(attempts.values()), {}, official=True), strict=True)
        )
        broken = {
            position: Query(attempt.database, graded_text(grading, attempt.gold_sql))
            for position, attempt in attempts.items()
            if outcomes[position].status == "gold_error"
        }
        golds = executor.run(broken.values())
    verdicts = []
    for position, row in enumerate(predictions):
        if outcome := outcomes.get(position):
            excluded = gold_exclusion(golds[broken[position]]) if position in broken else None
            excluded = excluded or (row.fault and f"failed_request: {row.fault}")
            verdicts.append(
                PredictionGrade(outcome.correct, outcome.status, outcome.reward, outcome.error, excluded)
            )
        else:
            verdicts.append(PredictionGrade(False, "gold_error", 0.0, None, unusable[row.db_path]))
    return verdicts


def write_verdicts(
    path: Path, predictions: Sequence[Prediction], verdicts: Sequence[PredictionGrade], rule: str
) -> None:
    with replacing(path) as scratch, scratch.open("w") as file:
        for row, verdict in zip(predictions, verdicts, strict=True):
            graded = row.fields | asdict(verdict) | {"rule": rule, "sqlite_version": SQLITE_VERSION}
            # The standard encoder, as a user's row may hold dates or half a character.
            print(json.dumps(graded, default=str), file=file)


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
