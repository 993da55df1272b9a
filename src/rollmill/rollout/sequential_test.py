"""When one of two samples has surely led to more reward than the other.

Both get independent draws below them, one more each at a time. A draw is worth 0 to 1. The lead that settles
the test is the least that luck alone reaches rarely enough, given that the two were the best and the worst
of their group, and that the lead is looked at after every draw.
"""

import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

RISING_LEAD = 0.15  # how much more lead each draw asks for, since luck grows with the draws
PACE = 0.3  # a lead that grows more slowly than this is given up, as settling it would cost too much
# The share of the allowed risk that luck may take. Few groups hold a difference that can be settled, so with
# all of it the lucky pairs would be many among the pairs, though few among the groups.
SAFETY = 0.2
_RATES = (0.5, 0.4, 0.3, 0.2)


@dataclass(frozen=True)
class SequentialTest:
    members: int  # of the group, from which the two were picked
    first: int  # the draws that each member had then
    most: int
    base_lead: float

    def state(self, draws: int, lead: float) -> Literal["settled", "open", "given_up"]:
        if lead >= self._needed(draws):
            return "settled"
        keeps_pace = lead >= math.floor(PACE * (draws - self.first) + 1e-9) + 0.5
        can_settle = draws < self.most and lead + self.most - draws >= self._needed(self.most)
        return "open" if keeps_pace and can_settle else "given_up"

    def chance(self, draws: int, lead: float) -> float:
        """Roughly, the chance that an open test is settled, spread over the steps that it still needs."""
        return lead / self._needed(draws) / max(self._needed(draws) - lead, 1) / 2

    def _needed(self, draws: int) -> float:
        return self.base_lead + RISING_LEAD * draws


@functools.cache
def sequential_test(members: int, first: int, most: int, confidence: float) -> SequentialTest:
    low, high = 0.0, float(most + 1)
    while high - low > 0.01:
        middle = (low + high) / 2
        risk = max(luck(SequentialTest(members, first, most, middle), rate) for rate in _RATES)
        low, high = (low, middle) if risk <= SAFETY * (1 - confidence) else (middle, high)
    return SequentialTest(members, first, most, high)


@functools.lru_cache(maxsize=1024)
def luck(test: SequentialTest, rate: float) -> float:
    """The exact chance that the test is settled when every draw of every member wins at `rate`."""
    leads, settled, swing = _first_leads(test.members, test.first, rate), 0.0, rate * (1 - rate)
    for draws in range(test.first, test.most + 1):
        following = defaultdict[int, float](float)
        for lead, chance in leads.items():
            if (state := test.state(draws, lead)) == "settled":
                settled += chance
            elif state == "open":
                for step, share in ((1, swing), (0, 1 - 2 * swing), (-1, swing)):
                    following[lead + step] += chance * share
        leads = following
    return settled


def luck_after_a_lead(test: SequentialTest, rate: float) -> float:
    """The same among the groups whose first draws gave some member a lead."""
    return luck(test, rate) / sum(_first_leads(test.members, test.first, rate).values())


@functools.cache
def _first_leads(members: int, draws: int, rate: float) -> dict[int, float]:
    """The chance of each gap between the most and the fewest wins."""
    chances = [1.0]
    for _ in range(draws):
        chances = [(1 - rate) * a + rate * b for a, b in zip([*chances, 0], [0, *chances], strict=True)]
    below = [0.0, *itertools.accumulate(chances)]

    def within(fewest: int, most: int) -> float:
        return max(below[most + 1] - below[fewest], 0.0) ** members

    return {
        gap: sum(
            within(low, low + gap)
            - within(low + 1, low + gap)
            - within(low, low + gap - 1)
            + within(low + 1, low + gap - 1)
            for low in range(draws - gap + 1)
        )
        for gap in range(1, draws + 1)
    }
