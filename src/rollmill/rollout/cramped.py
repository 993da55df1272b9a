"""A stage's cached rows, of which those that ran out of context hold only until it is raised.

A cached value never changes. So a row that a server's context cramped is drawn again under a follow-up key,
and the last row of that chain counts. Reading a chain needs no server.
"""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from rollmill.core.config.models import Model
from rollmill.core.episode import Episode
from rollmill.core.generation import Completion, Room, Wall
from rollmill.core.ids import digest
from rollmill.engines.protocol import Engine
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import Draw
from rollmill.store.cache import RowCache

if TYPE_CHECKING:
    from rollmill.engines.server.client import Client

Row = TypeVar("Row", bound=Completion | Episode)

CHARACTERS_PER_TOKEN = 3  # few enough that a reply of `max_tokens` is rarely taken for a shorter one


class Rows(Generic[Row]):
    """Rows whose keys hold the context length already."""

    def __init__(self, cache: RowCache[Row]) -> None:
        self._cache = cache
        self.walls: list[Wall] = []  # that the rows of the latest `get` met, the tightest of each context

    def get(self, draws: Sequence[Draw]) -> Mapping[str, Row]:
        return self._cache.get([draw.key for draw in draws])

    def missing(self, draws: Sequence[Draw]) -> list[Draw]:
        stored = self.get(draws)
        return [draw for draw in draws if draw.key not in stored]

    async def put(self, engine: Engine, draw: Draw, row: Row) -> None:
        self._cache.put(draw.key, row)


class LocalReplies(Rows[Completion]):
    """The config sets the context, so a cramped reply is filed under its length."""

    def __init__(self, cache: RowCache[Completion], model: Model) -> None:
        super().__init__(cache)
        self._context_length = model.context_length

    def get(self, draws: Sequence[Draw]) -> Mapping[str, Completion]:
        stored = super().get(draws)
        others = {self._cramped_key(draw): draw.key for draw in draws if draw.key not in stored}
        return _overlaid({others[key]: reply for key, reply in self._cache.get(others).items()}, stored)

    async def put(self, engine: Engine, draw: Draw, row: Completion) -> None:
        self._cache.put(self._cramped_key(draw) if _ended_early(draw, row) else draw.key, row)

    def _cramped_key(self, draw: Draw) -> str:
        return digest(draw.key, self._context_length)


class ServerRows(Rows[Row], ABC):
    """A server's context can be raised with no change to the config, so the server is asked."""

    def __init__(self, cache: RowCache[Row], model: Model) -> None:
        super().__init__(cache)
        self._model = model
        self._cramped: dict[str, tuple[str, Row]] = {}  # by a draw's key: the follow-up key, and the row

    def get(self, draws: Sequence[Draw]) -> Mapping[str, Row]:
        by_key = {draw.key: draw for draw in draws}
        first = found = self._cache.get(by_key)
        origins = {key: key for key in first}
        redrawn: dict[str, Row] = {}
        self._cramped = {}
        while origins:
            following = {}
            for key, origin in origins.items():
                row = found[key]
                if key != origin:
                    redrawn[origin] = row
                    del self._cramped[origin]
                if row.room.cramped if row.room else self._looks_cramped(by_key[origin], row):
                    self._cramped[origin] = (follow_up := digest(key, "redrawn"), row)
                    following[follow_up] = origin
            found = self._cache.get(following)
            origins = {key: following[key] for key in found}
        tightest: dict[int | None, Wall] = {}
        for key, (_, row) in self._cramped.items():
            wall = Wall(_context_length(row), self._witness(by_key[key], row))
            if len(wall.witness) <= len(tightest.get(wall.context_length, wall).witness):
                tightest[wall.context_length] = wall
        self.walls = list(tightest.values())
        return _overlaid(redrawn, first)

    def missing(self, draws: Sequence[Draw]) -> list[Draw]:
        stored = self.get(draws)
        outgrown = self._outgrown() if self._cramped else set()
        return [draw for draw in draws if draw.key not in stored or draw.key in outgrown]

    async def put(self, engine: Engine, draw: Draw, row: Row) -> None:
        row = replace(row, room=await self._room(cast("Client", engine), draw, row))
        key, before = self._cramped.get(draw.key, (draw.key, None))
        if row != before:
            self._cache.put(key, row)

    def _outgrown(self) -> set[str]:
        from rollmill.engines.server.gauge import Gauge

        gauge, outgrown = Gauge(self._model), set[str]()
        for wall in self.walls if gauge.is_up else ():
            rows = {
                k: row for k, (_, row) in self._cramped.items() if _context_length(row) == wall.context_length
            }
            # To ask for a refused row again costs no more than to ask whether there is room for it.
            just_ask = gauge.declared_growth(wall) is None and all(map(self._is_empty, rows.values()))
            if just_ask or gauge.has_moved(wall):
                outgrown |= rows.keys()
        return outgrown

    async def _room(self, client: "Client", draw: Draw, row: Row) -> Room | None:
        if not self._looks_cramped(draw, row):
            return None
        if client.context_length or self._is_empty(row):
            return Room(True, client.context_length)
        return Room(not await client.takes(self._witness(draw, row)))  # else it caps its replies

    @abstractmethod
    def _looks_cramped(self, draw: Draw, row: Row) -> bool: ...

    @abstractmethod
    def _is_empty(self, row: Row) -> bool: ...

    @abstractmethod
    def _witness(self, draw: Draw, row: Row) -> str | list[int]:
        """A prompt that does not fit the context which cramped the row."""


