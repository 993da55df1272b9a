"""`self.ask`, by which a score or a session reaches a configured model, such as a judge or a simulated user.

Whoever runs the user's code says who answers, so neither an environment nor a session holds an engine.
"""

import asyncio
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import msgspec

from rollmill.core.generation import Sampling
from rollmill.core.ids import digest

Value = TypeVar("Value")

DRAWS = 4  # of one reply, before the task is faulty


@dataclass(frozen=True, slots=True)
class Ask:
    model: str
    messages: list[dict[str, Any]]
    sampling: Sampling
    repeat: int = 0  # how often this score or episode has sampled the same before
    redraw: int = 0  # how many replies to it could not be read

    @property
    def key(self) -> str:
        return digest(self.model, self.messages, self.sampling, self.repeat)


class Models(Protocol):
    """The models that a job's environments may ask."""

    def identity(self, name: str) -> str:
        """Changes with anything that could change its replies."""

    async def answer(self, ask: Ask, task_id: str) -> str:
        """The content of a whole reply, or an `AskError`."""

    def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        """For any thread but that of the engines' event loop, on which the work is done."""


_asker: ContextVar[tuple[Callable[[Ask], Awaitable[str]], Sequence[str] | None, Counter[str]]]
_asker = ContextVar("asker")


@contextmanager
def asking(answer: Callable[[Ask], Awaitable[str]], models: Sequence[str] | None = None) -> Iterator[None]:
    """Within one score or one episode, `answer` gets the asks. `models` are those that may be named."""
    token = _asker.set((answer, models, Counter()))
    try:
        yield
    finally:
        _asker.reset(token)


class Asks:
    def ask(
        self,
        model: str,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        max_tokens: int = 1024,
        stop: str | Sequence[str] = (),
    ) -> Coroutine[Any, Any, str]:
        """Await it for the model's reply to a text or to messages, without its reasoning."""
        # Not `async def`, so that a plain `score` hears what is wrong, and not that it has a coroutine.
        if (asker := _asker.get(None)) is None:
            raise RuntimeError(
                f"`ask` must be awaited in `async def score` or in an episode, and the environment needs "
                f"`models = ({model!r},)`."
            )
        answer, models, sampled = asker
        if models is not None and model not in models:
            raise ValueError(f"`ask` names {model!r:.60}, which is not among the environment's `models`.")
        if not (temperature >= 0 and 0 < top_p <= 1 and top_k >= 0 and max_tokens >= 1):
            raise ValueError("`ask` needs temperature >= 0, 0 < top_p <= 1, top_k >= 0 and max_tokens >= 1.")
        sampling = Sampling(
            temperature=float(temperature),
            top_p=float(top_p),
            top_k=int(top_k),
            max_tokens=int(max_tokens),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
        )
        ask = Ask(model, _messages(prompt), sampling)
        repeat = sampled[ask.key]
        sampled[ask.key] += temperature > 0

        async def reply() -> str:
            return await answer(replace(ask, repeat=repeat))

        return reply()


def _messages(prompt: object) -> list[dict[str, Any]]:
    """A copy, since the caller may go on to extend its list."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (
        isinstance(given, Sequence)
        and given
        and all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in given)
    ):
        raise TypeError(f"`ask` takes a text, or messages with `role` and `content`, not {prompt!r:.80}.")
    return [
        {
            key: value.encode(errors="replace").decode()
            if isinstance(value, str)
            else msgspec.to_builtins(value)
            for key, value in each.items()
        }
        for each in given
    ]


@functools.cache
def scoring_loop() -> asyncio.AbstractEventLoop:
    """A worker has one for all its scores, so that they can share a client."""
    return asyncio.new_event_loop()
