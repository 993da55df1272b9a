"""Gives a stage's prompts their samples: from the cache, else from the engine."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.episode import Episode
from rollmill.core.generation import Completion, Request
from rollmill.core.ids import digest
from rollmill.core.progress import share_reply
from rollmill.core.records import Prompt, Sample
from rollmill.core.task import Task
from rollmill.engines.pool import SharedEngine
from rollmill.engines.protocol import Engine, Tokenizing
from rollmill.environments.base import Environment, Session, defines
from rollmill.environments.blame import blaming
from rollmill.environments.episode_code import episode_code
from rollmill.environments.toolbox import Tool, Toolbox, other_files
from rollmill.prompts.parity.server import check_server
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import WantedSample, draws_of
from rollmill.rollout.episode import play
from rollmill.rollout.shelves import Shelf, shelf_for
from rollmill.rollout.transcript import Transcript
from rollmill.rollout.tree import TaskTree
from rollmill.store.cache import RowCache

SPARE_EPISODES, MOST_EPISODES = 32, 256
PARITY_PROMPTS = 3


def stage_cache(config: Config, stage: Stage, fingerprint: str) -> RowCache[Any]:
    kind, row = ("episodes", Episode) if stage.many_turn else ("samples", Completion)
    return RowCache(config.cache_folder, kind, fingerprint, row)


class Sampler:
    """A single reply is an episode of one turn, but one request can draw several of those."""

    def __init__(
        self,
        config: Config,
        stage: Stage,
        renderer: Renderer,
        environment: Environment,
        engine: SharedEngine,
        cache: RowCache[Any],
    ) -> None:
        self._seed, self._stage, self._renderer = config.seed, stage, renderer
        self._environment, self._engine, self._fingerprint = environment, engine, engine.files.fingerprint
        self.shelf: Shelf[Any] = shelf_for(stage, engine.model, cache, renderer)
        self._timeout_s = config.grading.timeout_s
        self.counts = Counter[str]()  # of rows `reused` and `new`, and of the new ones `drawn` so far
        self._started: asyncio.Task[tuple[Engine, asyncio.Semaphore]] | None = None
        self._episodes_wanted = self._most_episodes = 0
        if stage.many_turn:
            limits = (stage.turn_limit, stage.max_episode_tokens, float(stage.max_episode_s))
            self._limits = digest(*limits, engine.model.context_length, environment.episode_settings())
            self._code = environment.setup.code
            self._code_digest = self._code and episode_code(environment, self._code)

    @property
    def is_backlogged(self) -> bool:
        return self._engine.is_backlogged or self._episodes_wanted > self._most_episodes

    def draws(self, task: Task, prompts: Sequence[Prompt]) -> list[WantedSample]:
        draws = draws_of(
            prompts, self._stage, stops=self._renderer.stop, model=self._fingerprint, seed=self._seed
        )
        if self._stage.many_turn:
            return self._episode_draws(task, list(draws), has_tools=any(prompt.tools for prompt in prompts))
        if self._engine.model.engine == "replay":
            return [replace(draw, key=task.reply_keys[draw.index]) for draw in draws]
        return list(draws)

    async def fill(self, tree: TaskTree, prompts: Sequence[Prompt]) -> list[Sample]:
        """Adds the samples that the tree lacks, and returns them without their tokens."""
        wanted = {draw.sample_id: draw for draw in self.draws(tree.task, prompts)}
        draws = [draw for sample_id, draw in wanted.items() if sample_id not in tree.samples]
        alike: dict[str, list[WantedSample]] = {}  # at temperature 0, every index is one row
        for draw in draws:
            alike.setdefault(draw.key, []).append(draw)

        def keep(draw: WantedSample, row: Completion | Episode) -> None:
            self.shelf.note_wall(draw, row)
            for each in alike[draw.key]:
                tree.add_sample(self._sample_of(each, row))

        async def draw_anew(batch: list[WantedSample], follow_ups: dict[str, str]) -> None:
            for draw, row in zip(
                batch, await self._compute(tree.task, batch, prompts, follow_ups), strict=True
            ):
                keep(draw, row)
                self.counts["tokens"] += tree.samples[draw.sample_id].completion_tokens or 0

        async with asyncio.TaskGroup() as group:
            for part in self._parts([first for first, *_ in alike.values()]):
                rows, follow_ups = self.shelf.look_up(part)
                lapsed = (
                    await asyncio.to_thread(self.shelf.lapsed, part, rows, follow_ups) if follow_ups else ()
                )
                missing = [draw for draw in part if draw.key not in rows or draw.key in lapsed]
                self.counts.update(reused=len(part) - len(missing), new=len(missing))
                for draw in part:
                    if (row := rows.pop(draw.key, None)) and draw.key not in lapsed:
                        keep(draw, row)
                for batch in _runs(missing):
                    self._count_wanted(1)
                    group.create_task(draw_anew(batch, follow_ups))
        return [tree.samples[draw.sample_id] for draw in draws]

    def cached(self, draws: Sequence[WantedSample]) -> Iterator[tuple[WantedSample, Sample | None]]:
        """Each draw with its sample, without tokens, if the cache has one that holds. It starts no engine."""
        for part in self._parts(draws):
            rows, follow_ups = self.shelf.look_up(part)
            lapsed = self.shelf.lapsed(part, rows, follow_ups)
            for draw in part:
                row = None if draw.key in lapsed else rows.get(draw.key)
                yield (
                    draw,
                    row and replace(self._sample_of(draw, row), token_ids=None, logprobs=None, segments=None),
                )

    def _episode_draws(self, task: Task, draws: list[WantedSample], *, has_tools: bool) -> list[WantedSample]:
        """An episode's key also holds all that shapes its observations."""

        def keyed(content: str | None) -> list[WantedSample]:
            return [replace(draw, key=digest(draw.key, content, self._limits)) for draw in draws]

        code, row = self._code, (task.inputs_json, task.target_json)
        if not code or not (has_tools or defines(self._environment, "session")):
            return keyed(digest(task.content_digest, *row, []) if has_tools else task.content_digest)
        libraries = other_files(self._tools(task), code.sources) if has_tools else None
        wanted = keyed(digest(task.content_digest, *row, self._code_digest, libraries))
        if has_tools or task.content_digest:
            return wanted
        # 0.4 filed a session's episodes under all its code. As a copy, they outlast an edit of the scoring.
        cache, former = self.shelf.cache, keyed(digest(code.place, code.digest, code.options, *row))
        stored = cache.get([draw.key for draw in (*former, *wanted)], as_first_seen=True)
        for old, new in zip(former, wanted, strict=True):
            if old.key in stored and new.key not in stored:
                cache.put(new.key, stored[old.key])
        return [old if old.key in stored else new for old, new in zip(former, wanted, strict=True)]

    def _parts(self, draws: Sequence[WantedSample]) -> Sequence[Sequence[WantedSample]]:
        """An episode is large, so only one at a time is read."""
        return [[draw] for draw in draws] if self._stage.many_turn else [draws]

    def _sample_of(self, draw: WantedSample, row: Completion | Episode) -> Sample:
        if isinstance(row, Completion):
            return draw.sample(
                self._fingerprint,
                text=row.text,
                finish_reason=row.finish_reason,
                prompt_tokens=row.prompt_tokens,
                completion_tokens=row.length,
                token_ids=row.token_ids,
                logprobs=row.logprobs,
            )
        replies = [turn.content for turn in row.turns if turn.role == "assistant"]
        written = sum(sum(segment.loss_mask) for segment in row.segments)
        read, written = row.usage or (sum(len(each.loss_mask) for each in row.segments) - written, written)
        return draw.sample(
            self._fingerprint,
            text=replies[-1] if replies else "",
            finish_reason=row.stop_reason,
            prompt_tokens=read,
            completion_tokens=written,
            turns=row.turns,
            segments=row.segments,
            answer=row.answer,
        )

    async def _compute(
        self, task: Task, batch: Sequence[WantedSample], prompts: Sequence[Prompt], follow_ups: dict[str, str]
    ) -> list[Completion | Episode]:
        self._started = self._started or self._engine.background(self._start(prompts))
        first, rows = batch[0], list[Completion | Episode]()
        try:
            engine, turns = await asyncio.shield(self._started)
            asked_at = time.time()
            if self._stage.many_turn:
                async with turns:
                    rows.append(await self._episode(task, first, engine))
            else:
                request = Request(
                    first.prompt.text, first.sampling, first.seed, len(batch), first.prompt.messages
                )
                rows += await engine.complete(request)
        finally:
            self._count_wanted(-1)
        self.counts.update(drawn=len(rows))
        share_reply(self._stage.name, asked_at)
        return [
            await self.shelf.put(engine, draw, row, follow_ups.get(draw.key))
            for draw, row in zip(batch, rows, strict=True)
        ]

    async def _start(self, prompts: Sequence[Prompt]) -> tuple[Engine, asyncio.Semaphore]:
        """At the first missing row, so that a job whose rows are all cached loads no model."""
        self.shelf.cache.label(self._engine.label)
        engine, model = await self._engine.open(), self._engine.model
        if isinstance(engine, Tokenizing):
            checked = [prompt.messages for prompt in prompts[:PARITY_PROMPTS]]
            await check_server(f"models.{self._stage.model}", model, self._renderer, checked, engine.tokenize)
        # Spare episodes use the engine while others wait for commands. Each holds a repository in memory.
        self._most_episodes = self._stage.episodes_at_once or min(
            engine.concurrency + SPARE_EPISODES, MOST_EPISODES
        )
        return engine, asyncio.Semaphore(self._most_episodes)

    async def _episode(self, task: Task, draw: WantedSample, engine: Engine) -> Episode:
        transcript = Transcript(self._renderer, draw.prompt.messages, draw.prompt.tool_specs)
        with blaming(self._environment, "session", f"task '{task.task_id}'"):
            async with self._environment.session(task) as session:
                world: Session | Toolbox = session
                if draw.prompt.tools:
                    world = Toolbox(session.tools or self._tools(task), task.task_id, self._timeout_s)
                ending = await play(transcript, self._stage, draw.sampling, draw.seed, engine, world)
                answer = await session.answer()
        return transcript.episode(ending, answer)

    def _tools(self, task: Task) -> Sequence[Tool]:
        with blaming(self._environment, "tools", f"task '{task.task_id}'"):
            return list(self._environment.tools(task))

    def _count_wanted(self, change: int) -> None:
        self._episodes_wanted += change * self._stage.many_turn
        self._engine.count_requests(change * (not self._stage.many_turn))


def _runs(missing: Sequence[WantedSample]) -> Iterator[list[WantedSample]]:
    """What one request can ask for: one prompt, one temperature and consecutive seeds."""
    run: list[WantedSample] = []
    for draw in missing:
        last = run[-1] if run else None
        if last and (draw.prompt.text, draw.sampling, draw.seed) != (
            last.prompt.text,
            last.sampling,
            last.seed + 1,
        ):
            yield run
            run = []
        run.append(draw)
    if run:
        yield run
