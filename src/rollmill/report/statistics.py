"""Estimates and their uncertainty. Paraphrases of one query are one cluster, and clusters are independent."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from rollmill.report.figures import Difference, Finding

RESAMPLES = 10_000
# A gain is ruled out, rather than just not shown, when the interval ends below this.
NEGLIGIBLE = 0.02

_Z_95, _Z_80_POWER = 1.959964, 0.841621
# Six clusters must change before any test reaches 5%. If eight are expected, six appear 80% of the time.
_FEWEST_CHANGES = 8
# With no change seen among n clusters, the true rate is under 3/n at 95%.
_UNSEEN_CHANGES = 3


class Cluster(NamedTuple):
    total: float  # of its tasks' scores, or of their differences
    size: int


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


def compare_scores(tasks: Iterable[tuple[Hashable, float, float]]) -> Difference:
    """Takes each task's cluster, its score before and its score after. There must be a task."""
    clusters = defaultdict(list)
    for cluster, before, after in tasks:
        clusters[cluster].append(task_change(before, after))
    changes = [change for own in clusters.values() for change in own]
    return paired_difference(
        [Cluster(round(math.fsum(own), 9), len(own)) for own in clusters.values()],
        improved=sum(change > 0 for change in changes),
        worsened=sum(change < 0 for change in changes),
    )


def paired_difference(clusters: Sequence[Cluster], *, improved: int, worsened: int) -> Difference:
    """A percentile bootstrap. It overstates what few clusters show, so a sign-flip test must agree."""
    import numpy as np

    # Equal clusters are interchangeable, so drawing how many of each kind is the same and far cheaper.
    kinds = sorted(Counter(clusters).items())
    totals, sizes = np.array([kind for kind, _ in kinds], dtype=float).T
    counts = np.array([count for _, count in kinds])
    observed, tasks = float(counts @ totals), int(counts @ sizes)
    random = np.random.default_rng(0)
    means, as_extreme = [], 0
    for _ in range(RESAMPLES // 1000):
        drawn = random.multinomial(len(clusters), counts / len(clusters), size=1000)
        means.append((drawn @ totals) / (drawn @ sizes))
        flipped = (2 * random.binomial(counts, 0.5, size=(1000, len(kinds))) - counts) @ totals
        as_extreme += int((abs(flipped) >= abs(observed) - 1e-9).sum())
    low, high = (round(float(end), 12) for end in np.quantile(means, [0.025, 0.975]))
    p_value = (as_extreme + 1) / (RESAMPLES + 1)
    detectable = max((_Z_95 + _Z_80_POWER) * float(np.std(means)), _FEWEST_CHANGES / len(clusters))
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


def _finding(low: float, high: float, p_value: float, clusters: int) -> Finding:
    if p_value < 0.05 and (low > 0 or high < 0):
        return "better" if low > 0 else "worse"
    return "no_gain" if max(high, _UNSEEN_CHANGES / clusters) < NEGLIGIBLE else "cannot_tell"
