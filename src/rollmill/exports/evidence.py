"""Whether a stage's samples truly differ in what follows them, and how many pairs luck alone would give."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist, fmean, variance

from rollmill.core.config.stages import PairSet
from rollmill.core.ids import number
from rollmill.rollout.credit import Ledger, Sequels
from rollmill.rollout.duel import luck_after_a_lead
from rollmill.rollout.groups import ScoredSample, choose_pairs, contest

SHUFFLES = 3
FALSE_ALARMS = 0.04  # the share of runs without any effect in which one may be found


def distinct_sequels(ledger: Ledger, group: Sequence[ScoredSample]) -> list[Sequels]:
    """Of the first `k` members. Those that lead to the same prompts share their luck, and count once."""
    members = {ledger.endings(each.sample.sample_id): each.sample for each in group if not each.sample.extra}
    return [ledger.sequels(sample.sample_id) for sample in members.values()]


def spread(members: Sequence[Sequels]) -> float | None:
    """An unbiased estimate of the variance of the members' true values, so 0 on average where none differs.

    It asks whether a member that is ahead in one draw is also ahead in another. None without two draws.
    """
    draws = min((each.first for each in members if each.stage), default=2)
    if len(members) < 2 or draws < 2:
        return None
    table = [each.head(draws) for each in members]
    means = [fmean(column) for column in zip(*table, strict=True)]
    ahead = [[value - mean for value, mean in zip(row, means, strict=True)] for row in table]
    agreement = sum(sum(row) ** 2 - sum(each**2 for each in row) for row in ahead)
    return round(agreement / (draws * (draws - 1) * (len(members) - 1)), 12)


def noise(members: Sequence[Sequels]) -> float:
    """The variance of one draw around its own member's true value. With `spread`, it makes up all of it."""
    return fmean(variance(each.values[: each.first]) if each.first > 1 else 0.0 for each in members)


def is_found(total: float, squares: float, tasks: int, tests: int) -> bool:
    """From the sum of each task's `spread`, their squares, and the number that are not 0.

    Tasks are independent, so this is a one-sided test of their mean. `tests` share the allowed false alarms.
    """
    if not tasks:
        return False
    return total / math.sqrt(squares) - 1 / math.sqrt(tasks) > NormalDist().inv_cdf(1 - FALSE_ALARMS / tests)


def beats_luck(pairs: int, chance_pairs: float) -> bool:
    """Whether duels were settled far more often than by luck, even if that was underestimated by half."""
    expected = 2 * chance_pairs + 1
    return pairs > expected + 3 * math.sqrt(expected)


def is_noise(rules: PairSet, pairs: int, chance_pairs: float) -> bool:
    """Whether a set that wants sure pairs has no more than luck may give. It then exports none."""
    return bool(rules.confidence) and 0 < pairs <= chance_pairs + 3 * math.sqrt(chance_pairs)


def pairs_by_luck(ledger: Ledger, group: Sequence[ScoredSample], rules: PairSet) -> float:
    """How many pairs this group would give on average if its draws had nothing to do with its members."""
    endings = [ledger.endings(each.sample.sample_id) for each in group]
    sequels = {
        ending: ledger.sequels(each.sample.sample_id) for ending, each in zip(endings, group, strict=True)
    }
    pool = [value for each in sequels.values() if each.stage for value in each.values[: each.first]]
    if not pool or len({*pool, *(each.score for each in group)}) == 1:
        return 0.0
    if rules.confidence:
        found = contest(ledger, group, rules)
        if not (found and found.duel):
            return 0.0
        ahead, behind = (sum(side.head(found.duel.first)) for side in found.sequels)
        low, high = min(0, *pool), max(1, *pool)
        rate = min(max(round((fmean(pool) - low) / (high - low), 1), 0.1), 0.9)
        return luck_after_a_lead(found.duel, rate) if ahead > behind else 0.0
    chance, pairs = random.Random(number(group[0].sample.group_id)), 0
    for _ in range(SHUFFLES):
        dealt = iter(chance.sample(pool, len(pool)))
        scores = {
            ending: round(fmean(next(dealt) for _ in range(each.first)), 12) if each.stage else each.values[0]
            for ending, each in sequels.items()
        }
        shuffled = [replace(each, score=scores[ending]) for ending, each in zip(endings, group, strict=True)]
        pairs += len(choose_pairs(shuffled, rules, seed=0))
    return pairs / SHUFFLES
