"""How much better each sample did than the rest of its group."""

import math
from collections.abc import Sequence


def advantages(rewards: Sequence[float], *, scale: bool) -> list[float]:
    """Each reward minus the group's mean and, with `scale`, over the group's standard deviation.

    The deviation is the sample's (n - 1), as in TRL and verl. They add a small constant to it; here a
    constant group gets exact zeros instead, so that rounding errors are never scaled up into a signal.
    """
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    centred = [reward - mean for reward in rewards]
    if not scale:
        return centred
    length = math.hypot(*centred)
    return [value / length * math.sqrt(len(rewards) - 1) for value in centred]
