"""`Online` for the Tinker cookbook. Give `DatasetBuilder` to its `rl.train.Config`."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import chz
from tinker import ModelInput
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.exceptions import AllTrajectoriesFailedError
from tinker_cookbook.rl.types import (
    RLDataset,
    RLDatasetBuilder,
    RolloutLoop,
    Trajectory,
    TrajectoryGroup,
    Transition,
)

from rollmill.core.generation import Sampling
from rollmill.exports.rows import ExportRow
from rollmill.online import shared
from rollmill.training.groups import trained_rewards


@dataclass(frozen=True)
class GroupLoop(RolloutLoop):  # type: ignore[misc]
    settings: tuple[str, str, str | None]  # of `Online`, which cannot be pickled
    task_id: str
    group_size: int
    visit: int

    async def run(self, policy: Any) -> Any:
        online = shared(*self.settings)

        async def sample(prompt: list[int], sampling: Sampling) -> tuple[list[int], list[float]]:
            # Tinker stops at ids or at strings, and rollmill cuts a reply at its stop strings anyway.
            reply = await policy(
                ModelInput.from_ints(prompt), online.stop_ids, max_tokens=sampling.max_tokens
            )
            return reply.tokens, reply.logprobs

        samples = trained_rewards(await online.group(self.task_id, sample, self.group_size, visit=self.visit))
        if not samples:  # the cookbook then leaves the group out
            raise AllTrajectoriesFailedError(f"Task '{self.task_id}' gives the stage no prompt that fits.")
        trajectories = [Trajectory(list(_transitions(rows)), ModelInput.empty()) for _, rows in samples]
        return TrajectoryGroup(trajectories, [reward for reward, _ in samples], [{} for _ in samples])


def _transitions(rows: Sequence[ExportRow]) -> Iterator[Any]:
    """One for each reply. The cookbook joins those that extend each other into one sequence again."""
    for row in rows:
        ids, end = row["token_ids"], 0
        for is_reply, run in itertools.groupby(row["loss_mask"]):
            start, end = end, end + len(list(run))
            if is_reply:
                reply = TokensWithLogprobs(ids[start:end], row["logprobs"][start:end])
                is_last = row is rows[-1] and end == len(ids)
                yield Transition(ModelInput.from_ints(ids[:start]), reply, 0.0, is_last)


@dataclass(frozen=True)
class Dataset(RLDataset):  # type: ignore[misc]
    groups: list[GroupLoop]
    batch_size: int

    def get_batch(self, index: int) -> list[GroupLoop]:
        return self.groups[index * self.batch_size : (index + 1) * self.batch_size]

    def __len__(self) -> int:
        return math.ceil(len(self.groups) / self.batch_size)


@chz.chz
class DatasetBuilder(RLDatasetBuilder):  # type: ignore[misc]
    experiment: str  # the config file
    stage: str
    signal: str | None = None
    batch_size: int = 64
    group_size: int = 8
    epochs: int = 1
    seed: int = 0

    async def __call__(self) -> tuple[Dataset, None]:
        settings, chance = (self.experiment, self.stage, self.signal), random.Random(self.seed)
        task_ids = shared(*settings).task_ids
        groups = [
            GroupLoop(settings, task_id, self.group_size, epoch)
            for epoch in range(self.epochs)
            for task_id in chance.sample(task_ids, len(task_ids))  # files are often sorted by subject
        ]
        return Dataset(groups, self.batch_size), None
