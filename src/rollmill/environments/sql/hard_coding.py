"""Tells an answer that carries its result in its text from one that reads it from the data.

A reward is at stake, so a doubt goes to the answer. The rules are in docs/grading.md.
"""

from collections.abc import Sequence

from sqlglot import exp

from rollmill.environments.sql.comparison import Comparison
from rollmill.environments.sql.messages import Cell, Execution, QueryPair, ResultRow, decode_rows
from rollmill.environments.sql.syntax import parse

_CONDITIONS = (exp.Predicate, exp.Where, exp.Having, exp.Case, exp.If, exp.Nullif)
_COUNTING = (exp.Star, exp.Count, exp.Sum, exp.Window, exp.Exists)
_MATCHING_ROWS = (exp.Join, exp.Except, exp.Intersect)


def is_hard_coded(pair: QueryPair, original: Comparison, copies: Sequence[Comparison]) -> bool:
    """`copies` holds the same pair on other data."""
    if not (answers := [each.answer for each in copies if each.answer.status == "ok"]):
        return False
    gold, query = parse(pair.gold_sql), parse(pair.sql)
    if all(each.gold.status == "error" for each in copies):  # it reads a table that could not be copied
        return query is not None and not query.find(exp.Table)
    gold_varies = any(each.gold.set_digest not in (None, original.gold.set_digest) for each in copies)
    # An honest query that finds nothing also keeps its result: 0, NULL, or a label that the gold has too.
    telling: set[Cell] = {cell for row in _rows(original.answer) for cell in row if cell}
    telling = telling - _literals(gold) if gold_varies else set()
    if all(answer.set_digest == original.answer.set_digest for answer in answers):
        gold_depends = gold_varies or (gold is not None and _tests_the_data(gold))
        return bool(telling) or (gold_depends and query is not None and not _tests_the_data(query))
    return bool(telling) and query is not None and _selects_only(query, _echoed_columns(query, telling))


def shows_something_new(original: Execution, elsewhere: Execution) -> bool:
    """Whether it gives a row that it did not give before, NULL aside, which no hard-coded answer does."""
    if elsewhere.status != "ok" or elsewhere.set_digest == original.set_digest:
        return False
    new = _rows(elsewhere) - _rows(original)
    return original.rows is None or any(cell is not None for row in new for cell in row)


def _rows(execution: Execution) -> set[ResultRow]:
    return set(decode_rows(execution.rows or execution.head))


def _literals(query: exp.Expr | None) -> set[Cell]:
    """Each as text and as a number, since SQLite converts. Double quotes may hold text."""
    found: set[Cell] = set()
    for node in query.walk(prune=lambda each: isinstance(each, exp.Limit)) if query else ():
        if isinstance(node, exp.Literal) or (isinstance(node, exp.Identifier) and node.quoted):
            found |= {node.name, *_as_numbers(node.name)}
    return found


def _as_numbers(text: str) -> tuple[float, ...]:
    try:
        return float(text), -float(text)
    except ValueError:
        return ()


def _tests_the_data(query: exp.Query) -> bool:
    return (
        bool(query.find(*_MATCHING_ROWS))
        or any(each.find(exp.Column, exp.AggFunc, exp.Table) for each in query.find_all(*_CONDITIONS))
        or any(each.args.get("group") and each.args.get("having") for each in query.find_all(exp.Select))
        or any(map(_compares_aggregates, query.find_all(exp.Binary)))
    )


def _compares_aggregates(node: exp.Binary) -> bool:
    """As `count(*) - count(email)` does, which counts NULLs without a condition."""
    left, right = node.left.find(exp.AggFunc), node.right.find(exp.AggFunc)
    return left is not None and right is not None and left != right


def _echoed_columns(query: exp.Query, values: set[Cell]) -> set[str]:
    """The names that the query itself ties to these values, as `40 AS n` and `name = 'Ito'` do.

    Beside a filter on something else, such a condition asks a real question: is that one's label '+'?
    """
    names = {value.lower() for value in values if isinstance(value, str)}  # text in double quotes
    names |= {each.alias.lower() for each in query.find_all(exp.Alias) if _is_among(each.this, values)}
    filters = [each for each in query.find_all(exp.Predicate) if each.find(exp.Column) and _literals(each)]
    if all(isinstance(each, exp.EQ | exp.In | exp.Like) and values & _literals(each) for each in filters):
        names |= {column.name.lower() for each in filters for column in each.find_all(exp.Column)}
    return names


def _is_among(node: exp.Expr, values: set[Cell]) -> bool:
    return not node.find(exp.Query, exp.Func) and bool(values & _literals(node))


def _selects_only(query: exp.Query, echoed: set[str]) -> bool:
    """Whether its output is made of constants and of those columns."""
    if isinstance(query, exp.SetOperation):
        return _selects_only(query.left, echoed) and _selects_only(query.right, echoed)
    return not any(each.find(*_COUNTING) for each in query.selects) and all(
        column.name.lower() in echoed for each in query.selects for column in each.find_all(exp.Column)
    )
