"""Every data set of reasoning-gym as one environment. Run this file to write a task file of them all."""

import json
import re
import sys

import reasoning_gym

from rollmill import Environment


class Gym(Environment):
    def extract(self, reply):
        found = re.findall(r"<answer>(.*?)</answer>", reply, re.DOTALL)
        return found[-1].strip() if found else None

    def score(self, task, answer):
        return reasoning_gym.get_score_answer_fn(task.target["family"])(answer, task.inputs | task.target)


if __name__ == "__main__":
    size, seed = map(int, sys.argv[1:])
    for name in sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"}):
        for entry in reasoning_gym.create_dataset(name, size=size, seed=seed):
            print(json.dumps(entry | {"family": name}, default=str))
