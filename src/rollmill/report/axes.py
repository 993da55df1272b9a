"""Scales for the page's charts, which are plain HTML so that they reflow and follow the colour scheme."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
MOST_STEPS = 5


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    def at(self, value: float) -> str:
        """A CSS length."""
        return f"{100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2f}%"


def axis_over(intervals: Iterable[tuple[float, float]]) -> Axis:
    """Round ticks that hold zero and every interval. The values lie between -1 and 1."""
    ends = [0.0, *(end for interval in intervals for end in interval)]
    for step in _STEPS:
        first, last = math.floor(min(ends) / step + 1e-9), math.ceil(max(ends) / step - 1e-9)
        if last - first <= MOST_STEPS:
            break
    if first == last:
        first, last = -1, 1
    return Axis([round(index * step, 3) for index in range(first, last + 1)])
