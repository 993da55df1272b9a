"""What a selector is trained on: one right answer among wrong ones, all from a finished tree."""

from collections.abc import Iterator
from dataclasses import dataclass

from rollmill.core.ids import number
from rollmill.rollout.credit import DIGITS, Ledger
from rollmill.rollout.knockout import Entrant, shuffled

LARGEST = 5


@dataclass(frozen=True, slots=True)
class Lineup:
    shown: list[Entrant]
    right: Entrant
    rival: Entrant  # the wrong one with the most votes

    @property
    def margin(self) -> float:
        return round((self.right.grade.reward or 0.0) - (self.rival.grade.reward or 0.0), DIGITS)

    def reply(self, entrant: Entrant) -> str:
        return str(self.shown.index(entrant) + 1)


def lineups(ledger: Ledger, sets: int, seed: int) -> Iterator[Lineup]:
    """Up to `sets` sets of candidates, each of another size, and each in all of its rotations.

    So the right one stands in every position equally often, and so does its rival.
    """
    rights = [each for each in ledger.entrants if each.grade.correct and not each.grade.flags]
    wrongs = [each for each in ledger.entrants if not each.grade.correct]
    sizes = range(2, min(len(wrongs) + 1, LARGEST) + 1) if rights else ()
    for size in sorted(sizes, key=lambda each: number(seed, ledger.tree.task.task_id, each))[:sets]:
        right = shuffled(rights, seed, "right", size)[0]
        others = shuffled(wrongs, seed, "wrong", size)[: size - 1]
        order = shuffled([right, *others], seed, "order", size)
        for turn in range(size):
            yield Lineup(order[turn:] + order[:turn], right, max(others, key=lambda each: each.votes))
