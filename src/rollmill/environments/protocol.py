"""What the tree needs of an environment."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from rollmill.core.records import Status
from rollmill.core.task import Task


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """One graded answer. Models may see `feedback`, `error` and `preview`, so none depends on the target."""

    status: Status
    reward: float
    correct: bool
    feedback: str
    error: str | None = None
    preview: str | None = None
    result_digest: str | None = None  # equal for answers that count as one in a vote
    rule: str
    sqlite_version: str | None = None
    flags: tuple[str, ...] = ()  # reasons to doubt the answer, whatever its reward


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    action: str | None  # what the reply asked to run
    observation: str | None  # None once the agent has submitted
    seconds: float = field(default=0.0, compare=False)  # of the action itself, without any wait for its turn


class Session(Protocol):
    """One episode's private state."""

    async def step(self, reply: str) -> Step: ...

    async def answer(self) -> str | None:
        """What the episode has produced so far."""


class Environment(Protocol):
    """Bad answers score zero. A failure of the environment itself raises."""

    def audit(self, tasks: Sequence[Task]) -> list[Task]:
        """The same tasks in order, with `content_digest`, `excluded` and `flags` filled in."""

    def extract(self, reply: str) -> str | None:
        """The answer in a one-turn reply, which has no reasoning."""

    def extract_revision(self, reply: str) -> str | None:
        """The same, for a stage that has an answer above it."""

    def grade(self, attempts: Sequence[tuple[Task, str | None]]) -> list[Outcome]:
        """One outcome for each task and answer, in order, computed in parallel."""

    def session(self, task: Task) -> AbstractAsyncContextManager[Session]: ...

    def episode_settings(self) -> object:
        """Whatever shapes observations, for an episode's cache key."""

    def close(self) -> None: ...
