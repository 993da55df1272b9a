"""A tree's groups, read task by task, so that no table need fit in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.generation import Message
from rollmill.core.plan import Tree
from rollmill.core.records import Credit, Grade, Prompt, Sample, is_repeated
from rollmill.core.task import Task
from rollmill.prompts.conversation import messages_of
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import Json
from rollmill.rollout.group_rewards import is_mixed
from rollmill.rollout.pairing import ScoredSample, deserves_approval
from rollmill.rollout.stored import shards
from rollmill.rollout.tree import ByTask

ExportRow = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Group:
    task: Task
    prompt: Prompt
    members: list[ScoredSample]

    def for_advantages(self, *, extra_draws: bool) -> "Group":
        """The first `k` or, if those are alike and `extra_draws` allows, all up to the first that differs."""
        count = sum(not member.sample.extra for member in self.members)
        ends = range(count, len(self.members) + 1) if extra_draws else ()
        end = next((end for end in ends if is_mixed(self.members[:end])), count)
        return replace(self, members=self.members[:end])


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
                if task.trainable and members[prompt.group_id] and not is_repeated(prompt.group_id):
                    yield Group(task, prompt, members[prompt.group_id])


def assistant(text: str) -> list[Message]:
    return [{"role": "assistant", "content": text}]


def written(sample: Sample, prompt: Prompt, renderer: Renderer) -> list[Json]:
    """What followed the prompt, through the model's last reply."""
    if sample.turns is None:
        return [{"role": "assistant", "content": sample.text}]
    last = max((at for at, turn in enumerate(sample.turns) if turn.role == "assistant"), default=-1)
    return messages_of(sample.turns[: last + 1], renderer, sample.open_thought, with_tools=bool(prompt.tools))


def origin(task: Task, prompt: Prompt) -> ExportRow:
    """The columns that trace a row back to the stored tree, and any tools, as TRL reads them."""
    return {
        **({"tools": prompt.tool_specs} if prompt.tools else {}),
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
) -> dict[str, list[ScoredSample]]:
    by_group = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.index):
        credit = credits[sample.sample_id]
        draft = grades.get(credit.draft_id or "")
        score = credit.value if credit.reward is None else credit.reward  # a critique has only a value
        member = ScoredSample(sample, grades[sample.sample_id], credit, score, deserves_approval(draft))
        if sample.finish_reason != "content_filter":  # the model did not write it
            by_group[sample.group_id].append(member)
    return by_group
