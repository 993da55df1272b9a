"""Names the ways in which a wrong answer departs from the gold query."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from typing import NamedTuple

from sqlglot import exp

from rollmill.environments.sql.connection import Cell, Execution, ResultRow, RuleName, decode_rows
from rollmill.environments.sql.syntax import parse

Names = frozenset[tuple[str, str]]  # of each column's table and of the column, in lower case

# What a query reads, tests, computes and returns, with aliases, case and quoting resolved.

_MIRRORED = {"gt": "lt", "gte": "lte", "lt": "gt", "lte": "gte"}
_NEGATED = {"gt": "lte", "gte": "lt", "lt": "gte", "lte": "gt", "eq": "neq", "neq": "eq"}
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Like, exp.ILike, exp.Glob, exp.Is)
_AGGREGATES = (exp.Count, exp.Sum, exp.Avg, exp.Min, exp.Max, exp.GroupConcat)
_BRANCHES = (exp.Case, exp.If)
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.DPipe)


class Term(NamedTuple):
    """The ingredients of an expression."""

    columns: frozenset[str] = frozenset()  # as table.column
    values: frozenset[str] = frozenset()
    aggregates: frozenset[str] = frozenset()
    operations: frozenset[str] = frozenset()

    @property
    def is_column(self) -> bool:
        return len(self.columns) == 1 and not (self.values or self.aggregates or self.operations)

    def joined(self, other: "Term") -> "Term":
        return Term(*map(frozenset.union, self, other))


_ONE = Term(values=frozenset(["1"]))


class Condition(NamedTuple):
    subject: Term
    comparison: str
    against: Term


class Outline:
    def __init__(self, query: exp.Query, names: Names) -> None:
        self._names = names
        self._terms: dict[int, Term] = {}
        self._sources: dict[int, dict[str, str | exp.Expr]] = {}
        nodes = list(query.walk())
        self._named = {node.alias.lower(): node for node in nodes if isinstance(node, exp.CTE)}

        self.tables: set[str] = set()
        self.joins: set[frozenset[str]] = set()  # pairs of columns
        self.has_outer_join = any(node.side for node in nodes if isinstance(node, exp.Join))
        self.conditions: set[Condition] = set()
        self.connectives: set[str] = set()  # how conditions combine, other than by AND
        self.aggregates: set[str] = set()
        self.counted_once: set[str] = set()  # the columns under DISTINCT in an aggregate
        self.groups: set[str] = set()
        self.order: set[tuple[Term, bool]] = set()  # with whether it descends
        self.limits: set[tuple[Term, Term]] = set()  # with its offset
        self.outputs = [self._term(each) for each in _first_select(query).expressions]
        for node in nodes:
            self._note(node)

    def _note(self, node: exp.Expr) -> None:
        match node:
            case exp.Identifier() | exp.Column() | exp.Literal():
                pass  # most nodes, which would fail every test below
            case exp.Table() if node.name.lower() not in self._named:
                self.tables.add(node.name.lower())
            case exp.Group():
                self.groups.update(*(self._key(each).columns for each in node.expressions))
            case exp.Ordered():
                self.order.add((self._key(node.this), bool(node.args.get("desc"))))
            case exp.Limit() if node.parent:
                self.limits.add((self._term(node.expression), self._term(node.parent.args.get("offset"))))
            case exp.Fetch() if node.parent:
                count = self._term(node.args["count"]) if node.args.get("count") else _ONE
                self.limits.add((count, self._term(node.parent.args.get("offset"))))
            case exp.Distinct() if isinstance(node.parent, _AGGREGATES):
                self.counted_once |= self._term(node).columns
            case exp.Or() | exp.Union() if not node.find_ancestor(exp.Join):
                self.connectives.add("either")
            case exp.Except():
                self.connectives.add("without")
            case exp.Intersect():
                self.connectives.add("both")
            case exp.Not() if node.this.find(exp.Select):
                self.connectives.add("without")
            case exp.Is() if self.has_outer_join and isinstance(node.parent, exp.Where | exp.And):
                self.connectives.add("without")  # the rows that the join found no partner for
            case exp.Between():
                self._compare(node, node.this, "gte", node.args["low"])
                self._compare(node, node.this, "lte", node.args["high"])
            case exp.In():
                if len(node.expressions) > 1 and not isinstance(node.parent, exp.Not):
                    self.connectives.add("either")
                for each in node.expressions or [node.args.get("query")]:
                    self._compare(node, node.this, "eq", each)
            case _ if isinstance(node, _COMPARISONS):
                self._compare(node, node.this, node.key, node.expression)
            case _ if isinstance(node, _AGGREGATES):
                self.aggregates.add(_aggregate_name(node))

    def _compare(self, node: exp.Expr, left: exp.Expr, comparison: str, right: exp.Expr | None) -> None:
        subject, against = self._term(left), self._term(right)
        if comparison == "eq" and subject.is_column and against.is_column:
            if subject != against:
                self.joins.add(subject.columns | against.columns)
            return
        if not (subject.columns or subject.aggregates):
            subject, comparison, against = against, _MIRRORED.get(comparison, comparison), subject
        if comparison == "eq" and against.aggregates & {"min", "max"}:  # another way to take the first row
            self.order.add((subject, "max" in against.aggregates))
            self.limits.add((_ONE, Term()))
            return
        if comparison in ("like", "ilike"):  # as against =, a pattern seldom changes which rows match
            comparison = "eq"
            against = against._replace(values=frozenset(value.strip("%") for value in against.values))
        if isinstance(node.parent, exp.Not) or node.args.get("negate"):
            comparison = _NEGATED.get(comparison, f"not {comparison}")
        self.conditions.add(Condition(subject, comparison, against))

    def _key(self, node: exp.Expr) -> Term:
        """A number in GROUP BY or ORDER BY stands for an output."""
        if node.is_int and (query := node.find_ancestor(exp.Select, exp.SetOperation)):
            outputs = enumerate(_first_select(query).expressions, 1)
            return self._term(next((each for at, each in outputs if str(at) == node.name), node))
        return self._term(node)

    def _term(self, node: exp.Expr | None) -> Term:
        if node is None:
            return Term()
        if id(node) not in self._terms:
            self._terms[id(node)] = Term()  # a recursive query leads back here
            self._terms[id(node)] = functools.reduce(Term.joined, list(self._ingredients(node)) or [Term()])
        return self._terms[id(node)]

    def _ingredients(self, node: exp.Expr) -> Iterator[Term]:
        if isinstance(node, exp.Column):
            yield self._column(node)
        elif isinstance(node, exp.Literal):
            yield Term(values=frozenset([_value(node.name)]))
        elif isinstance(node, exp.Boolean):
            yield Term(values=frozenset([str(int(node.this))]))
        elif isinstance(node, exp.Query):
            yield from map(self._term, _first_select(node).expressions)
        elif isinstance(node, _AGGREGATES):
            name = _aggregate_name(node)
            yield Term(aggregates=frozenset([name]))
            if name != "count":  # which column is counted seldom matters
                yield self._term(node.this)
        else:
            if isinstance(node, (exp.Func, exp.Neg, *_ARITHMETIC)) and not isinstance(node, exp.Cast):
                yield Term(operations=frozenset(["case" if isinstance(node, _BRANCHES) else node.key]))
            yield from map(self._term, node.iter_expressions())

    def _column(self, column: exp.Column) -> Term:
        name, owner = column.name.lower(), column.table.lower()
        query = column.find_ancestor(exp.Select, exp.SetOperation)
        while query:
            select = _first_select(query)
            for alias, source in self._sources_of(select).items():
                if owner in ("", alias) and (found := self._within(source, name)):
                    return found
            for output in select.expressions:
                if not owner and isinstance(output, exp.Alias) and output.alias.lower() == name:
                    return self._term(output.this)
            query = query.find_ancestor(exp.Select)
        # SQLite reads a double-quoted name that is no column as a string.
        if not owner and column.this.args.get("quoted"):
            return Term(values=frozenset([_value(column.name)]))
        return Term(columns=frozenset([f".{name}"]))

    def _within(self, source: str | exp.Expr, name: str) -> Term | None:
        if isinstance(source, str):
            return Term(columns=frozenset([f"{source}.{name}"])) if (source, name) in self._names else None
        select = _first_select(source.this)
        labels = source.alias_column_names or [each.alias_or_name for each in select.expressions]
        for label, output in zip(labels, select.expressions, strict=False):
            if label.lower() == name:
                return self._term(output)
        tables = [each for each in self._sources_of(select).values() if isinstance(each, str)]
        found = (self._within(table, name) for table in tables if select.is_star)
        return next(filter(None, found), None)

    def _sources_of(self, select: exp.Expr) -> dict[str, str | exp.Expr]:
        """By alias, a table's name or the query that stands for one."""
        if id(select) not in self._sources:
            clauses = filter(None, [select.args.get("from_"), *(select.args.get("joins") or [])])
            self._sources[id(select)] = {
                source.alias_or_name.lower(): source
                if isinstance(source, exp.Subquery)
                else self._named.get(source.name.lower(), source.name.lower())
                for source in (clause.this for clause in clauses)
            }
        return self._sources[id(select)]


