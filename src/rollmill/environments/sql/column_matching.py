"""Whether two tables of one shape are equal under some order of columns, without trying every order."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rollmill.environments.sql.messages import ResultRow

ResultColumn = ResultRow

# The problem is as hard as graph isomorphism, so tables can be built to defeat any search.
SPARE_CELL_VISITS = 5_000_000


class SearchTooLongError(Exception):
    pass


def match_in_order(gold: list[ResultRow], answer: list[ResultRow]) -> bool:
    return _columns(gold) == _columns(answer)


def match_in_any_order(gold: list[ResultRow], answer: list[ResultRow]) -> bool:
    if Counter(gold) == Counter(answer):
        return True
    wanted, offered = _by_content(gold), _by_content(answer)
    if {kind: len(group) for kind, group in wanted.items()} != {
        k: len(group) for k, group in offered.items()
    }:
        return False
    # Columns with the fewest candidates go first, as they tell rows apart at no cost.
    steps = [
        (column, offered[kind])
        for kind in sorted(wanted, key=lambda k: len(wanted[k]))
        for column in wanted[kind]
    ]
    return _Search(steps, len(gold)).succeeds()


def _columns(rows: list[ResultRow]) -> Counter[ResultColumn]:
    return Counter(zip(*rows, strict=True))


def _by_content(rows: list[ResultRow]) -> dict[object, list[ResultColumn]]:
    """Distinct columns, grouped by what no reordering changes: their values and their number of copies."""
    groups = defaultdict[object, list[ResultColumn]](list)
    for column, copies in _columns(rows).items():
        groups[copies, frozenset(Counter(column).items())].append(column)
    return groups


class _Search:
    """Pairs columns one by one. Rows equal so far share a label, and the two tables' labels must agree."""

    def __init__(self, steps: list[tuple[ResultColumn, list[ResultColumn]]], rows: int) -> None:
        self._steps, self._rows = steps, rows
        self._used: set[int] = set()
        self._visits_left = SPARE_CELL_VISITS + rows * sum(len(candidates) for _, candidates in steps)

    def succeeds(self) -> bool:
        stack = [self._pairings(0, [0] * self._rows, [0] * self._rows)]
        while stack:
            if (labels := next(stack[-1], None)) is None:
                stack.pop()
            elif len(stack) == len(self._steps):
                return True
            else:
                stack.append(self._pairings(len(stack), *labels))
        return False

    def _pairings(
        self, step: int, gold: list[int], answer: list[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        column, candidates = self._steps[step]
        labels: dict[object, int] = {}
        refined_gold = [labels.setdefault(pair, len(labels)) for pair in zip(gold, column, strict=True)]
        expected = sorted(refined_gold)
        for candidate in candidates:
            if id(candidate) in self._used:
                continue
            self._visits_left -= self._rows
            if self._visits_left < 0:
                raise SearchTooLongError
            refined = [labels.get(pair, -1) for pair in zip(answer, candidate, strict=True)]
            if sorted(refined) == expected:
                self._used.add(id(candidate))
                yield refined_gold, refined
                self._used.remove(id(candidate))