class ServerReplies(ServerRows[Completion]):
    async def _room(self, client: "Client", draw: Draw, row: Completion) -> Room | None:
        limit = client.context_length
        if row.finish_reason == "length" and row.token_ids is None and row.prompt_tokens and limit:
            return Room(row.prompt_tokens + draw.sampling.max_tokens >= limit, limit)
        return await super()._room(client, draw, row)

    def _looks_cramped(self, draw: Draw, row: Completion) -> bool:
        if row.finish_reason == "length" and row.token_ids is None:
            return len(row.text) < CHARACTERS_PER_TOKEN * draw.sampling.max_tokens
        return _ended_early(draw, row) or self._is_empty(row)

    def _is_empty(self, row: Completion) -> bool:
        """The client asks again for a reply of no tokens, but older caches hold some."""
        return row.finish_reason == "context" or (not row.text and row.token_ids == [])

    def _witness(self, draw: Draw, row: Completion) -> str:
        return draw.prompt.text + ("" if self._is_empty(row) else _padded(row.text))


class ServerEpisodes(ServerRows[Episode]):
    def __init__(self, cache: RowCache[Episode], model: Model, renderer: Renderer) -> None:
        super().__init__(cache, model)
        self._renderer = renderer

    def _looks_cramped(self, draw: Draw, row: Episode) -> bool:
        return row.stop_reason == "context"

    def _is_empty(self, row: Episode) -> bool:
        return not row.segments

    def _witness(self, draw: Draw, row: Episode) -> list[int]:
        if self._is_empty(row):
            return self._renderer.encode(draw.prompt.text)
        unanswered = "" if row.turns[-1].role == "assistant" else row.turns[-1].content
        return row.segments[-1].token_ids + self._renderer.encode(_padded(unanswered))


def _ended_early(draw: Draw, reply: Completion) -> bool:
    if reply.finish_reason == "length" and reply.token_ids is not None:
        return len(reply.token_ids) < draw.sampling.max_tokens
    return reply.finish_reason == "context"


def _padded(text: str) -> str:
    """Makes up for a turn's marks, and for text that is encoded in fewer tokens than were sampled."""
    return text + " and" * (16 + len(text) // 400)


def _context_length(row: Completion | Episode) -> int | None:
    return row.room.context_length if row.room else None


def _overlaid(top: dict[str, Row], base: Mapping[str, Row]) -> Mapping[str, Row]:
    return ChainMap(top, base)  # type: ignore[arg-type]
