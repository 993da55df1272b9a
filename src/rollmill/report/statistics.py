"""Estimates and their uncertainty. Paraphrases of one query are one cluster, and clusters are independent."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, variance
from typing import NamedTuple

from rollmill.core.plan import RolloutSet, Round
from rollmill.report.figures import Comparison, Difference, Finding, Kind

RESAMPLES = 10_000
# A gain is ruled out, rather than just not shown, when the interval ends below this.
NEGLIGIBLE = 0.02

FALSE_FINDINGS = 0.05  # the share of runs with no true difference that may find one

_Z_95, _Z_80_POWER = 1.959964, 0.841621
# Six clusters must change before any test reaches 5%. If eight are expected, six appear 80% of the time.
_FEWEST_CHANGES = 8
# With no change seen among n clusters, the true rate is under 3/n at 95%.
_UNSEEN_CHANGES = 3


class Cluster(NamedTuple):
    total: float  # of its tasks' scores, or of their differences
    size: int


class SeedLuck(NamedTuple):
    """What the choice of training seeds adds to a difference: Student's t, scaled."""

    error: float = 0.0
    freedom: int = 1


NO_LUCK = SeedLuck()
# Scores by task, under each training seed. Where `train_seeds` had no say, the one key is None.
SeededScores = Mapping[int | None, Mapping[str, float]]


def pass_at_k(draws: int, correct: int, k: int) -> float:
    """The chance that k of the draws, taken without replacement, include a correct one."""
    return 1 - math.comb(draws - correct, k) / math.comb(draws, k)


def accuracy_interval(clusters: Sequence[Cluster]) -> tuple[float, float]:
    """Wilson's interval at the clusters' effective size. Unlike a bootstrap, it has a width at 0%."""
    tasks, count = sum(cluster.size for cluster in clusters), len(clusters)
    mean = min(math.fsum(cluster.total for cluster in clusters) / tasks, 1.0)
    spread = math.fsum((total - mean * size) ** 2 for total, size in clusters) / tasks**2
    n = min(tasks, mean * (1 - mean) / spread * (count - 1) / count) if spread > 1e-18 else count
    n, z2 = max(n, 1), _Z_95**2
    centre = (mean + z2 / (2 * n)) / (1 + z2 / n)
    half = _Z_95 * math.sqrt(mean * (1 - mean) / n + z2 / (4 * n * n)) / (1 + z2 / n)
    return max(0.0, round(centre - half, 12)), min(1.0, round(centre + half, 12))


def task_change(before: float, after: float) -> float:
    """Zero where only rounding parts the two."""
    return after - before if abs(after - before) > 1e-9 else 0.0


def shared_tasks(*sides: SeededScores) -> list[str]:
    return sorted(set.intersection(*(set(scores) for side in sides for scores in side.values())))


def task_means(side: SeededScores, tasks: Iterable[str]) -> dict[str, float]:
    return {task: fmean(scores[task] for scores in side.values()) for task in tasks}


def seed_means(side: SeededScores, tasks: Collection[str]) -> dict[int, float]:
    return {
        seed: round(fmean(scores[task] for task in tasks), 12)
        for seed, scores in side.items()
        if seed is not None
    }


def seed_luck(*sides: Collection[float]) -> SeedLuck:
    """From each side's result under each of its seeds. A side with one seed may vary as the other does."""
    if not (known := [(variance(side), len(side)) for side in sides if len(side) > 1]):
        return NO_LUCK
    lone = sum(len(side) == 1 for side in sides)
    parts = [(spread * (1 / count + lone), count - 1) for spread, count in known]
    if (total := sum(part for part, _ in parts)) < 1e-18:
        return NO_LUCK
    # Welch's degrees of freedom. Unless rounded down, they flatter three seeds of unequal spread.
    freedom = total**2 / sum(part**2 / own for part, own in parts)
    return SeedLuck(math.sqrt(total), int(freedom + 1e-9))


def compare_rounds(
    kind: Kind,
    tree: RolloutSet,
    against: Round,
    old: SeededScores,
    new: SeededScores,
    clusters: Mapping[str, Hashable],
) -> Comparison:
    """The means over the seeds, on the tasks that all of them scored. There must be one."""
    tasks = shared_tasks(old, new)
    before, after = task_means(old, tasks), task_means(new, tasks)
    theirs, own = seed_means(old, tasks), seed_means(new, tasks)
    if kind in ("arms", "runs"):
        luck = seed_luck(own.values(), theirs.values())
    else:  # each seed goes on from its own weights, whose luck is then on both sides
        luck = seed_luck([own[seed] - theirs.get(seed, 0) for seed in own])
    return Comparison(
        kind=kind,
        round=tree.round.name,
        against=against.name,
        split=tree.split,
        greedy=tree.greedy,
        by_seed=own,
        against_by_seed=theirs,
        **vars(compare_scores(((clusters[task], before[task], after[task]) for task in tasks), luck)),
    )


