"""Scripted pipelines in which it is known how much each plan and each critique truly helps."""

import random
import re
from dataclasses import dataclass

from support.project import Project, served

EFFECTS = (-1, 0, 0, 1)  # a quarter harm, a quarter help


@dataclass(frozen=True)
class World:
    """A fix is right at its question's base rate, plus the effects of the plan and the critique above it."""

    critique: float = 0.0
    plan: float = 0.0
    base: float | None = None  # by default most questions are nearly always right or wrong, as real ones are

    def __call__(self, model, prompt, seed):
        chance = random.Random(f"{prompt}{seed}")
        if model == "planner":
            return f"SELECT 'plan {chance.choice(EFFECTS)}', {seed}"
        if model == "validator":
            return f"critique {chance.choice(EFFECTS)}, remark {seed}"
        right = chance.random() < self.rate(
            question_in(prompt), effect("plan", prompt), effect("critique", prompt)
        )
        return f"SELECT {int(right)} -- fix {seed}"

    def rate(self, question, plan, critique):
        base = self.base or random.Random(question).betavariate(0.45, 0.4)
        return min(max(base + plan * self.plan + critique * self.critique, 0.02), 0.98)

    def true_value(self, stage, prompt, reply):
        question = question_in(prompt)
        if stage == "planner":
            return sum(self.rate(question, effect("plan", reply), each) for each in EFFECTS) / len(EFFECTS)
        return self.rate(question, effect("plan", prompt), effect("critique", reply))


def question_in(prompt):
    return int(re.search(r"Question (\d+)\?", prompt)[1])


def effect(kind, text):
    return int(re.search(rf"{kind} (-?\d)", text)[1])


def planted(folder, server, questions, *, stage="validator", confidence=None, **stages):
    """`stages` changes the settings of any of the three stages."""
    usual = {"planner": {"k": 1}, "validator": {"k": 2, "output": "critique"}, "fixer": {"k": 2}}
    project = Project(
        folder,
        models={name: served(server, name) for name in usual},
        stages=[{"name": n, "model": n, "prompt": n} | own | stages.get(n, {}) for n, own in usual.items()],
        pairs=[
            {"name": "set", "stage": stage, "signal": "value", "confidence": confidence, "max_per_group": 1}
        ],
    )
    rows = (
        {"question": f"Question {n}?", "sql": "SELECT 1", "db_id": "shop", "schema": "-"}
        for n in range(questions)
    )
    project.write_questions("train", rows)
    return project


def summarised(project):
    project.grow("all")
    return project.summary()


def true_margins(project, world, stage):
    """Each pair's margin as it is reported, and as it truly is."""
    prompts = dict(project.table(f"round0/train/stages/{stage}/prompts/*")["group_id", "text"].rows())
    texts = dict(project.table(f"round0/train/stages/{stage}/samples/*")["sample_id", "text"].rows())
    pairs = project.table("round0/train/pairs/set/*")["group_id", "chosen_id", "rejected_id", "margin"]
    return [
        (
            margin,
            world.true_value(stage, prompts[group], texts[won])
            - world.true_value(stage, prompts[group], texts[lost]),
        )
        for group, won, lost, margin in pairs.rows()
    ]
