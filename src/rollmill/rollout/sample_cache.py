"""A stage's cached samples: the key of each, and whether the row under it still holds.

A row that the context cut short stores the context length under which it was drawn, and is stale once the
model's is known to be larger. A cached value never changes, so a stale row is drawn again under a follow-up
key, and the last row of that chain counts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.generation import Completion, Episode
from rollmill.core.ids import digest
from rollmill.core.records import Prompt
from rollmill.core.task import Task
from rollmill.engines.pool import known_context_length
from rollmill.environments.base import Environment, defines
from rollmill.environments.episode_code import episode_code
from rollmill.environments.toolbox import other_files, tools_of
from rollmill.prompts.conversation import reader_for, was_misread
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import open_thought, parse_reply
from rollmill.prompts.tools import tool_names
from rollmill.rollout.draws import WantedSample, draws_of
from rollmill.store import legacy
from rollmill.store.cache import RowCache

Row = Completion | Episode

CHARACTERS_PER_TOKEN = 3  # few enough that a reply of `max_tokens` is rarely taken for a shorter one


class SampleCache:
    """It needs no engine, and asks a server for its context length only when it meets a truncated row."""

    def __init__(
        self,
        config: Config,
        stage: Stage,
        model: Model,
        fingerprint: str,
        renderer: Renderer,
        environment: Environment,
        rows: RowCache[Any],
        identity: Callable[[str], str],
    ) -> None:
        """`identity` is of a model that the environment asks."""
        self.rows, self._identity = rows, identity
        self.context_limit: int | None = None  # the shortest context that truncated a row in use
        self._seed, self._stage, self._model, self._fingerprint = config.seed, stage, model, fingerprint
        self._renderer, self._environment = renderer, environment
        self._stale: dict[str, tuple[str, Row | None]] = {}  # the follow-up key, and the row if it is empty
        if stage.many_turn:
            limits = (stage.turn_limit, stage.max_episode_tokens, float(stage.max_episode_s))
            self._limits = [
                digest(*limits, length, environment.episode_settings())
                for length in (None, *legacy.former_context_lengths(model))
            ]
            self._code = environment.setup.code
            self._code_digest = self._code and episode_code(environment, self._code)
            self._may_step = self._code and defines(environment, "session") and self._code.mentions("step")

    def draws(self, task: Task, prompts: Sequence[Prompt]) -> list[WantedSample]:
        draws = draws_of(
            prompts, self._stage, stops=self._renderer.stop, model=self._fingerprint, seed=self._seed
        )
        if not self._stage.many_turn:
            return list(draws)
        worlds = self._worlds(task, has_tools=any(prompt.tools for prompt in prompts))
        keyed = []
        for draw in draws:
            key, *former = (digest(draw.key, world, limits) for world in worlds for limits in self._limits)
            keyed.append(replace(draw, key=key, former_keys=tuple(former)))
        return keyed

    def find(self, draws: Sequence[WantedSample]) -> dict[str, Row]:
        """The rows that hold, by their draws' keys."""
        latest = self._latest({draw.key: draw for draw in draws})
        former = {key: draw for draw in draws if draw.key not in latest for key in self._former_keys(draw)}
        for key, (_, row) in self._latest(former).items():
            # As a copy, it outlasts a change to whatever else its former key held.
            copy = self._stamped(row) if self._model.loads_weights else row
            self.rows.put(key, copy)
            latest[key] = key, copy
        found = {}
        for draw in (each for each in draws if each.key in latest):
            key, row = latest[draw.key]
            if self._is_stale(draw, row):
                self._stale[draw.key] = _follow_up(key), row if _is_empty(row) else None
            else:
                found[draw.key] = self._in_use(draw, row)
        return found

    def put(self, draw: WantedSample, row: Row) -> None:
        row = self._in_use(draw, self._stamped(row))
        key, before = self._stale.pop(draw.key, (draw.key, None))
        if row != before:  # the same refusal again would only lengthen the chain
            self.rows.put(key, row)

    def _worlds(self, task: Task, *, has_tools: bool) -> list[str | None]:
        """A digest of all that shapes an episode's observations, and then the one that 0.4 took for it."""
        if not (code := self._code) or not (has_tools or defines(self._environment, "session")):
            # A built-in environment's episode depends only on its prompt and its database or repository.
            return [digest(task.content_digest, None, None, []) if has_tools else task.content_digest]
        libraries = other_files(tools_of(self._environment, task), code.sources) if has_tools else None
        world = digest(task.content_digest, task.inputs_json, task.target_json, self._code_digest, libraries)
        if has_tools and self._may_step:  # under the plain digest lie episodes that skipped `step`
            return [digest(world, "step")]
        if has_tools or task.content_digest:
            return [world]
        return [world, legacy.former_session_world(task, code.place, code.digest, code.options)]

    def _former_keys(self, draw: WantedSample) -> Sequence[str]:
        return draw.former_keys if self._stage.many_turn else legacy.former_reply_keys(draw.key, self._model)

    def _latest(self, asked: Mapping[str, WantedSample]) -> dict[str, tuple[str, Row]]:
        """By each draw's own key: the key and the row at the end of the chain that starts at `asked`."""
        latest = {}
        while asked:
            following = {}
            for key, row in self.rows.get(asked).items():
                latest[asked[key].key] = key, row
                if _ran_out(row) or self._is_no_sample(asked[key], row):
                    following[_follow_up(key)] = asked[key]
            asked = following
        return latest

    @cached_property
    def _known_length(self) -> int | None:
        return known_context_length(self._model)

    def _stamped(self, row: Row) -> Row:
        return replace(row, context_length=self._known_length or 0) if _ran_out(row) else row

    def _is_stale(self, draw: WantedSample, row: Row) -> bool:
        if self._is_no_sample(draw, row):
            return True
        if (length := self._truncated_by(draw, row)) is None or self._known_length is None:
            return False
        # Where nothing states the length, a refused prompt is sent again, which is free while it is refused.
        return self._known_length > length if self._known_length else _is_empty(row)

    def _is_no_sample(self, draw: WantedSample, row: Row) -> bool:
        for name, identity in (row.asked or {}).items() if isinstance(row, Episode) else ():
            if name not in self._environment.models or identity != self._identity(name):
                return True  # only an episode that asked a model depends on it
        if isinstance(row, Episode) and draw.prompt.tools:
            reader = reader_for(self._renderer, tool_names(draw.prompt.tool_specs))
            if was_misread(row.turns, open_thought(draw.prompt.text), reader):
                return True
            if legacy.ends_a_turn_twice(row, self._renderer.decode):
                return True
        return legacy.is_no_sample(
            row, lambda said: parse_reply(said, open_thought(draw.prompt.text)).content
        )

    def _in_use(self, draw: WantedSample, row: Row) -> Row:
        if (length := self._truncated_by(draw, row)) is not None:
            self.context_limit = length if self.context_limit is None else min(self.context_limit, length)
        return row

    def _truncated_by(self, draw: WantedSample, row: Row) -> int | None:
        """The length of the context that cut the row short, if one did. It is 0 where it was not known."""
        if not _ran_out(row):
            return None
        length = row.context_length
        if length is None and (length := legacy.context_length_of(row, self._model)) is None:
            return None
        if isinstance(row, Episode) or row.finish_reason == "context":
            return length
        allowed = draw.sampling.max_tokens
        if length and row.prompt_tokens and row.prompt_tokens + allowed <= length:
            return None  # it met `max_tokens`, or a cap of the server's own
        if row.token_ids is not None:
            return length if len(row.token_ids) < allowed else None
        looks_short = row.completion_tokens is None and len(row.text) < CHARACTERS_PER_TOKEN * allowed
        return length if (length and row.prompt_tokens) or looks_short else None


def _follow_up(key: str) -> str:
    return digest(key, "redrawn")


def _ran_out(row: Row) -> bool:
    """Of tokens, whether or not the context was the cause."""
    return (
        row.stop_reason == "context"
        if isinstance(row, Episode)
        else row.finish_reason in ("context", "length")
    )


def _is_empty(row: Row) -> bool:
    return not row.turns if isinstance(row, Episode) else row.finish_reason == "context"
