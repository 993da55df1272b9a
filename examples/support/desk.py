"""A support agent talks to a customer, whom a second model plays, and is scored on what it changed."""

from contextlib import asynccontextmanager

from nursery import Nursery

from rollmill import Environment, Session, Step

CUSTOMER = """You are a customer of a plant nursery, writing to its support agent. {scenario}

Write only your own next message, in a sentence or two. Give a detail when you are asked for it, and invent \
none. When the agent has finished, or cannot help you further, write [END]."""


class Chat(Session):
    def __init__(self, task):
        self.shop, self.is_leaving = Nursery(), False
        self.tools = [self.shop.find_orders, self.shop.cancel, self.shop.change_address, self.shop.replace]
        # As the customer's model sees it: the agent is the user.
        self.messages = [
            {"role": "system", "content": CUSTOMER.format(scenario=task.target["scenario"])},
            {"role": "user", "content": "Hello, how can I help?"},
            {"role": "assistant", "content": task.inputs["question"]},
        ]

    async def step(self, reply):
        if self.is_leaving:
            return Step(observation=None)
        self.messages.append({"role": "user", "content": reply.strip() or "(The agent says nothing.)"})
        said = await self.ask("customer", self.messages, temperature=0.7)
        self.messages.append({"role": "assistant", "content": said})
        self.is_leaving = "[END]" in said  # after "Yes, do. [END]" the agent may still act
        return Step(observation=said.replace("[END]", "").strip() or None)

    async def answer(self):
        return self.shop.changes()


class Support(Environment):
    models = ("customer",)

    @asynccontextmanager
    async def session(self, task):
        yield Chat(task)

    def score(self, task, answer):
        return float(answer == task.target["changes"])
