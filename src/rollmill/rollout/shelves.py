"""A stage's cached rows. Those that ran out of context hold only until it is raised.

A cached value never changes. So a row that has lapsed is drawn again under a follow-up key, and the last row
of that chain counts. Reading a chain needs no server.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.episode import Episode
from rollmill.core.generation import Completion, Room, Wall
from rollmill.core.ids import digest
from rollmill.engines.protocol import Engine
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import open_thought, parse_reply
from rollmill.rollout.draws import WantedSample
from rollmill.rollout.replay import ReplyFile
from rollmill.store.cache import RowCache

if TYPE_CHECKING:
    from rollmill.engines.server.client import Client
    from rollmill.engines.server.gauge import Gauge

Cached = TypeVar("Cached", bound=Completion | Episode)

CHARACTERS_PER_TOKEN = 3  # few enough that a reply of `max_tokens` is rarely taken for a shorter one


def shelf_for(stage: Stage, model: Model, cache: RowCache[Any], renderer: Renderer) -> "Shelf[Any]":
    if model.path:
        return ReplayedReplies(cache, model, ReplyFile(model.path))
    if model.is_chat:
        return ChatRows(cache, model)
    if model.engine == "server":
        return ServerEpisodes(cache, model, renderer) if stage.many_turn else ServerReplies(cache, model)
    return Shelf(cache, model) if stage.many_turn else LocalReplies(cache, model)


class Shelf(Generic[Cached]):
    """Rows whose keys hold the context length already."""

    def __init__(self, cache: RowCache[Cached], model: Model) -> None:
        self.cache: RowCache[Cached] = cache
        self._model = model
        self.walls: dict[int | None, Wall] = {}  # the tightest that a row met in each context

    def look_up(self, draws: Sequence[WantedSample]) -> tuple[dict[str, Cached], dict[str, str]]:
        """By each draw's key: its latest row and, if that row may have lapsed, the key of the next."""
        rows: dict[str, Cached] = {}
        follow_ups: dict[str, str] = {}
        asked = {draw.key: draw for draw in draws}
        while found := self._get(asked):
            following = {}
            for key, row in found.items():
                draw = asked[key]
                rows[draw.key] = row
                follow_ups.pop(draw.key, None)
                if self._is_cramped(draw, row) or _acted_on_a_thought(draw, row):
                    follow_ups[draw.key] = digest(key, "redrawn")
                    following[follow_ups[draw.key]] = draw
            asked = following
        return rows, follow_ups

    def lapsed(
        self, draws: Sequence[WantedSample], rows: Mapping[str, Cached], doubted: Collection[str]
    ) -> set[str]:
        """The keys of those among `doubted` that must be drawn again. It may wait for a server."""
        return {
            draw.key
            for draw in draws
            if draw.key in doubted
            and (_acted_on_a_thought(draw, rows[draw.key]) or self._has_more_room(draw, rows[draw.key]))
        }

    async def put(self, engine: Engine, draw: WantedSample, row: Cached, follow_up: str | None) -> Cached:
        self.cache.put(follow_up or draw.key, row)
        return row

    def note_wall(self, draw: WantedSample, row: Cached) -> None:
        """Only a server's context can change unseen."""

    def _get(self, asked: Mapping[str, WantedSample]) -> Mapping[str, Cached]:
        # A greedy retry is the one row that this very job may have added.
        return self.cache.get(asked, as_first_seen=not any(draw.prompt.repeat for draw in asked.values()))

    def _is_cramped(self, draw: WantedSample, row: Cached) -> bool:
        return False

    def _has_more_room(self, draw: WantedSample, row: Cached) -> bool:
        return False


class ReplayedReplies(Shelf[Completion]):
    """Every row is in the user's file, so none is drawn or cached."""

    def __init__(self, cache: RowCache[Completion], model: Model, file: ReplyFile) -> None:
        super().__init__(cache, model)
        self._file = file

    def look_up(self, draws: Sequence[WantedSample]) -> tuple[dict[str, Completion], dict[str, str]]:
        return {draw.key: self._file.completion(draw) for draw in draws}, {}


class LocalReplies(Shelf[Completion]):
    """The config sets the context, so a cramped reply is filed under its length."""

    def look_up(self, draws: Sequence[WantedSample]) -> tuple[dict[str, Completion], dict[str, str]]:
        rows, _ = super().look_up(draws)
        others = {self._cramped_key(draw): draw for draw in draws if draw.key not in rows}
        return rows | {others[key].key: reply for key, reply in self._get(others).items()}, {}

    async def put(
        self, engine: Engine, draw: WantedSample, row: Completion, follow_up: str | None
    ) -> Completion:
        return await super().put(
            engine, draw, row, self._cramped_key(draw) if _ended_early(draw, row) else None
        )

    def _cramped_key(self, draw: WantedSample) -> str:
        return digest(draw.key, self._model.context_length)