def _first_select(query: exp.Expr) -> exp.Expr:
    while isinstance(query, exp.SetOperation | exp.Subquery):
        query = query.this
    return query


def _aggregate_name(node: exp.Expr) -> str:
    """A sum of ones and zeros is a count."""
    summed = node.this.unnest() if isinstance(node, exp.Sum) else None
    if isinstance(summed, exp.Case) and summed.args.get("ifs"):
        summed = summed.args["ifs"][0]
    is_tally = isinstance(summed, exp.If) and summed.args["true"].name == "1"
    return "count" if is_tally or isinstance(summed, exp.Predicate) else node.key


def _value(text: str) -> str:
    """5, 5.0 and '5' are one value to most columns."""
    return text.removesuffix(".0")


# The mistakes that two results show by themselves, whatever the queries look like.

MOST_ARRANGEMENTS = 24  # of columns that hold the same values


def explaining_differences(gold: Execution, answer: Execution, rule: RuleName) -> list[str]:
    """Empty unless the answer found the gold's rows, and only presents them in another way."""
    if not gold.row_count or not answer.row_count:
        return []
    if gold.rows is None or answer.rows is None:
        if gold.set_digest != answer.set_digest:
            return []
        return ["order_or_limit" if gold.row_count == answer.row_count else "duplicates"]
    wanted, given = decode_rows(gold.rows), decode_rows(answer.rows)
    if len(given[0]) > len(wanted[0]):
        return ["extra_columns"] if _narrowed(given, wanted) else []
    if len(given[0]) < len(wanted[0]):
        return ["missing_columns"] if _narrowed(wanted, given) else []
    if not (arranged := _narrowed(given, wanted)):
        return []
    if set(given) != set(wanted) and rule not in ("standard", "spider"):
        return ["column_order"]
    return ["order_or_limit" if Counter(arranged) == Counter(wanted) else "duplicates"]


