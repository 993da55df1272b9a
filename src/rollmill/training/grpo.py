"""Online groups for TRL's `GRPOTrainer`, whose own model or vLLM is their policy."""

import asyncio
import os
import queue
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import datasets
from trl import GRPOTrainer

from rollmill.core.errors import InputError, require_private
from rollmill.core.generation import Sampling
from rollmill.exports.rows import ExportRow
from rollmill.training.groups import one_sequence, trained_rewards

GATHER_S = 0.05  # a pass for one more turn costs far more than this wait

Groups = Callable[..., Awaitable[list[ExportRow]]]  # as `PolicyGroups.group`

require_private("trl", GRPOTrainer, "_generate_single_turn")


class _Turn(NamedTuple):
    prompt: list[int]
    max_tokens: int
    reply: Future[tuple[list[int], list[float] | None]]


def trl_arguments(task_ids: Sequence[str], group: Groups, check: Callable[[Any], None]) -> dict[str, Any]:
    """TRL shows a `rollout_func` only the prompts, so each is a task's id. `check` gets its tokenizer."""
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # TRL is pinned to a version that has it
    return {
        "train_dataset": datasets.Dataset.from_dict({"prompt": list(task_ids)}),
        "rollout_func": partial(_roll_out, group, check),
        "reward_funcs": rollmill_reward,
    }


def rollmill_reward(earned: list[float], **_: object) -> list[float]:
    return earned


def _roll_out(
    group: Groups, check: Callable[[Any], None], task_ids: list[str], trainer: Any
) -> dict[str, Any]:
    if trainer.accelerator.num_processes > 1:  # each would generate a different number of times, and hang
        raise InputError(
            "rollmill's rollouts take one TRL process. For several GPUs, use vLLM's server or verl."
        )
    check(tokenizer := getattr(trainer.processing_class, "tokenizer", trainer.processing_class))
    size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
    groups = [trained_rewards(rows) for rows in _sample(group, task_ids[::size], size, trainer)]
    overall = fmean([reward for each in groups for reward, _ in each] or [0])
    sequences, rewards, pad = [], [], [tokenizer.pad_token_id]
    for samples in groups:
        # TRL needs a row for a sample that was skipped or had no room. It changes no mean and no weight.
        own, lacking = [reward for reward, _ in samples], size - len(samples)
        sequences += [one_sequence(rows) for _, rows in samples] + [(pad, pad, [0], [0.0])] * lacking
        rewards += own + [fmean(own or [overall])] * lacking
    prompts, completions, masks, logprobs = map(list, zip(*sequences, strict=True))
    return {
        "prompt_ids": prompts,
        "completion_ids": completions,
        "env_mask": masks,
        "logprobs": logprobs if trainer.use_vllm else None,
        "earned": rewards,
    }


def _sample(group: Groups, task_ids: Sequence[str], size: int, trainer: Any) -> list[list[ExportRow]]:
    """The groups grow on another thread. This one generates, each time for the turns that are ready."""
    turns = queue.SimpleQueue[_Turn | None]()

    async def policy(prompt: list[int], sampling: Sampling) -> tuple[list[int], list[float] | None]:
        turns.put(turn := _Turn(prompt, sampling.max_tokens, Future()))
        return await asyncio.wrap_future(turn.reply)

    async def grow() -> list[list[ExportRow]]:
        step = trainer.state.global_step
        growing = [asyncio.ensure_future(group(each, policy, size, visit=step)) for each in task_ids]
        try:
            return await asyncio.gather(*growing)
        finally:
            for each in growing:
                each.cancel()
            await asyncio.gather(*growing, return_exceptions=True)

    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1, "rollouts") as thread:
        task = loop.create_task(grow())
        grown = thread.submit(loop.run_until_complete, task)
        grown.add_done_callback(lambda _: turns.put(None))
        try:
            while not grown.done():
                for batch in _batches(_ready(turns, len(task_ids) * size)):
                    _generate(trainer, batch)
        finally:
            loop.call_soon_threadsafe(task.cancel)
    return grown.result()


def _ready(turns: queue.SimpleQueue[_Turn | None], most: int) -> list[_Turn]:
    ready = list[_Turn]()
    with suppress(queue.Empty):
        while len(ready) < most and (turn := turns.get(timeout=GATHER_S if ready else None)):
            ready.append(turn)
    return [turn for turn in ready if turn.reply.set_running_or_notify_cancel()]


def _batches(turns: list[_Turn]) -> Iterator[list[_Turn]]:
    """A batch has one `max_tokens`, which must not take a longer prompt past the end of the context."""
    while turns:
        most = max(turn.max_tokens for turn in turns)
        longest = max(len(turn.prompt) + turn.max_tokens for turn in turns) - most
        yield [turn for turn in turns if len(turn.prompt) <= longest]
        turns = [turn for turn in turns if len(turn.prompt) > longest]


def _generate(trainer: Any, turns: Sequence[_Turn]) -> None:
    """The stage says how long a reply may be. The trainer says how it is sampled, as its loss must agree."""
    most = max(turn.max_tokens for turn in turns)
    if trainer.use_vllm:
        trainer.vllm_generation.max_completion_length = most
    else:
        trainer.generation_config.max_new_tokens = trainer.generation_kwargs["max_new_tokens"] = most
    replies, logprobs, *_ = trainer._generate_single_turn([turn.prompt for turn in turns], None, {}, 1)
    for turn, ids, own in zip(turns, replies, logprobs or [None] * len(turns), strict=True):
        # TRL gives None for a log-probability that vLLM could not compute, and reads NaN alike.
        turn.reply.set_result((ids, own and [float("nan") if each is None else each for each in own]))
