"""Scores answers against gold queries under the configured rule."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec.structs import replace

from rollmill.core.config.environments import Grading, Rule, stored_grading
from rollmill.core.progress import Progress
from rollmill.environments.base import Outcome
from rollmill.environments.sql import rules
from rollmill.environments.sql.connection import Database, Query, QueryPair, RuleName, Score
from rollmill.environments.sql.databases import locate, structure_key, suite_files
from rollmill.environments.sql.executor import Executor, ScoredPair, compare
from rollmill.environments.sql.preview import describe
from rollmill.environments.sql.schema.structure import column_names, tables_in
from rollmill.environments.sql.task import SqlTask

if TYPE_CHECKING:
    from rollmill.environments.sql.probes import Probes

Item = TypeVar("Item")

# Bounds the results held at once, while keeping look-ups in the row cache few.
CHUNK_ITEMS = 4096
HARD_CODED = "hard_coded"  # a grade's flag


class Attempt(NamedTuple):
    database: Database
    gold_sql: str
    sql: str  # empty when the reply held none
    other_golds: tuple[str, ...] = ()
    suite: tuple[Database, ...] = ()  # further databases on which it must match
    rule: Rule | None = None  # of its file, which holds unless the settings name one


def grading_of(task: SqlTask, grading: Grading) -> Grading:
    return _following(grading, stored_grading(task.grading).rule)


@functools.lru_cache(64)
def _following(grading: Grading, own: Rule | None) -> Grading:
    return grading.following(own)


def graded_text(grading: Grading, sql: str) -> str:
    """The text whose result is compared."""
    return rules.spider_text(sql, drop_distinct=grading.drop_distinct) if grading.rule == "spider" else sql


def suite_of(path: str | None, grading: Grading) -> tuple[Database, ...]:
    return tuple(map(locate, suite_files(path))) if grading.suite else ()


def open_probes(grading: Grading, cache: Path | None) -> "Probes | None":
    if not grading.probes:
        return None
    from rollmill.environments.sql.probes import Probes  # which imports sqlglot

    return Probes(grading.probes, cache)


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
    probes: "Probes | None" = None,
    names_mistakes: bool = False,
) -> list[Outcome]:
    """`official` gives the benchmark's own soft F1, which is a figure to report and no reward."""
    # In this order a worker stays on one database, and a gold query's answers share a chunk.
    distinct = sorted(dict.fromkeys(attempts), key=lambda attempt: (attempt.database.path, attempt.gold_sql))
    outcomes: dict[Attempt, Outcome] = {}
    for chunk, advance in chunks("Grading distinct answers", distinct):
        graded = _grade_chunk(executor, grading, official, chunk, digests, advance, probes)
        for attempt, (outcome, compared) in zip(chunk, graded, strict=True):
            if names_mistakes and outcome.status == "ok" and not outcome.correct:
                outcome = dataclasses.replace(outcome, mistakes=_mistakes(compared))
            outcomes[attempt] = outcome
    return [outcomes[attempt] for attempt in attempts]


def _grade_chunk(
    executor: Executor,
    grading: Grading,
    official: bool,
    attempts: Sequence[Attempt],
    digests: Mapping[Database, str],
    advance: Callable[[float], None],
    probes: "Probes | None",
) -> Iterator[tuple[Outcome, dict[QueryPair, ScoredPair]]]:
    """Each outcome is that against the gold which suits the answer best."""
    pairs = {each: _pairs(each, _following(grading, each.rule), official) for each in attempts}
    compared = compare(executor, itertools.chain(*pairs.values()), digests, advance)
    suites = {pair: each.suite for each in attempts if each.suite for pair in pairs[each]}
    _hold_to_suites(executor, compared, suites, digests)
    scored = {pair: each for pair, each in compared.items() if probes and each.score.reward}
    findings = probes.examine(executor, scored, digests) if probes else {}
    rewritten = (Query(each.database, each.sql) for each in attempts if each.sql != pairs[each][0].sql)
    as_written = executor.run(rewritten, digests)

    def merit(pair: QueryPair) -> tuple[float, ...]:
        *_, status, score = compared[pair]
        return score.correct, score.reward, status != "gold_error", -sum(map(bool, findings.get(pair, ())))

    for attempt, own in pairs.items():
        pair = max(own, key=merit) if attempt.other_golds else own[0]
        best, (fragile, hard_coded) = compared[pair], findings.get(pair, (None, False))
        query = Query(attempt.database, attempt.sql)
        shown = best.answer if attempt.sql == pair.sql else as_written[query]
        feedback, preview = describe(query, shown, grading.preview)
        outcome = Outcome(
            status=best.status,
            reward=0.0 if hard_coded and pair.rule != "official_soft_f1" else best.score.reward,
            correct=best.score.correct,
            feedback=feedback,
            error=shown.error,
            preview=preview,
            result_digest=rules.result_digest(pair.rule, attempt.gold_sql, shown),
            rule=_following(grading, attempt.rule).rule_label,
            sqlite_version=attempt.database.engine,
            flags=(HARD_CODED,) if hard_coded else (),
            fragile=fragile,
        )
        yield outcome, {each: compared[each] for each in own}


def _pairs(attempt: Attempt, grading: Grading, official: bool) -> list[QueryPair]:
    assert grading.rule
    rule: RuleName = "official_soft_f1" if official and grading.rule == "soft_f1" else grading.rule
    sql, golds = graded_text(grading, attempt.sql), (attempt.gold_sql, *attempt.other_golds)
    return [QueryPair(attempt.database, graded_text(grading, gold), sql, rule) for gold in golds]


def _hold_to_suites(
    executor: Executor,
    compared: dict[QueryPair, ScoredPair],
    suites: Mapping[QueryPair, Sequence[Database]],
    digests: Mapping[Database, str],
) -> None:
    """Lowers each score to the worst in its suite. What a later stage may see stays the first database's."""
    for position in range(max(map(len, suites.values()), default=0)):
        moved = {
            pair: replace(pair, database=suite[position])
            for pair, suite in suites.items()
            if position < len(suite) and compared[pair].score != rules.WRONG
        }
        elsewhere = compare(executor, moved.values(), digests)
        for pair, there in moved.items():
            own, other = compared[pair], elsewhere[there]
            score = Score(
                min(own.score.reward, other.score.reward), own.score.correct and other.score.correct
            )
            status = "gold_error" if other.status == "gold_error" else own.status
            compared[pair] = own._replace(score=score, status=status)


def _mistakes(compared: Mapping[QueryPair, ScoredPair]) -> tuple[str, ...]:
    """Against the gold that the answer is nearest to."""
    from rollmill.environments.sql.mistakes import find_mistakes  # which imports sqlglot

    found = (
        find_mistakes(
            pair.gold_sql, pair.sql, each.gold, each.answer, names, pair.rule, pair.database.dialect
        )
        for pair, each in compared.items()
        if each.status == each.answer.status == "ok"
        for names in [_names(structure_key(pair.database))]
    )
    return min(filter(None, found), key=len, default=())


@functools.lru_cache(256)
def _names(database: Database) -> frozenset[tuple[str, str]]:
    tables = column_names(tables_in(database.path))
    return frozenset((table, column) for table, columns in tables.items() for column in columns)
