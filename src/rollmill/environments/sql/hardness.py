"""Spider's four levels of difficulty, counted from a gold query as its grader counts them."""

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from rollmill.environments.sql.syntax import parse
from rollmill.environments.sql.task import SqlTask


def with_hardness(tasks: Sequence[SqlTask]) -> list[SqlTask]:
    return [replace(task, difficulty=task.difficulty or spider_hardness(task.gold_sql)) for task in tasks]


def spider_hardness(sql: str | None) -> str | None:
    query, nested = parse(sql or ""), 0
    while isinstance(query, exp.SetOperation):  # the grader takes all that follows as one nested query
        query, nested = query.left, 1
    if not isinstance(query, exp.Select):
        return None
    clauses, subqueries, plurals = _counts(query)
    if nested := nested + subqueries:
        return "hard" if nested == 1 and clauses <= 1 and not plurals else "extra"
    if clauses <= 1 and not plurals:
        return "easy"
    if (clauses <= 1 and plurals <= 2) or (clauses <= 2 and plurals <= 1):
        return "medium"
    return "hard" if (clauses <= 2 and plurals > 2) or (clauses == 3 and plurals <= 2) else "extra"


def _counts(select: exp.Select) -> tuple[int, int, int]:
    """Clauses and joins; queries in conditions; and the parts of which there are several."""
    where, having, group, order, limit = map(select.args.get, ("where", "having", "group", "order", "limit"))
    joins = select.args.get("joins") or []
    conditions = [where, having, *(join.args.get("on") for join in joins)]

    clauses = sum(map(bool, (where, group, order, limit))) + len(joins)
    clauses += _count(conditions, exp.Or, exp.Like)
    # The grader mistakes NOT, and in HAVING also AND and OR, for aggregates, and misses those in conditions.
    aggregates = _count([*select.selects, order], exp.AggFunc) + _count([having], exp.Connector)
    aggregates += sum(
        isinstance(node, exp.Not) or bool(node.args.get("negate")) for node in _own([where, having])
    )
    parts = (
        aggregates,
        len(select.selects),
        1 + _count([where], exp.Connector),
        len(group.expressions if group else ()),
    )
    return clauses, _count(conditions, exp.Subquery), sum(count > 1 for count in parts)


def _own(roots: list[exp.Expr | None]) -> list[exp.Expr]:
    """Their nodes, without those inside subqueries."""
    return [node for root in roots if root for node in root.walk(prune=lambda n: isinstance(n, exp.Subquery))]


def _count(roots: list[exp.Expr | None], *kinds: type) -> int:
    return sum(isinstance(node, kinds) for node in _own(roots))
