"""rollmill's RL prompts and reward as a Tinker cookbook environment.

Run `rollmill run rl_prompts`, then give the cookbook's `rl.train.Config` this as its `dataset_builder`:

    SqlDatasetBuilder(output="results", model_name="Qwen/Qwen3-8B", renderer_name="qwen3")
"""

import asyncio
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

import chz
from tinker import ModelInput
from tinker_cookbook.renderers import Renderer, get_renderer, get_text_content
from tinker_cookbook.rl.types import Env, EnvGroupBuilder, RLDataset, RLDatasetBuilder, StepResult
from tinker_cookbook.tokenizer_utils import get_tokenizer

from rollmill import TaskRewarder, load_tasks


@dataclass(frozen=True)
class SqlEnv(Env):
    """One question and one reply, which earns the workflow's own score."""

    row: dict  # a line of train_prompts.jsonl
    renderer: Renderer
    reward: TaskRewarder

    async def initial_observation(self):
        return self.renderer.build_generation_prompt(self.row["prompt"]), self.renderer.get_stop_sequences()

    async def step(self, action, *, extra=None):
        message, _ = self.renderer.parse_response(action)
        # In a thread, so that a slow query holds up no other rollout.
        (reward,) = await asyncio.to_thread(
            self.reward,
            completions=[get_text_content(message)],
            task_id=[self.row["task_id"]],
            finish_reason=[(extra or {}).get("stop_reason", "stop")],
        )
        return StepResult(
            reward=reward,
            episode_done=True,
            next_observation=ModelInput.empty(),
            next_stop_condition=self.renderer.get_stop_sequences(),
        )


@dataclass(frozen=True)
class SqlGroupBuilder(EnvGroupBuilder):
    env: SqlEnv  # it has no state, so a group can share one
    group_size: int

    async def make_envs(self):
        return [self.env] * self.group_size

    def logging_tags(self):
        return [self.env.row["family"]]


@dataclass(frozen=True)
class SqlDataset(RLDataset):
    groups: list[SqlGroupBuilder]
    batch_size: int

    def get_batch(self, index):
        return self.groups[index * self.batch_size : (index + 1) * self.batch_size]

    def __len__(self):
        return math.ceil(len(self.groups) / self.batch_size)


@chz.chz
class SqlDatasetBuilder(RLDatasetBuilder):
    output: str
    model_name: str
    renderer_name: str
    batch_size: int = 64
    group_size: int = 8
    seed: int = 0

    async def __call__(self):
        renderer = get_renderer(self.renderer_name, get_tokenizer(self.model_name))
        reward = TaskRewarder(load_tasks(self.output, "train"))
        with Path(self.output, "export/rl/train_prompts.jsonl").open(encoding="utf-8") as lines:
            groups = [
                SqlGroupBuilder(SqlEnv(json.loads(line), renderer, reward), self.group_size) for line in lines
            ]
        random.Random(self.seed).shuffle(groups)  # benchmark files are grouped by database
        return SqlDataset(groups, self.batch_size), None
