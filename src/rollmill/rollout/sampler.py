"""Gives a stage's prompts their samples: from the cache, else from the engine."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.errors import InfrastructureError, TaskFault, UserCodeError
from rollmill.core.generation import Completion, Episode, Request, pack_answer
from rollmill.core.progress import share_reply
from rollmill.core.records import Prompt, Sample
from rollmill.core.task import Task
from rollmill.engines.pool import SharedEngine
from rollmill.engines.protocol import Engine, Tokenizing
from rollmill.environments.asking import Ask, asking
from rollmill.environments.base import Environment, Session, wants_tools
from rollmill.environments.toolbox import Toolbox, off_the_clock, session_tools, tools_of
from rollmill.environments.user_code import blaming
from rollmill.prompts.parity.comparison import check_server
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import tool_names
from rollmill.rollout.ask import Asker
from rollmill.rollout.draws import WantedSample
from rollmill.rollout.episode import Transcript, play
from rollmill.rollout.replay import ReplayedSamples
from rollmill.rollout.sample_cache import Row, SampleCache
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
        asker: Asker,
    ) -> None:
        self._asker = asker
        self._stage, self._renderer, self._environment = stage, renderer, environment
        self._engine, self._fingerprint = engine, engine.files.fingerprint
        source = ReplayedSamples if engine.model.path else SampleCache
        self.stored = source(
            config, stage, engine.model, self._fingerprint, renderer, environment, cache, asker.identity
        )
        self.draws = self.stored.draws
        self._timeout_s = config.grading.timeout_s
        self.counts = Counter[str]()  # of rows `reused` and `new`, and of the new ones `drawn` so far
        self._started: asyncio.Task[tuple[Engine, asyncio.Semaphore]] | None = None
        self._episodes_wanted = self._most_episodes = 0

    @property
    def is_backlogged(self) -> bool:
        return self._engine.is_backlogged or self._episodes_wanted > self._most_episodes

    async def fill(self, tree: TaskTree, prompts: Sequence[Prompt]) -> list[Sample]:
        """Adds the samples that the tree lacks, and returns them without their tokens."""
        wanted = {draw.slot: draw for draw in self.draws(tree.task, prompts)}
        draws = [draw for slot, draw in wanted.items() if slot not in tree.slots]
        alike: dict[str, list[WantedSample]] = {}  # at temperature 0, every index is one row
        for draw in draws:
            alike.setdefault(draw.key, []).append(draw)

        def keep(draw: WantedSample, row: Row) -> None:
            for each in alike[draw.key]:
                tree.add_sample(self._sample_of(each, row))

        async def draw_anew(batch: list[WantedSample]) -> None:
            for draw, row in zip(batch, await self._compute(tree.task, batch, prompts), strict=True):
                self.stored.put(draw, row)
                keep(draw, row)
                self.counts["tokens"] += tree.samples[tree.slots[draw.slot]].completion_tokens or 0

        async with asyncio.TaskGroup() as group:
            for part in self._parts([first for first, *_ in alike.values()]):
                rows = self.stored.find(part)
                missing = [draw for draw in part if draw.key not in rows]
                self.counts.update(reused=len(part) - len(missing), new=len(missing))
                for draw in part:
                    if row := rows.pop(draw.key, None):
                        keep(draw, row)
                for batch in _runs(missing):
                    self._count_wanted(1)
                    group.create_task(draw_anew(batch))
        return [tree.samples[tree.slots[draw.slot]] for draw in draws]

    def cached(self, draws: Sequence[WantedSample]) -> Iterator[tuple[WantedSample, Sample | None]]:
        """Each draw with its sample, without tokens, if the cache has one that holds. It starts no engine."""
        for part in self._parts(draws):
            rows = self.stored.find(part)
            for draw in part:
                sample = self._sample_of(draw, rows[draw.key]) if draw.key in rows else None
                yield draw, sample and replace(sample, token_ids=None, logprobs=None, segments=None)

    def _parts(self, draws: Sequence[WantedSample]) -> Sequence[Sequence[WantedSample]]:
        """An episode is large, so only one at a time is read."""
        return [[draw] for draw in draws] if self._stage.many_turn else [draws]

    def _sample_of(self, draw: WantedSample, row: Row) -> Sample:
        if isinstance(row, Completion):
            return draw.sample(
                self._fingerprint,
                text=row.text,
                finish_reason=row.finish_reason,
                prompt_tokens=row.prompt_tokens,
                completion_tokens=row.length,
                cached_share=row.cached_share,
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
            cached_share=row.cached_share,
            turns=row.turns,
            segments=row.segments,
            answer=row.answer,
        )

    async def _compute(
        self, task: Task, batch: Sequence[WantedSample], prompts: Sequence[Prompt]
    ) -> list[Row]:
        self._started = self._started or self._engine.background(self._start(prompts))
        first, rows = batch[0], list[Row]()
        try:
            engine, turns = await asyncio.shield(self._started)
            asked_at = time.time()
            with _naming(task):
                if self._stage.many_turn:
                    async with turns:
                        rows.append(await self._asking_episode(task, first, engine))
                else:
                    request = Request(
                        first.prompt.text, first.sampling, first.seed, len(batch), first.prompt.conversation
                    )
                    rows += await engine.complete(request)
        finally:
            self._count_wanted(-1)
        self.counts.update(drawn=len(rows))
        share_reply(self._stage.name, asked_at)
        return rows

    async def _start(self, prompts: Sequence[Prompt]) -> tuple[Engine, asyncio.Semaphore]:
        """At the first missing row, so that a job whose rows are all cached loads no model."""
        self.stored.rows.label(self._engine.label)
        engine, model = await self._engine.open(), self._engine.model
        if isinstance(engine, Tokenizing):
            checked = [prompt.conversation for prompt in prompts[:PARITY_PROMPTS]]
            await check_server(f"models.{self._stage.model}", model, self._renderer, checked, engine.tokenize)
        # Spare episodes use the engine while others wait for commands. Each holds a repository in memory.
        self._most_episodes = self._stage.episodes_at_once or min(
            engine.concurrency + SPARE_EPISODES, MOST_EPISODES
        )
        return engine, asyncio.Semaphore(self._most_episodes)

    async def _asking_episode(self, task: Task, draw: WantedSample, engine: Engine) -> Episode:
        asked: dict[str, str] = {}

        async def answer(ask: Ask) -> str:
            asked[ask.model] = self._asker.identity(ask.model)
            # Greedy episodes are one row, which any index may be the one to draw.
            seed = draw.seed if draw.sampling.temperature else 0
            with off_the_clock():
                return await self._asker.answer(ask, task.task_id, seed)

        with asking(answer, self._environment.models):
            episode = await self._episode(task, draw, engine)
        return replace(episode, asked=asked or None)

    async def _episode(self, task: Task, draw: WantedSample, engine: Engine) -> Episode:
        transcript = Transcript(self._renderer, draw.prompt.conversation, draw.prompt.tool_specs)
        with blaming(self._environment, "session", f"task '{task.task_id}'"):
            async with self._environment.session(task) as session:
                tools = self._toolbox(task, draw.prompt, session)
                ending = await play(transcript, self._stage, draw.sampling, draw.seed, engine, session, tools)
                answer = pack_answer(await session.answer())
        return transcript.episode(ending, answer)

    def _toolbox(self, task: Task, prompt: Prompt, session: Session) -> Toolbox | None:
        own = session_tools(session) if wants_tools(self._environment, self._stage) else ()
        shown = set(tool_names(prompt.tool_specs))
        if own and (names := {tool.__name__ for tool in own}) != shown:
            raise UserCodeError(
                f"On task '{task.task_id}' the session's tools are {sorted(names)}, but the prompt shows "
                f"{sorted(shown)}. Have {type(self._environment).__name__}.tools(task) return the same ones."
            )
        if not shown:
            return None
        return Toolbox(own or tools_of(self._environment, task), task.task_id, self._timeout_s)

    def _count_wanted(self, change: int) -> None:
        self._episodes_wanted += change * self._stage.many_turn
        self._engine.count_requests(change * (not self._stage.many_turn))


@contextmanager
def _naming(task: Task) -> Iterator[None]:
    """What stops a job may still be one task's doing. A task's own fault is listed under its id anyway."""
    try:
        yield
    except InfrastructureError as error:
        if not isinstance(error, TaskFault):
            error.args = (f"At task '{task.task_id}': {error}",)
        raise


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
