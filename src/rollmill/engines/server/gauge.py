"""Whether a server's context has grown since it stopped a row."""

import asyncio
from contextlib import aclosing
from functools import cached_property

from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError
from rollmill.core.generation import Wall
from rollmill.engines.server.client import Client, client_for

PATIENCE_S = 10.0


class Gauge:
    """Asks briefly and never fails: a server that does not answer has no more room."""

    def __init__(self, model: Model) -> None:
        self._model = model.model_copy(update={"timeout_s": PATIENCE_S})

    @property
    def is_up(self) -> bool:
        return self._surveyed is not None

    def declared_growth(self, wall: Wall) -> bool | None:
        """None unless the server has stated its context both then and now."""
        now = self._surveyed.context_length if self._surveyed else None
        return now > wall.context_length if now and wall.context_length else None

    def has_moved(self, wall: Wall) -> bool:
        async def ask() -> bool:
            async with aclosing(client_for(self._model)) as client:
                return bool(await client.takes(wall.witness))

        if (grown := self.declared_growth(wall)) is not None:
            return grown
        # A chat API would charge for the question.
        return not self._model.is_chat and self.is_up and asyncio.run(ask())

    @cached_property
    def _surveyed(self) -> Client | None:
        async def survey() -> Client | None:
            async with aclosing(client_for(self._model)) as client:
                return client if len(await client.survey()) < len(self._model.urls) else None

        try:
            return asyncio.run(survey())
        except ConfigError:  # no API key, which reading results does not need
            return None
