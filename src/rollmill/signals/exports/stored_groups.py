"""A tree's groups, read task by task, so that no table need fit in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.generation import Message
from rollmill.core.plan import Tree
from rollmill.core.records import Credit, Grade, Prompt, Sample
from rollmill.core.task import Task
from rollmill.rollout.stored import shards
from rollmill.rollout.tree import ByTask

Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Member:
    sample: Sample
    grade: Grade
    credit: Credit
    draft: Grade | None  # of the latest answer above it

    @property
    def score(self) -> float:
        """Its reward or, for a critique, its value."""
        return self.credit.value if self.credit.reward is None else self.credit.reward


@dataclass(frozen=True, slots=True)
class Group:
    task: Task
    prompt: Prompt
    members: list[Member]

    @property
    def is_mixed(self) -> bool:
        return len({member.score for member in self.members}) > 1


def stored_groups(config: Config, tree: Tree, stage: Stage) -> Iterator[Group]:
    """The groups of the stage's trainable tasks, without tokens."""
    answering = [above for above in ancestors(config, stage) if above.output == "answer"]
    for shard in shards(config, tree):
        prompts = ByTask(shard.prompts(stage.name))
        samples, credit = ByTask(shard.samples(stage.name, tokens=False)), ByTask(shard.credit())
        grades = [ByTask(shard.grades(each.name)) for each in (*answering, stage)]
        for task_id, task in shard.tasks().items():
            members = _members(
                samples.take(task_id),
                {grade.sample_id: grade for table in grades for grade in table.take(task_id)},
                {row.sample_id: row for row in credit.take(task_id)},
            )
            for prompt in prompts.take(task_id):
                if task.trainable:
                    yield Group(task, prompt, members[prompt.group_id])


def assistant(text: str) -> list[Message]:
    return [{"role": "assistant", "content": text}]


def origin(task: Task, prompt: Prompt) -> Row:
    """The columns that trace a row back to the stored tree."""
    return {
        "task_id": task.task_id,
        "family": task.family,
        "stage": prompt.stage,
        "group_id": prompt.group_id,
    }


def sampled_tokens(*samples: Sample) -> int | None:
    """The first sample's prompt and the longest reply, as the engine counted them."""
    prompt = samples[0].prompt_tokens
    replies = [sample.completion_tokens for sample in samples if sample.completion_tokens is not None]
    return prompt + max(replies) if prompt is not None and replies else None


def _members(
    samples: list[Sample], grades: Mapping[str, Grade], credits: Mapping[str, Credit]
) -> dict[str, list[Member]]:
    by_group = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.index):
        credit = credits[sample.sample_id]
        draft = grades.get(credit.draft_id or "")
        by_group[sample.group_id].append(Member(sample, grades[sample.sample_id], credit, draft))
    return by_group