def are_close(gold: Execution, answer: Execution) -> bool:
    """Whether they differ only as rounding, a division of integers or a factor of 100 would make them."""
    wanted, given = (list(chain.from_iterable(decode_rows(each.head))) for each in (gold, answer))
    return wanted != given and len(wanted) == len(given) and all(map(_is_close, wanted, given))


def _is_close(wanted: Cell, given: Cell) -> bool:
    if not (isinstance(wanted, int | float) and isinstance(given, int | float)):
        return wanted == given
    if isinstance(wanted, int) and isinstance(given, int):
        return wanted == given
    is_cut = (isinstance(wanted, int) or isinstance(given, int)) and abs(wanted - given) < 1
    return is_cut or any(math.isclose(wanted, given * factor, rel_tol=1e-3) for factor in (1, 100, 0.01))


def _narrowed(wide: list[ResultRow], narrow: list[ResultRow]) -> list[ResultRow] | None:
    """`wide`, cut to those of its columns that give the rows of `narrow`."""
    columns = list(zip(*wide, strict=True))
    held = [set(column) for column in columns]
    choices = [
        [at for at, values in enumerate(held) if values == wanted]
        for wanted in map(set, zip(*narrow, strict=True))
    ]
    for chosen in islice(product(*choices), MOST_ARRANGEMENTS):
        rows = list(zip(*(columns[at] for at in chosen), strict=True))
        if set(rows) == set(narrow):
            return rows
    return None


