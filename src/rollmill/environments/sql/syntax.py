"""SQL as a tree, with a query's shape and hardness. What runs and is graded is always the text as written."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.task import SqlTask

DIALECT = "sqlite"
MAX_PARSED_CHARACTERS = 20_000
MAX_DEPTH = 150  # sqlglot recurses when it prints, compares or resolves a tree

# It warns of each statement that it keeps as text, and a model writes many of those.
logging.getLogger("sqlglot").setLevel(logging.ERROR)


@functools.lru_cache(2048)
def parse(sql: str, dialect: str = DIALECT) -> exp.Query | None:
    """None for text that is not one query, or is too long or too deep. Copy the tree before changing it."""
    if len(sql) > MAX_PARSED_CHARACTERS:
        return None
    try:
        parsed = sqlglot.parse(sql, dialect)
    except (SqlglotError, RecursionError):
        return None
    match [each for each in parsed if each and not isinstance(each, exp.Semicolon)]:
        case [exp.Query() as query] if _is_shallow(query):
            return query
        case [exp.Values() as rows] if _is_shallow(rows):
            return exp.select("*").from_(rows)
    return None


def _is_shallow(query: exp.Expr) -> bool:
    level = [query]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in node.iter_expressions()]):
            return True
    return False


def marks(sql: str) -> list[tuple[str, int]]:
    """Each token's position, with its text unless that is quoted. Broken text counts as one token."""
    try:
        tokens = sqlglot.tokenize(sql, DIALECT)
    except SqlglotError:
        return [("", 0)]
    return [
        (token.text if sql[token.start : token.end + 1] == token.text else "", token.start)
        for token in tokens
    ]


# What is left of a query without its aliases, comments, quoting, case and spacing.

_VALUE = "?"
_UNSAID = {"alias", "quoted", "nulls_first"}
_IMPLIED = {"INNER", "OUTER"}


def sql_shape(sql: str, dialect: str = DIALECT, *, with_values: bool = False) -> object:
    """Equal for queries of one shape. A query that does not parse has its tokens for a shape."""
    if (query := parse(sql, dialect)) is None:
        return tuple(token[0].lower() for token in tokens(sql) if token[0] != ";")
    aliases = {
        each.alias.lower(): each
        for each in query.find_all(exp.Alias)
        # After `max(age) AS age`, the name may still mean the column.
        if each.alias.lower() not in {column.name.lower() for column in each.find_all(exp.Column)}
    }
    subqueries = {each.alias.lower(): position for position, each in enumerate(query.find_all(exp.CTE))}

    def shape(node: object, aliases: Mapping[str, exp.Alias]) -> object:
        if isinstance(node, list):
            return tuple(shape(each, aliases) for each in node)
        if not isinstance(node, exp.Expr):
            return str(node).lower()
        if _is_value(node):
            text = f"-{node.this.name}" if isinstance(node, exp.Neg) else node.name
            return text.lower() if with_values else _VALUE
        if isinstance(node, exp.Column) and (alias := aliases.get(node.name.lower())):
            return shape(alias, {})
        if isinstance(node, exp.Alias | exp.Column | exp.Paren):
            return shape(node.this, aliases)
        if isinstance(node, exp.Table) and node.name.lower() in subqueries:
            return subqueries[node.name.lower()]
        if isinstance(node, exp.In) and node.expressions and all(map(_is_value, node.expressions)):
            return (
                node.key,
                shape(node.this, aliases),
                frozenset(shape(each, {}) for each in node.expressions),
            )
        said = (
            (name, shape(part, aliases))
            for name, part in node.args.items()
            if part and name not in _UNSAID and not (name == "kind" and part in _IMPLIED)
        )
        return node.key, frozenset(said)

    return shape(query, aliases)


def _is_value(node: exp.Expr) -> bool:
    """Spider writes strings in double quotes, which on the left of a comparison hold names."""
    if isinstance(node, exp.Column):
        is_compared = isinstance(node.parent, exp.Predicate) and node.arg_key != "this"
        return is_compared and not node.table and bool(node.this.args.get("quoted"))
    return isinstance(node.this if isinstance(node, exp.Neg) else node, exp.Literal)


# Spider's four levels of difficulty, counted from a gold query as its grader counts them.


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
