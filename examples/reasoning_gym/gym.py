"""Every data set of reasoning-gym as one environment. Run this file to write a task file of them all."""

import functools
import json
import re
import sys
from dataclasses import replace

import reasoning_gym

from rollmill import Environment

# Their scorers pass a reply to `eval`, some through sympy, so a model's text would run with your rights.
RUNS_REPLIES = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"}
RUNS_REPLIES |= {"intermediate_integration", "polynomial_multiplication", "simple_integration"}
# Their scorers raise on a reply of the wrong form.
BRITTLE = {"boxnet", "game_of_life", "prime_factorization"}

scorer = functools.cache(reasoning_gym.get_score_answer_fn)  # some take seconds to make


class Gym(Environment):
    def __init__(self, trust_replies=False):
        self.refused = set() if trust_replies else RUNS_REPLIES

    def audit(self, tasks):
        reason = "runs_replies: its scorer evaluates the reply. In a container, set `trust_replies: true`"
        return [replace(task, excluded=reason) if task.family in self.refused else task for task in tasks]

    def extract(self, reply):
        found = re.findall(r"<answer>(.*?)</answer>", reply, re.DOTALL)
        return found[-1].strip() if found else None

    def score(self, task, answer):
        entry = task.inputs | task.target
        if task.family == "game_of_life_halting":  # its scorer takes any text for the right answer
            return float(answer.lower() == entry["answer"].lower())
        if task.family in ("arc_agi", "rearc"):  # they compare tuples, which JSON made lists
            entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
        try:
            return scorer(task.family)(answer, entry)
        except (AttributeError, LookupError, TypeError, ValueError):
            if task.family in BRITTLE:
                return 0.0
            raise


if __name__ == "__main__":
    size, seed = map(int, sys.argv[1:])
    rows, sys.stdout = sys.stdout, sys.stderr  # some data sets print as they generate
    for name in sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"}):
        for entry in reasoning_gym.create_dataset(name, size=size, seed=seed):
            print(json.dumps(entry | {"family": name}, default=str), file=rows)
