"""Word problems whose answer is a number, as in GSM8K."""

import re

from rollmill import Environment, find_number


class Maths(Environment):
    inputs = ("question",)

    def __init__(self, mark="####"):
        self.mark = mark

    def extract(self, reply):
        """The number right after the mark or, failing that, the last one. A heading is no answer."""
        marked = re.findall(re.escape(self.mark) + r"[\s*$\\]*([^\w\s#]?\$?\d.*)", reply)
        return find_number(marked[-1], first=True) if marked else find_number(reply)

    def score(self, task, answer):
        return float(answer == self.extract(str(task.target["answer"])))
