"""Scores answers against gold queries under the configured rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from rollmill.core.config.grading import Grading
from rollmill.core.progress import Progress
from rollmill.environments.base import Outcome
from rollmill.environments.sql import rules
from rollmill.environments.sql.executor import SQLITE_VERSION, Executor
from rollmill.environments.sql.messages import Database, Execution, Query, QueryPair, RuleName, Score
from rollmill.environments.sql.preview import describe

Item = TypeVar("Item")

# Bounds the results held at once, while keeping look-ups in the row cache few.
CHUNK_ITEMS = 4096


class Attempt(NamedTuple):
    database: Database
    gold_sql: str
    sql: str  # empty when the reply held none


def graded_text(grading: Grading, sql: str) -> str:
    """The text whose result is compared."""
    return rules.spider_text(sql, drop_distinct=grading.drop_distinct) if grading.rule == "spider" else sql


def chunks(label: str, items: Sequence[Item]) -> Iterator[tuple[Sequence[Item], Callable[[float], None]]]:
    """Each chunk, with a function that reports a further share of it as done."""
    progress, done = Progress(label, len(items)), 0.0
    for start in range(0, len(items), CHUNK_ITEMS):
        chunk = items[start : start + CHUNK_ITEMS]

        def advance(share: float, size: int = len(chunk)) -> None:
            nonlocal done
            before, done = done, done + share * size
            progress.advance(round(done) - round(before))

        yield chunk, advance


def grade(
    executor: Executor,
    grading: Grading,
    attempts: Sequence[Attempt],
    digests: Mapping[Database, str],
    *,
    official: bool = False,
) -> list[Outcome]:
    """`official` gives the benchmark's own soft F1, which is a figure to report and no reward."""
    rule: RuleName = "official_soft_f1" if official and grading.rule == "soft_f1" else grading.rule
    # In this order a worker stays on one database, and a gold query's answers share a chunk.
    distinct = sorted(dict.fromkeys(attempts), key=lambda attempt: (attempt.database.path, attempt.gold_sql))
    outcomes: dict[Attempt, Outcome] = {}
    for chunk, advance in chunks("Grading distinct answers", distinct):
        outcomes.update(
            zip(chunk, _grade_chunk(executor, grading, rule, chunk, digests, advance), strict=True)
        )
    return [outcomes[attempt] for attempt in attempts]


def _grade_chunk(
    executor: Executor,
    grading: Grading,
    rule: RuleName,
    attempts: Sequence[Attempt],
    digests: Mapping[Database, str],
    advance: Callable[[float], None],
) -> Iterator[Outcome]:
    queries = [
        (
            Query(database, graded_text(grading, gold)),
            Query(database, graded_text(grading, sql)),
            Query(database, sql),
        )
        for database, gold, sql in attempts
    ]
    ran = executor.run((query for three in queries for query in three), digests, advance)

    scores: list[Score | Execution | QueryPair] = []
    for gold, answer, _ in queries:
        if ran[gold].status == ran[answer].status == "ok":
            score = rules.score(rule, gold.sql, ran[gold], ran[answer])
            scores.append(score or QueryPair(gold.database, gold.sql, answer.sql, rule))
        else:
            scores.append(ran[answer])
    compared = executor.compare([score for score in scores if isinstance(score, QueryPair)])

    for (gold, _, as_written), pending in zip(queries, scores, strict=True):
        result = compared[pending] if isinstance(pending, QueryPair) else pending
        score = result if isinstance(result, Score) else rules.WRONG
        status = "ok" if isinstance(result, Score) else result.status
        shown = ran[as_written]
        feedback, preview = describe(shown, grading.preview)
        yield Outcome(
            status=status if ran[gold].status == "ok" else "gold_error",
            reward=score.reward,
            correct=score.correct,
            feedback=feedback,
            error=shown.error,
            preview=preview,
            result_digest=shown.set_digest,
            rule=grading.rule_label,
            sqlite_version=SQLITE_VERSION,
        )
