"""A trainer's policy, as the engine of the stage that is trained."""

import asyncio
import bisect
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.generation import Completion, FinishReason, ModelFiles, Request, Sampling
from rollmill.engines.checkpoints import declared_context, saved_stop_ids
from rollmill.engines.pool import EnginePool, SharedEngine
from rollmill.engines.protocol import Engine
from rollmill.prompts.renderer import Renderer
from rollmill.store.cache import RowCache
from rollmill.training.weights import stop_ids

# From a prompt's ids to one reply's ids, with the token that ends it, and their log-probabilities.
Policy = Callable[[list[int], Sampling], Awaitable[tuple[Sequence[int], Sequence[float] | None]]]

FINGERPRINT = "policy"
CONCURRENCY = 256  # the trainer does its own queueing
UNLIMITED = 1 << 30


class PolicyError(InfrastructureError):
    """Carries the policy's own exception past the code that would blame an environment for it."""


@dataclass(eq=False)
class Caller:
    """Whose policy a group is sampled from."""

    policy: Policy
    loop: asyncio.AbstractEventLoop  # on which the policy runs
    most_tokens: int  # in a sequence, besides the model's own limit


CALLER = ContextVar[Caller]("caller")


def end_ids(renderer: Renderer) -> list[int]:
    """The tokens with which the model ends a reply."""
    declared, eos = saved_stop_ids(renderer.files.folder), renderer.files.special_id("eos_token")
    return stop_ids(declared if eos is None else [*declared, eos], renderer)


class PolicyEngine(SharedEngine):
    """One for all groups, so that they share the bound on open episodes. Each sets its own `CALLER`."""

    concurrency = CONCURRENCY

    def __init__(self, pool: EnginePool, model: Model, renderer: Renderer) -> None:
        folder = renderer.files.folder
        declared = declared_context(folder) if (folder / "config.json").exists() else None
        self._context = model.context_length or declared or UNLIMITED
        # Whatever engine the config names is never asked, not even for its context length.
        local = model.model_copy(update={"engine": "transformers"})
        super().__init__(
            pool, local, ModelFiles(folder=str(folder), fingerprint=FINGERPRINT), Path(), "", None
        )
        self._renderer = renderer
        self._ends = end_ids(renderer)

    async def open(self) -> Engine:
        return self

    async def complete(self, request: Request) -> list[Completion]:
        prompt = self._renderer.encode(request.prompt) if isinstance(request.prompt, str) else request.prompt
        room = min(self._context, CALLER.get().most_tokens) - len(prompt)
        if room <= 0:
            return [Completion(text="", finish_reason="context", prompt_tokens=len(prompt))] * request.n
        sampling = replace(request.sampling, max_tokens=min(request.sampling.max_tokens, room))
        return await asyncio.gather(*(self._reply(prompt, sampling) for _ in range(request.n)))

    async def _reply(self, prompt: list[int], sampling: Sampling) -> Completion:
        caller = CALLER.get()

        async def ask() -> tuple[list[int], list[float] | None]:
            ids, logprobs = await caller.policy(list(prompt), sampling)
            return list(map(int, ids)), None if logprobs is None else list(map(float, logprobs))

        try:
            ids, logprobs = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(), caller.loop))
        except Exception as error:
            raise PolicyError from error
        if logprobs is not None and len(logprobs) != len(ids):
            raise PolicyError from InputError(
                f"The policy gave {len(ids):,} tokens and {len(logprobs):,} log-probabilities."
            )
        length, text, reason = self._ending(ids[: sampling.max_tokens], sampling.stop)
        if reason == "length" and length < sampling.max_tokens:  # it would score zero for the policy's fault
            raise PolicyError from InputError(
                f"The policy stopped after {length:,} tokens, with no end-of-turn token or stop string. "
                f"Return the token that ends a reply too, and allow it {sampling.max_tokens:,} tokens."
            )
        return Completion(
            text=text,
            finish_reason=reason,
            token_ids=ids[:length],
            logprobs=logprobs and logprobs[:length],
            prompt_tokens=len(prompt),
        )

    def _ending(self, ids: list[int], stops: Sequence[str]) -> tuple[int, str, FinishReason]:
        """A policy may write on past a reply's end, and what follows must earn neither credit nor blame."""
        decode = self._renderer.decode
        end = next((at for at, token in enumerate(ids) if token in self._ends), len(ids))
        text = decode(ids[:end])
        if found := [text.index(stop) for stop in stops if stop in text]:
            length = bisect.bisect_left(
                range(end), True, key=lambda count: any(stop in decode(ids[:count]) for stop in stops)
            )
            return length, text[: min(found)], "stop"
        return (end + 1, text, "stop") if end < len(ids) else (end, text, "length")


class NoCache(RowCache[Any]):
    """For the policy's samples, since its weights change with every step."""

    def __init__(self) -> None:
        pass

    def get(self, keys: Collection[str]) -> Mapping[str, Any]:
        return {}

    def put(self, key: str, value: Any) -> None:
        pass

    def label(self, text: str) -> None:
        pass
