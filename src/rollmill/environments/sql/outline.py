"""What a query reads, tests, computes and returns, with aliases, case and quoting resolved."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from sqlglot import exp

_MIRRORED = {"gt": "lt", "gte": "lte", "lt": "gt", "lte": "gte"}
_NEGATED = {"gt": "lte", "gte": "lt", "lt": "gte", "lte": "gt", "eq": "neq", "neq": "eq"}
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Like, exp.Glob, exp.Is)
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


class Condition(NamedTuple):
    subject: Term
    comparison: str
    against: Term


class Outline:
    def __init__(self, query: exp.Query, names: Mapping[str, Collection[str]]) -> None:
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
            case exp.Table() if node.name.lower() not in self._named:
                self.tables.add(node.name.lower())
            case exp.Group():
                self.groups.update(*(self._key(each).columns for each in node.expressions))
            case exp.Ordered():
                self.order.add((self._key(node.this), bool(node.args.get("desc"))))
            case exp.Limit() if node.parent:
                self.limits.add((self._term(node.expression), self._term(node.parent.args.get("offset"))))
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
            self.limits.add((Term(values=frozenset(["1"])), Term()))
            return
        if comparison == "like":  # as against =, a pattern seldom changes which rows match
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
            parts = zip(*self._ingredients(node), strict=True)
            self._terms[id(node)] = Term(*(frozenset().union(*each) for each in parts))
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
            known = name in self._names.get(source, ())
            return Term(columns=frozenset([f"{source}.{name}"])) if known else None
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
