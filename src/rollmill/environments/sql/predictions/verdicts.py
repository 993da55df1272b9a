"""Grades prediction rows and sums them up. A row whose gold cannot run is kept, with the reason."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from rollmill.core.config.environments import Grading
from rollmill.core.errors import InputError
from rollmill.core.records import Status
from rollmill.environments.sql.audit import gold_exclusion, open_databases
from rollmill.environments.sql.connection import Query
from rollmill.environments.sql.databases import mention_unused_suites
from rollmill.environments.sql.dialects import SQLITE, dialect_of
from rollmill.environments.sql.executor import SQLITE_VERSION, Executor
from rollmill.environments.sql.grader import HARD_CODED, Attempt, grade, graded_text, open_probes, suite_of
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
    fragile: bool | None = None
    hard_coded: bool = False
    sqlite_version: str | None = None  # or another engine's name and version


def grade_predictions(
    predictions: Sequence[Prediction], grading: Grading, jobs: int
) -> list[PredictionGrade]:
    with ExitStack() as opened:
        executor = opened.enter_context(closing(Executor(grading, cache=None, jobs=jobs)))
        if probes := open_probes(grading, None):
            opened.callback(probes.close)
        databases, unusable = open_databases(executor, dict.fromkeys(row.db_path for row in predictions))
        if not databases:
            raise InputError(f"No database can be used ({next(iter(unusable.values()))}). Check --databases.")
        if not grading.suite:
            mention_unused_suites(databases, "--suite")
        suites = {path: suite_of(path, grading) for path in databases}
        attempts = {
            position: Attempt(
                databases[row.db_path], gold, row.sql or "", tuple(others), suites[row.db_path], row.rule
            )
            for position, row in enumerate(predictions)
            if row.db_path in databases
            for gold, *others in [row.golds or [""]]
        }
        graded = grade(executor, grading, list(attempts.values()), {}, official=True, probes=probes)
        outcomes = dict(zip(attempts, graded, strict=True))
        broken = {
            position: _gold_fault(executor, grading, attempt)
            for position, attempt in attempts.items()
            if outcomes[position].status == "gold_error"
        }
    verdicts = []
    for position, row in enumerate(predictions):
        if each := outcomes.get(position):
            excluded = broken.get(position) or (row.fault and f"failed_request: {row.fault}")
            probed = each.fragile, HARD_CODED in each.flags, each.sqlite_version
            verdicts.append(
                PredictionGrade(each.correct, each.status, each.reward, each.error, excluded, *probed)
            )
        else:
            engine = SQLITE_VERSION if dialect_of(row.db_path) == SQLITE else None
            verdicts.append(
                PredictionGrade(False, "gold_error", 0.0, None, unusable[row.db_path], sqlite_version=engine)
            )
    return verdicts


def _gold_fault(executor: Executor, grading: Grading, attempt: Attempt) -> str:
    gold = graded_text(grading.following(attempt.rule), attempt.gold_sql)
    runs = [Query(database, gold) for database in (attempt.database, *attempt.suite)]
    ran = executor.run(runs)
    failed = next((query for query in runs if ran[query].status != "ok"), runs[0])
    return gold_exclusion(ran[failed], None if failed is runs[0] else failed.database)


def write_verdicts(
    path: Path, predictions: Sequence[Prediction], verdicts: Sequence[PredictionGrade], grading: Grading
) -> None:
    unasked = () if grading.probes else ("fragile", HARD_CODED)
    with replacing(path) as scratch, scratch.open("w") as file:
        for row, verdict in zip(predictions, verdicts, strict=True):
            found = {name: value for name, value in asdict(verdict).items() if name not in unasked}
            rule = grading.following(row.rule).rule_label
            graded = row.fields | found | {"rule": rule}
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
    if grading.probes:
        fragile, hard_coded = sum(bool(v.fragile) for v in verdicts), sum(v.hard_coded for v in verdicts)
        lines.append(f"Probes: {fragile:,} fragile, {hard_coded:,} hard-coded")
    rules = sorted({grading.following(own).rule_label for own in {row.rule for row in predictions}})
    used = {verdict.sqlite_version for verdict in verdicts if verdict.sqlite_version}
    engines = sorted(f"SQLite {each}" if each == SQLITE_VERSION else each for each in used)
    title = f"Execution accuracy, rule {' and '.join(rules)}, {' and '.join(engines)}"
    return Group(Text(title), table, *map(Text, lines))


def _figures(verdicts: Sequence[PredictionGrade], partial: bool) -> list[str]:
    correct, reward = sum(v.correct for v in verdicts), sum(v.reward for v in verdicts)
    totals = (len(verdicts), sum(not verdict.excluded for verdict in verdicts))
    figures = [f"{correct:,}", *(f"{correct / total:.2%} of {total:,}" if total else "-" for total in totals)]
    return figures + [f"{reward / total:.2%}" if total else "-" for total in totals if partial]


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
