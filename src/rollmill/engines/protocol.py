"""What the tree needs of an engine."""

from typing import Protocol

from rollmill.core.generation import Completion, Request


class Engine(Protocol):
    concurrency: int  # requests that a caller should keep in flight; any more wait their turn

    async def complete(self, request: Request) -> list[Completion]:
        """Exactly `request.n` completions, or an `InfrastructureError`."""