def compare_scores(tasks: Iterable[tuple[Hashable, float, float]], luck: SeedLuck = NO_LUCK) -> Difference:
    """Takes each task's cluster, its score before and its score after. There must be a task."""
    clusters = defaultdict(list)
    for cluster, before, after in tasks:
        clusters[cluster].append(task_change(before, after))
    changes = [change for own in clusters.values() for change in own]
    return paired_difference(
        [Cluster(round(math.fsum(own), 9), len(own)) for own in clusters.values()],
        improved=sum(change > 0 for change in changes),
        worsened=sum(change < 0 for change in changes),
        luck=luck,
    )


def paired_difference(
    clusters: Sequence[Cluster], *, improved: int, worsened: int, luck: SeedLuck = NO_LUCK
) -> Difference:
    """A percentile bootstrap. It overstates what few clusters show, so a sign-flip test must agree."""
    import numpy as np

    # Equal clusters are interchangeable, so drawing how many of each kind is the same and far cheaper.
    kinds = sorted(Counter(clusters).items())
    totals, sizes = np.array([kind for kind, _ in kinds], dtype=float).T
    counts = np.array([count for _, count in kinds])
    observed, tasks = float(counts @ totals), int(counts @ sizes)
    random = np.random.default_rng(0)
    lucky = luck.error * np.random.default_rng(1).standard_t(luck.freedom, (RESAMPLES // 1000, 1000))
    means, as_extreme = [], 0
    for by_seeds in lucky:
        drawn = random.multinomial(len(clusters), counts / len(clusters), size=1000)
        means.append((drawn @ totals) / (drawn @ sizes))
        flipped = (2 * random.binomial(counts, 0.5, size=(1000, len(kinds))) - counts) @ totals
        as_extreme += int((abs(flipped + by_seeds * tasks) >= abs(observed) - 1e-9).sum())
    low, high = (round(float(end), 12) for end in np.quantile(means + lucky, [0.025, 0.975]))
    p_value = (as_extreme + 1) / (RESAMPLES + 1)
    reach = math.hypot((_Z_95 + _Z_80_POWER) * np.std(means), np.ptp(np.quantile(lucky, [0.2, 0.975])))
    detectable = max(reach, _FEWEST_CHANGES / len(clusters))
    return Difference(
        difference=round(observed / tasks, 12),
        interval=(low, high),
        p_value=p_value,
        detectable=detectable if detectable <= 1 else None,
        finding=_finding(low, high, p_value, len(clusters)),
        tasks=tasks,
        clusters=len(clusters),
        improved=improved,
        worsened=worsened,
    )


def adjusted(
    comparisons: Sequence[Comparison], is_main: Callable[[Comparison], bool] = lambda _: True
) -> list[Comparison]:
    """By Holm's weighted procedure. The main comparisons share one half of the weight, the rest the other."""
    # One in which no score changed can find nothing, and so need not be paid for.
    kinds = {at: is_main(each) for at, each in enumerate(comparisons) if each.improved or each.worsened}
    weights = {at: 1 / list(kinds.values()).count(kind) for at, kind in kinds.items()}
    found, left, p_value = list(comparisons), math.fsum(weights.values()), 0.0
    for at in sorted(weights, key=lambda at: comparisons[at].p_value / weights[at]):
        own = comparisons[at]
        p_value = min(max(p_value, round(own.p_value * left / weights[at], 12)), 1.0)
        found[at] = replace(
            own, adjusted_p_value=p_value, finding=_finding(*own.interval, p_value, own.clusters)
        )
        left -= weights[at]
    return found


def swapped(comparison: Comparison) -> Comparison:
    """The same comparison, seen from its other side."""
    low, high = -comparison.interval[1], -comparison.interval[0]
    return replace(
        comparison,
        round=comparison.against,
        against=comparison.round,
        by_seed=comparison.against_by_seed,
        against_by_seed=comparison.by_seed,
        improved=comparison.worsened,
        worsened=comparison.improved,
        difference=-comparison.difference,
        interval=(low, high),
        finding=_finding(low, high, comparison.adjusted_p_value or comparison.p_value, comparison.clusters),
    )


def _finding(low: float, high: float, p_value: float, clusters: int) -> Finding:
    if p_value < FALSE_FINDINGS and (low > 0 or high < 0):
        return "better" if low > 0 else "worse"
    return "no_gain" if max(high, _UNSEEN_CHANGES / clusters) < NEGLIGIBLE else "cannot_tell"
