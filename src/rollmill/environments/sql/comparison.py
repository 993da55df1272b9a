"""Runs answers beside their golds, and scores each pair under its rule."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from rollmill.core.records import Status
from rollmill.environments.sql import rules
from rollmill.environments.sql.executor import Executor
from rollmill.environments.sql.messages import Database, Execution, Query, QueryPair, Score


class Comparison(NamedTuple):
    gold: Execution
    answer: Execution
    status: Status
    score: Score


def compare(
    executor: Executor,
    pairs: Iterable[QueryPair],
    digests: Mapping[Database, str],
    advance: Callable[[float], None] = lambda share: None,
) -> dict[QueryPair, Comparison]:
    sides = {pair: (Query(pair.database, pair.gold_sql), Query(pair.database, pair.sql)) for pair in pairs}
    ran = executor.run((query for both in sides.values() for query in both), digests, advance)
    results: dict[QueryPair, Score | Execution | None] = {
        pair: rules.score(pair.rule, pair.gold_sql, ran[gold], ran[answer])
        if ran[gold].status == ran[answer].status == "ok"
        else ran[answer]
        for pair, (gold, answer) in sides.items()
    }
    results.update(executor.compare([pair for pair, result in results.items() if result is None]))
    return {
        pair: _comparison(ran[gold], ran[answer], results[pair]) for pair, (gold, answer) in sides.items()
    }


def _comparison(gold: Execution, answer: Execution, result: Score | Execution | None) -> Comparison:
    if isinstance(result, Score):
        return Comparison(gold, answer, "ok", result)
    assert result
    return Comparison(gold, answer, result.status if gold.status == "ok" else "gold_error", rules.WRONG)
