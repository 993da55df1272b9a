"""Runs answers beside their golds, and scores each pair under its rule."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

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
    ties = {
        pair: [
            Query(pair.database, sql)
            for sql in rules.tie_queries(pair.rule, pair.gold_sql, ran[gold], ran[answer])
        ]
        for pair, (gold, answer) in sides.items()
        if ran[gold].status == ran[answer].status == "ok"
    }
    ran |= executor.run((query for queries in ties.values() for query in queries), digests)
    results: dict[QueryPair, Score | Execution | None] = {pair: ran[sides[pair][1]] for pair in sides}
    side_by_side = {}
    for pair, queries in ties.items():
        (gold, answer), tied = sides[pair], queries if all(ran[q].status == "ok" for q in queries) else []
        results[pair] = rules.score(pair.rule, pair.gold_sql, ran[gold], ran[answer], [ran[q] for q in tied])
        if results[pair] is None:
            side_by_side[replace(pair, tie_queries=tuple(query.sql for query in tied))] = pair
    results |= {side_by_side[sent]: result for sent, result in executor.compare(list(side_by_side)).items()}
    return {
        pair: _comparison(ran[gold], ran[answer], results[pair]) for pair, (gold, answer) in sides.items()
    }


def _comparison(gold: Execution, answer: Execution, result: Score | Execution | None) -> Comparison:
    if isinstance(result, Score):
        return Comparison(gold, answer, "ok", result)
    assert result
    return Comparison(gold, answer, result.status if gold.status == "ok" else "gold_error", rules.WRONG)
