"""Conversations whose last question can be answered only from their earlier turns."""

from rollmill import Environment, find_number


class Chat(Environment):
    inputs = ("history",)

    def extract(self, reply):
        return find_number(reply)

    def score(self, task, answer):
        return float(answer == find_number(str(task.target["answer"])))