# Names the ways in which a wrong answer departs from the gold query.


def find_mistakes(
    gold_sql: str,
    sql: str,
    gold: Execution,
    answer: Execution,
    names: Names,
    rule: RuleName = "bird",
    dialect: str = "sqlite",
) -> tuple[str, ...]:
    """Empty only if a query cannot be parsed."""
    if parse(gold_sql, dialect) is None or parse(sql, dialect) is None:
        return ()
    if shown := explaining_differences(gold, answer, rule):
        return tuple(shown)
    try:
        wanted, given = _outline(gold_sql, names, dialect), _outline(sql, names, dialect)
    except RecursionError:
        return ()
    return _Comparison(wanted, given, gold, answer).kinds()


@functools.lru_cache(16)  # a gold's answers come one after another
def _outline(sql: str, names: Names, dialect: str) -> Outline:
    query = parse(sql, dialect)
    assert query
    return Outline(query, names)


class _Comparison:
    def __init__(self, wanted: Outline, given: Outline, gold: Execution, answer: Execution) -> None:
        self._wanted, self._given, self._gold, self._answer = wanted, given, gold, answer
        self._linked = _linked(wanted.joins | given.joins)
        self._absent = wanted.tables - given.tables

    def kinds(self) -> tuple[str, ...]:
        """A difference that is mostly style is named only when nothing else can be the cause."""
        causes = (*self._tables(), *self._filters(), *self._computation(), *self._columns())
        return causes or (next(self._lesser_causes()),)

    def _tables(self) -> Iterator[str]:
        wanted, given = self._wanted, self._given
        terms = [*wanted.outputs, *(each.subject for each in wanted.conditions), *dict(wanted.order)]
        is_bridge = len(wanted.tables) - len(self._absent) > 1
        if self._absent and given.tables - wanted.tables:
            yield "wrong_table"
        elif self._absent and (is_bridge or any(self._is_out_of_reach(term.columns) for term in terms)):
            yield "missing_join"
        elif wanted.joins and len(wanted.tables) > 1:
            links = _linked(wanted.joins)
            shared = (join for join in given.joins if set(map(_table, join)) <= wanted.tables)
            if any(len({links.get(column, column) for column in join}) > 1 for join in shared):
                yield "wrong_join"

    def _filters(self) -> Iterator[str]:
        wanted, given = self._tests(self._wanted), self._tests(self._given)
        is_misplaced = any(self._is_out_of_reach(each.subject.columns) for each in self._wanted.conditions)
        differs = self._wanted.connectives != self._given.connectives or wanted.keys() != given.keys()
        other_value = False
        for subject in wanted.keys() & given.keys():
            ours, theirs = ({value for _, value in tests[subject]} for tests in (wanted, given))
            if ours - theirs and theirs - ours:
                other_value = True
            elif wanted[subject] != given[subject]:
                differs = True
        if other_value:
            yield "wrong_filter_value"
        if differs and not is_misplaced:
            yield "wrong_condition"

    def _computation(self) -> Iterator[str]:
        wanted, given = self._wanted, self._given
        # The largest value may be taken with MAX or with LIMIT.
        extremes = {"min", "max"} if wanted.limits or given.limits else set()
        if (wanted.aggregates ^ given.aggregates) - extremes:
            yield "wrong_aggregate"
        elif wanted.limits and given.limits:
            is_reachable = not any(self._is_out_of_reach(term.columns) for term, _ in wanted.order)
            if wanted.limits != given.limits or (is_reachable and self._keys(wanted) != self._keys(given)):
                yield "order_or_limit"
        elif (wanted.limits or given.limits) and self._gold.row_count != self._answer.row_count:
            yield "order_or_limit"

    def _columns(self) -> Iterator[str]:
        wanted, given = self._wanted.outputs, self._given.outputs
        if surplus := len(self._answer.columns) - len(self._gold.columns):
            yield "extra_columns" if surplus > 0 else "missing_columns"
        elif not any(self._is_out_of_reach(term.columns) for term in wanted):
            are_plain = not any(term.operations or term.aggregates == {"count"} for term in (*wanted, *given))
            if are_plain and self._returned(wanted) != self._returned(given):
                yield "wrong_columns"

    def _lesser_causes(self) -> Iterator[str]:
        wanted, given = self._wanted, self._given
        computed = [{name for term in each.outputs for name in term.aggregates} for each in (wanted, given)]
        if are_close(self._gold, self._answer):
            yield "wrong_calculation"
        if computed[0] != computed[1]:
            yield "wrong_aggregate"
        if self._same(wanted.counted_once) != self._same(given.counted_once):
            yield "wrong_aggregate" if wanted.counted_once and given.counted_once else "duplicates"
        if self._absent:
            yield "missing_join"
        if given.tables - wanted.tables or wanted.has_outer_join != given.has_outer_join:
            yield "wrong_join"
        if self._same(wanted.groups) != self._same(given.groups):
            yield "wrong_aggregate"
        if self._returned(wanted.outputs) != self._returned(given.outputs):
            yield "wrong_columns"
        if wanted.limits or given.limits:
            yield "order_or_limit"
        if any(term.operations for term in (*wanted.outputs, *given.outputs)):
            yield "wrong_calculation"
        if wanted.conditions != given.conditions:
            yield "wrong_condition"
        yield "wrong_join" if wanted.joins != given.joins else "other_mistake"

    def _tests(self, outline: Outline) -> dict[frozenset[str], set[tuple[str, frozenset[str]]]]:
        """By the columns that are tested, each comparison with its values."""
        tests = defaultdict(set)
        for subject, comparison, against in outline.conditions:
            tests[self._same(subject.columns)].add((comparison, against.values))
        return tests

    def _keys(self, outline: Outline) -> set[tuple[frozenset[str], bool]]:
        return {(self._same(term.columns), descends) for term, descends in outline.order}

    def _returned(self, outputs: Iterable[Term]) -> frozenset[str]:
        return self._same(column for term in outputs for column in term.columns)

    def _same(self, columns: Iterable[str]) -> frozenset[str]:
        """Columns that a join equates get one name."""
        return frozenset(self._linked.get(column, column) for column in columns)

    def _is_out_of_reach(self, columns: Iterable[str]) -> bool:
        """Whether only a table that the answer lacks has one. Its stand-in is then no second mistake."""
        within = self._same(column for column in self._linked if _table(column) in self._given.tables)
        return any(_table(each) in self._absent and self._linked.get(each) not in within for each in columns)


def _table(column: str) -> str:
    return column.partition(".")[0]


def _linked(joins: Iterable[frozenset[str]]) -> dict[str, str]:
    """For each joined column, the first of all that it equals."""
    classes: list[frozenset[str]] = []
    for join in joins:
        touched = [each for each in classes if each & join]
        classes = [*(each for each in classes if not each & join), join.union(*touched)]
    return {column: min(each) for each in classes for column in each}
