"""How often a run with three seeds finds a difference between arms, in simulation.

python benchmarks/seeds.py [RUNS]
"""

import itertools
import sys
from collections.abc import Sequence

import numpy as np

from rollmill.core.plan import RolloutSet, Round
from rollmill.report.figures import Comparison
from rollmill.report.statistics import SeededScores, adjusted, compare_rounds

TASKS, SEEDS = 600, (1, 2, 3)
CHURN = 0.1  # the share of answers that training draws anew
# For each arm, the deviation of a seed's true accuracy. Then the last arm's true gain.
CASES = [
    ((0.0, 0.0), 0.0),
    ((0.02, 0.02), 0.0),
    ((0.1, 0.1), 0.0),
    ((0.1, 0.04), 0.0),
    ((0.1, 0.0), 0.0),
    ((0.1, 0.04, 0.02), 0.0),
    ((0.01, 0.01), 0.05),
]


def simulated_run(random: np.random.Generator, spreads: Sequence[float], gain: float) -> list[Comparison]:
    """Each arm against round 0 and against the others, as a summary has them."""
    luck, names = random.random(TASKS), [str(each) for each in range(TASKS)]

    def scores(accuracy: float, churn: float) -> dict[str, float]:
        own = np.where(random.random(TASKS) < churn, random.random(TASKS), luck)
        return dict(zip(names, (own < accuracy).astype(float).tolist(), strict=True))

    rounds: dict[Round, SeededScores] = {Round(0): {None: scores(0.4, 0)}}
    for arm, spread in enumerate(spreads):
        mean = 0.4 + gain * (arm == len(spreads) - 1)
        rounds[Round(1, str(arm))] = {seed: scores(random.normal(mean, spread), CHURN) for seed in SEEDS}
    clusters = {name: name for name in names}
    found = [
        compare_rounds(
            "arms" if a.arm else "previous", RolloutSet(b, "dev"), a, rounds[a], rounds[b], clusters
        )
        for a, b in itertools.combinations(rounds, 2)
    ]
    return adjusted(found, lambda each: each.kind == "arms")


def main() -> None:
    runs = int(sys.argv[1]) if sys.argv[1:] else 2000
    print("seed deviations, true gain: runs with a finding; first arms' intervals that hold the truth")
    for spreads, gain in CASES:
        random = np.random.default_rng(0)
        found = [simulated_run(random, spreads, gain) for _ in range(runs)]
        arms = [next(each for each in run if each.kind == "arms") for run in found]
        counted = [[each] for each in arms] if gain else found
        finds = np.mean([any(each.finding in ("better", "worse") for each in run) for run in counted])
        covers = np.mean([each.interval[0] <= gain <= each.interval[1] for each in arms])
        print(f"{spreads}, {gain}: {finds:.1%}; {covers:.1%}", flush=True)


if __name__ == "__main__":
    main()
