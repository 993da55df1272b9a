"""Word problems whose answer is a number, as in GSM8K."""

import re

from rollmill import Environment

NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?")


class Maths(Environment):
    inputs = ("question",)

    def __init__(self, mark="####"):
        self.mark = mark

    def extract(self, reply):
        """The first number after the mark or, in a reply without it, the last number."""
        _, marked, rest = reply.rpartition(self.mark)
        numbers = NUMBER.findall(rest)
        return float(numbers[0 if marked else -1].replace(",", "")) if numbers else None

    def score(self, task, answer):
        return float(answer == self.extract(task.target["answer"]))
