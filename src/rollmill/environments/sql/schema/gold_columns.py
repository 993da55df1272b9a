"""Whether a narrowed schema still shows what the gold needs. It only checks, and shapes no text."""

from collections.abc import Iterator, Mapping, Sequence

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.scope import Scope, traverse_scope, walk_in_scope

from rollmill.environments.sql.schema.structure import Table, column_names
from rollmill.environments.sql.syntax import parse

Use = tuple[str, str]  # a table and a column in lower case. An empty column stands for the table itself
_Known = Mapping[str, frozenset[str]]


def shows_a_gold(
    golds: Sequence[str], tables: Sequence[Table], shown: Sequence[Table], dialect: str
) -> bool | None:
    """None where a gold that cannot be analysed leaves the answer open."""
    visible = {(table, column) for table, columns in column_names(shown).items() for column in ("", *columns)}
    needs = [named_in(gold, tables, dialect) for gold in golds]
    if any(uses is not None and uses <= visible for uses in needs):
        return True
    return None if None in needs or not needs else False


def named_in(sql: str, tables: Sequence[Table], dialect: str = "sqlite") -> set[Use] | None:
    """The tables and columns that one must know to write the query. `*` needs only its table."""
    if (query := parse(sql, dialect)) is None:
        return None
    query, known = query.copy(), column_names(tables)
    for identifier in query.find_all(exp.Identifier):
        identifier.set("this", identifier.name.lower())
    try:
        return {use for scope in traverse_scope(query) for use in _uses(scope, known)}
    except (SqlglotError, RecursionError):
        return None


def _uses(scope: Scope, known: _Known) -> Iterator[Use]:
    yield from ((table, "") for table in _tables(scope, known))
    aliases = {each.alias for each in scope.expression.expressions}
    for node in walk_in_scope(scope.expression):
        if isinstance(node, exp.Join):
            yield from _joined_by_name(scope, node, known)
        elif isinstance(node, exp.Column):
            sorts_by_alias = isinstance(node.parent, exp.Ordered) and not node.table and node.name in aliases
            if not sorts_by_alias:
                yield from _resolved(scope, node, known)


def _joined_by_name(scope: Scope, join: exp.Join, known: _Known) -> Iterator[Use]:
    for name in join.args.get("using") or ():
        yield from _columns(scope, "", name.name, known)
    if join.method == "NATURAL":
        for name in {name for table in _tables(scope, known) for name in known[table]}:
            if len(sides := _columns(scope, "", name, known)) > 1:
                yield from sides


def _resolved(scope: Scope, column: exp.Column, known: _Known) -> list[Use]:
    """A name that no enclosing query has is an alias, or a string in double quotes."""
    if found := _columns(scope, column.table, column.name, known):
        return found
    sees_outside = scope.is_subquery or scope.is_set_operation
    return _resolved(scope.parent, column, known) if scope.parent and sees_outside else []


def _columns(scope: Scope, qualifier: str, name: str, known: _Known) -> list[Use]:
    found = []
    for alias, source in _sources(scope):
        if qualifier in ("", alias):
            if isinstance(source, exp.Table):
                found += [(source.name, name)] if name in known.get(source.name, ()) else []
            elif source.expression.is_star:
                found += _columns(source, "", name, known)
    return found


def _tables(scope: Scope, known: _Known) -> list[str]:
    return [each.name for _, each in _sources(scope) if isinstance(each, exp.Table) and each.name in known]


def _sources(scope: Scope) -> list[tuple[str, exp.Table | Scope]]:
    """`selected_sources` would refuse an alias that is used twice, which SQLite allows."""
    return [
        (alias, node if isinstance(node, exp.Table) and node.name not in scope.cte_sources else source)
        for alias, node in scope.references
        if (source := scope.sources.get(alias)) is not None
    ]
