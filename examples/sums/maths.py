import re

from rollmill import Environment


class Maths(Environment):
    def extract(self, reply):
        numbers = re.findall(r"-?\d+", reply)
        return int(numbers[-1]) if numbers else None

    def score(self, task, answer):
        return float(answer == int(task.target["answer"]))