class ServerShelf(Shelf[Cached], ABC):
    """A server's context can be raised with no change to the config, so the server is asked."""

    def __init__(self, cache: RowCache[Cached], model: Model) -> None:
        super().__init__(cache, model)
        # What the server has shown so far, which spares asking it about every row.
        self._asking, self._moved = threading.Lock(), set[int | None]()
        self._fits, self._too_long = 0, math.inf  # lengths of witnesses

    async def put(self, engine: Engine, draw: WantedSample, row: Cached, follow_up: str | None) -> Cached:
        if room := await self._room(cast("Client", engine), draw, row):
            row = replace(row, room=room)
        if not follow_up or row != self.look_up([draw])[0].get(draw.key):  # a repeat only lengthens the chain
            self.cache.put(follow_up or draw.key, row)
        return row

    def note_wall(self, draw: WantedSample, row: Cached) -> None:
        if self._is_cramped(draw, row):
            wall = self._wall(draw, row)
            if len(wall.witness) <= len(self.walls.get(wall.context_length, wall).witness):
                self.walls[wall.context_length] = wall

    @cached_property
    def _gauge(self) -> "Gauge":
        from rollmill.engines.server.gauge import Gauge

        return Gauge(self._model)

    def _is_cramped(self, draw: WantedSample, row: Cached) -> bool:
        return row.room.cramped if row.room else self._looks_cramped(draw, row)

    def _has_more_room(self, draw: WantedSample, row: Cached) -> bool:
        with self._asking:
            gauge, wall = self._gauge, self._wall(draw, row)
            # To ask for a refused row again costs no more than to ask whether there is room for it.
            just_ask = gauge.declared_growth(wall) is None and self._is_empty(row)
            if gauge.is_up and not just_ask and wall.context_length not in self._moved:
                if len(wall.witness) < self._too_long and gauge.has_moved(wall):
                    self._moved.add(wall.context_length)
                elif gauge.declared_growth(wall) is None:
                    self._too_long = min(self._too_long, len(wall.witness))
            return gauge.is_up and (just_ask or wall.context_length in self._moved)

    def _wall(self, draw: WantedSample, row: Cached) -> Wall:
        return Wall(row.room.context_length if row.room else None, self._witness(draw, row))

    async def _room(self, client: "Client", draw: WantedSample, row: Cached) -> Room | None:
        if not self._looks_cramped(draw, row):
            return None
        if client.context_length or self._is_empty(row):
            return Room(True, client.context_length)
        witness = self._witness(draw, row)
        if len(witness) > self._fits and await client.takes(witness):
            self._fits = max(self._fits, len(witness))
        return Room(len(witness) > self._fits)  # else the server caps its replies

    @abstractmethod
    def _looks_cramped(self, draw: WantedSample, row: Cached) -> bool: ...

    @abstractmethod
    def _is_empty(self, row: Cached) -> bool: ...

    @abstractmethod
    def _witness(self, draw: WantedSample, row: Cached) -> str | list[int]:
        """A prompt that does not fit the context which cramped the row."""


class ServerReplies(ServerShelf[Completion]):
    async def _room(self, client: "Client", draw: WantedSample, row: Completion) -> Room | None:
        limit = client.context_length
        if row.finish_reason == "length" and row.token_ids is None and row.prompt_tokens and limit:
            return Room(row.prompt_tokens + draw.sampling.max_tokens >= limit, limit)
        return await super()._room(client, draw, row)

    def _looks_cramped(self, draw: WantedSample, row: Completion) -> bool:
        if row.finish_reason == "length" and row.token_ids is None:
            return len(row.text) < CHARACTERS_PER_TOKEN * draw.sampling.max_tokens
        return _ended_early(draw, row) or self._is_empty(row)

    def _is_empty(self, row: Completion) -> bool:
        """The client asks again for a reply of no tokens, but older caches hold some."""
        return row.finish_reason == "context" or (not row.text and row.token_ids == [])

    def _witness(self, draw: WantedSample, row: Completion) -> str:
        return draw.prompt.text + ("" if self._is_empty(row) else _padded(row.text))


class ServerEpisodes(ServerShelf[Episode]):
    def __init__(self, cache: RowCache[Episode], model: Model, renderer: Renderer) -> None:
        super().__init__(cache, model)
        self._renderer = renderer

    def _looks_cramped(self, draw: WantedSample, row: Episode) -> bool:
        return row.stop_reason == "context"

    def _is_empty(self, row: Episode) -> bool:
        return not row.segments

    def _witness(self, draw: WantedSample, row: Episode) -> list[int]:
        if self._is_empty(row):
            return self._renderer.encode(draw.prompt.text)
        unanswered = "" if row.turns[-1].role == "assistant" else row.turns[-1].content
        return row.segments[-1].token_ids + self._renderer.encode(_padded(unanswered))


class ChatRows(ServerShelf[Completion | Episode]):
    """A probe would be paid for, so only the context that the server declares is believed."""

    async def _room(self, client: "Client", draw: WantedSample, row: Completion | Episode) -> Room | None:
        limit = client.context_length
        if isinstance(row, Completion) and row.finish_reason == "length" and row.prompt_tokens and limit:
            return Room(row.prompt_tokens + draw.sampling.max_tokens >= limit, limit)
        return Room(True, limit) if self._looks_cramped(draw, row) else None

    def _looks_cramped(self, draw: WantedSample, row: Completion | Episode) -> bool:
        return (row.stop_reason if isinstance(row, Episode) else row.finish_reason) == "context"

    def _is_empty(self, row: Completion | Episode) -> bool:
        return not row.turns if isinstance(row, Episode) else row.finish_reason == "context"

    def _witness(self, draw: WantedSample, row: Completion | Episode) -> str:
        return ""


def _ended_early(draw: WantedSample, reply: Completion) -> bool:
    if reply.finish_reason == "length" and reply.token_ids is not None:
        return len(reply.token_ids) < draw.sampling.max_tokens
    return reply.finish_reason == "context"


def _padded(text: str) -> str:
    """Makes up for a turn's marks, and for text that is encoded in fewer tokens than were sampled."""
    return text + " and" * (16 + len(text) // 400)


def _acted_on_a_thought(draw: WantedSample, row: Completion | Episode) -> bool:
    """Releases before 0.3 ran what a model only mused about. Such an episode is no sample of the model."""
    if not isinstance(row, Episode):
        return False
    opened_by, acted = open_thought(draw.prompt.text), (turn for turn in row.turns if turn.action)
    return any(not parse_reply(turn.content, opened_by).content.strip() for turn in acted)
