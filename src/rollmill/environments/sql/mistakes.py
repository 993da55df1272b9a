"""Names the ways in which a wrong answer departs from the gold query."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from rollmill.environments.sql.messages import Execution, RuleName
from rollmill.environments.sql.outline import Outline, Term
from rollmill.environments.sql.result_differences import are_close, explaining_differences
from rollmill.environments.sql.syntax import parse


def find_mistakes(
    gold_sql: str,
    sql: str,
    gold: Execution,
    answer: Execution,
    names: Mapping[str, Collection[str]],
    rule: RuleName = "bird",
) -> tuple[str, ...]:
    """Empty only if a query cannot be parsed. `names` has each table's columns, all in lower case."""
    gold_tree, tree = parse(gold_sql), parse(sql)
    if gold_tree is None or tree is None:
        return ()
    if shown := explaining_differences(gold, answer, rule):
        return tuple(shown)
    try:
        wanted, given = Outline(gold_tree, names), Outline(tree, names)
    except RecursionError:
        return ()
    return _Comparison(wanted, given, gold, answer).kinds()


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
