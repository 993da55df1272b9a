"""What is left of a query without its values, aliases, comments, quoting, case and spacing."""

from sqlglot import exp

from rollmill.environments.sql.syntax import parse

_VALUE, _ALIAS = "?", "@"
_UNSAID = {"alias", "quoted", "nulls_first"}
_IMPLIED = {"INNER", "OUTER"}


def sql_shape(sql: str) -> object:
    """Equal for queries of one shape, and None for one that does not parse."""
    if (query := parse(sql)) is None:
        return None
    return _shape(query, {each.alias.lower() for each in query.find_all(exp.Alias)})


def _shape(node: object, aliases: set[str]) -> object:
    if isinstance(node, list):
        return tuple(_shape(each, aliases) for each in node)
    if not isinstance(node, exp.Expr):
        return str(node).lower()
    if _is_value(node):
        return _VALUE
    if isinstance(node, exp.Column) and isinstance(node.parent, exp.Ordered | exp.Group) and not node.table:
        return _ALIAS if node.name.lower() in aliases else _shape(node.this, aliases)
    if isinstance(node, exp.Alias | exp.Column):
        return _shape(node.this, aliases)
    if isinstance(node, exp.In) and node.expressions and all(map(_is_value, node.expressions)):
        return node.key, _shape(node.this, aliases)
    said = (
        (name, _shape(part, aliases))
        for name, part in node.args.items()
        if part and name not in _UNSAID and not (name == "kind" and part in _IMPLIED)
    )
    return node.key, frozenset(said)


def _is_value(node: exp.Expr) -> bool:
    """Spider writes strings in double quotes, which on the left of a comparison hold names."""
    if isinstance(node, exp.Column):
        is_compared = isinstance(node.parent, exp.Predicate) and node.arg_key != "this"
        return is_compared and not node.table and bool(node.this.args.get("quoted"))
    return isinstance(node.this if isinstance(node, exp.Neg) else node, exp.Literal)
