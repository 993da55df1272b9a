"""What the tree needs of an engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from rollmill.core.generation import Completion, Request


@dataclass(frozen=True)
class Storage:
    """The folders in which an engine that is paid for keeps what it bought, and its account."""

    cache: Path
    spending: Path


class Engine(Protocol):
    concurrency: int  # requests that a caller should keep in flight; any more wait their turn

    async def complete(self, request: Request) -> list[Completion]:
        """Exactly `request.n` completions, or an `InfrastructureError`."""


@runtime_checkable
class Tokenizing(Protocol):
    """An engine with a tokenizer of its own, which is checked against the renderer before sampling."""

    async def tokenize(self, body: dict[str, Any]) -> list[int] | None:
        """vLLM's `/tokenize`. None where the server has no such route."""
