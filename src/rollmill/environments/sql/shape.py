"""What is left of a query without its aliases, comments, quoting, case and spacing."""

from collections.abc import Mapping

from sqlglot import exp

from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.syntax import parse

_VALUE = "?"
_UNSAID = {"alias", "quoted", "nulls_first"}
_IMPLIED = {"INNER", "OUTER"}


def sql_shape(sql: str, *, with_values: bool = False) -> object:
    """Equal for queries of one shape. A query that does not parse has its tokens for a shape."""
    if (query := parse(sql)) is None:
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
