"""Answers what environments ask, as a stage is sampled: from the cache, else from the job's engines."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from rollmill.core.config.models import Model
from rollmill.core.errors import AskError, InfrastructureError, InputError, TaskFault
from rollmill.core.generation import Completion, ModelFiles, Request
from rollmill.core.ids import digest, number
from rollmill.engines.pool import EnginePool, SharedEngine
from rollmill.engines.protocol import Engine, Storage, Tokenizing
from rollmill.environments.asking import DRAWS, Ask
from rollmill.prompts.parity.comparison import check_server
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import open_thought, parse_reply
from rollmill.rollout.draws import SEED_RANGE
from rollmill.rollout.shard import Shard, fetched_files
from rollmill.store.cache import RowCache

Value = TypeVar("Value")

REDRAW_TEMPERATURE = 0.7  # of a greedy ask, whose reply would only repeat itself
_FAILURES = {
    "context": "the prompt does not fit its context. Shorten the prompt, or raise the context",
    "length": f"its reply was cut off in {DRAWS} draws. Give `ask` a larger `max_tokens`",
    "content_filter": f"a content filter refused {DRAWS} draws",
    "stop": f"its reply was empty in {DRAWS} draws",
}


class UnansweredError(TaskFault):
    """The cache lacks a reply, and there are no engines."""


@dataclass
class _Asked:
    files: ModelFiles
    renderer: Renderer
    rows: RowCache[Completion] | None
    engine: SharedEngine | None = None
    started: asyncio.Task[Engine] | None = None


class Asker:
    """Enter it after its pool, on the same event loop. Without a pool it has the cache alone."""

    def __init__(
        self, models: Mapping[str, Model], files: Callable[[str], ModelFiles], cache: Path | None, seed: int
    ) -> None:
        self._models, self._files, self._cache, self._seed = models, files, cache, seed
        self.pool: EnginePool | None = None
        self._asked: dict[str, _Asked] = {}
        self._rows: dict[str, RowCache[Completion]] = {}  # by fingerprint
        self._drawing: dict[str, asyncio.Task[Completion]] = {}
        # Empty or refused, as in an outage. Stored only if a later draw is sound, so that a rerun asks again.
        self._blanks: dict[str, Completion] = {}
        self._running: set[concurrent.futures.Future[Any]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock, self._stack = threading.Lock(), AsyncExitStack()

    @classmethod
    def of(cls, shard: Shard, names: Iterable[str], pool: EnginePool) -> Self:
        config = shard.config
        asker = cls(config.models, lambda name: fetched_files(config, name), config.cache_folder, config.seed)
        logs = {
            name: shard.layout.log(f"engine.{shard.tree.name}.ask.{name}.{shard.index}") for name in names
        }
        return asker.using(pool, logs)

    def using(self, pool: EnginePool, logs: Mapping[str, Path]) -> Self:
        """`logs` has the models that may be asked. One that a stage samples too shares its engine."""
        self.pool = pool
        for name, log in logs.items():
            model, asked = self._models[name], self._model(name)
            asked.engine = pool.engine(model, asked.files, log, "every round", (model.sharing_key, None))
        return self

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        for rows in self._rows.values() if self.pool else ():
            self._stack.enter_context(rows)
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._lock:
            self._loop, unfinished = None, [*self._running]
        for work in unfinished:
            work.cancel()
        for each in (drawing := [*self._drawing.values()]):
            each.cancel()
        await asyncio.gather(*drawing, return_exceptions=True)  # what was sent is paid for, and is stored
        await self._stack.aclose()

    @contextmanager
    def in_background(self) -> Iterator[Self]:
        """For code without an event loop. It enters the pool too."""
        entered, is_over = concurrent.futures.Future[asyncio.AbstractEventLoop](), asyncio.Event()
        ended = concurrent.futures.Future[None]()

        async def serve() -> None:
            async with self.pool or AsyncExitStack(), self:
                entered.set_result(asyncio.get_running_loop())
                await is_over.wait()

        def live() -> None:
            try:
                ended.set_result(asyncio.run(serve()))
            except Exception as error:
                (ended if entered.done() else entered).set_exception(error)

        threading.Thread(target=live, name="engines", daemon=True).start()
        loop = entered.result()
        try:
            yield self
        finally:
            loop.call_soon_threadsafe(is_over.set)
            ended.result()

    def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        with self.running(work) as future:
            try:
                return future.result()
            except concurrent.futures.CancelledError:
                raise InfrastructureError("Grading was stopped.") from None

    @contextmanager
    def running(self, work: Coroutine[Any, Any, Value]) -> Iterator[concurrent.futures.Future[Value]]:
        """On the engines' event loop, from any other thread. Leaving cancels it."""
        with self._lock:
            if self._loop is None:
                work.close()
                raise InfrastructureError("Grading was stopped.")
            self._running.add(future := asyncio.run_coroutine_threadsafe(work, self._loop))
        try:
            yield future
        finally:
            future.cancel()
            with self._lock:
                self._running.discard(future)

    def identity(self, name: str) -> str:
        asked = self._model(name)
        rendering = asked.renderer.template().source, asked.renderer.template_kwargs
        return digest(asked.files.fingerprint, rendering, self._seed)

    def was_raced(self) -> bool:
        return any(rows.was_raced() for rows in self._rows.values())

    async def answer(self, ask: Ask, task_id: str, episode: int | None = None) -> str:
        """`episode` is the seed of the episode that asks."""
        renderer, keys = (asked := self._model(ask.model)).renderer, list[str]()
        # Quoted text must not end its turn and open another.
        messages = [
            each | {"content": renderer.defuse(text)} if isinstance(text := each["content"], str) else each
            for each in ask.messages
        ]
        try:
            prompt = renderer.render(messages)
        except InputError as error:
            raise AskError(f"models.{ask.model} was asked on task '{task_id}', but {error}") from None
        sampling = replace(ask.sampling, stop=tuple(dict.fromkeys(renderer.stop + ask.sampling.stop)))
        for draw in range(DRAWS):
            if (draw or ask.redraw) and not sampling.temperature:
                sampling = replace(sampling, temperature=REDRAW_TEMPERATURE)
            luck = (self._seed, episode, ask.repeat, ask.redraw, draw) if sampling.temperature else None
            key = digest("ask", task_id, prompt, sampling, luck)
            request = Request(prompt, sampling, number(key) % SEED_RANGE, 1, messages)
            keys.append(digest(asked.files.fingerprint, key))
            completion = await self._completion(ask.model, keys[-1], request)
            content = parse_reply(completion.text, open_thought(prompt)).content.strip()
            if completion.finish_reason == "stop" and content:
                for key in keys:
                    if asked.rows and (blank := self._blanks.pop(key, None)):
                        asked.rows.put(key, blank)
                return content
            if completion.finish_reason == "context":
                break
        raise AskError(
            f"models.{ask.model} was asked on task '{task_id}', but {_FAILURES[completion.finish_reason]}."
        )

    def _model(self, name: str) -> _Asked:
        with self._lock:
            if name not in self._asked:
                files, rows = self._files(name), None
                if self._cache:
                    rows = RowCache(self._cache, "samples", files.fingerprint, Completion)
                    rows = self._rows.setdefault(files.fingerprint, rows)
                self._asked[name] = _Asked(files, Renderer(self._models[name], files.folder), rows)
            return self._asked[name]

    async def _completion(self, name: str, key: str, request: Request) -> Completion:
        asked = self._model(name)
        if key in self._blanks:
            return self._blanks[key]
        if asked.rows and (found := asked.rows.get([key])):
            return found[key]
        if key not in self._drawing:
            drawing = self._drawing[key] = asyncio.create_task(self._draw(name, key, request))
            drawing.add_done_callback(lambda _: (self._drawing.pop(key), _.cancelled() or _.exception()))
        return await asyncio.shield(self._drawing[key])

    async def _draw(self, name: str, key: str, request: Request) -> Completion:
        if (shared := (asked := self._model(name)).engine) is None:
            raise UnansweredError(f"models.{name} has not been asked this yet.")
        shared.count_requests(1)
        try:
            asked.started = asked.started or shared.background(self._start(name, shared, request))
            (reply,) = await (await asyncio.shield(asked.started)).complete(request)
        finally:
            shared.count_requests(-1)
        ran_out_early = reply.finish_reason == "length" and (reply.length or 0) < request.sampling.max_tokens
        if asked.rows and not (reply.finish_reason == "context" or ran_out_early):  # the context may grow
            row = replace(reply, token_ids=None, logprobs=None, completion_tokens=reply.length)
            if reply.finish_reason == "content_filter" or (
                reply.finish_reason == "stop" and not reply.text.strip()
            ):
                self._blanks[key] = row
            else:
                asked.rows.put(key, row)
        return reply

    async def _start(self, name: str, shared: SharedEngine, first: Request) -> Engine:
        asked = self._model(name)
        if asked.rows:
            asked.rows.label(shared.label)
        if isinstance(engine := await shared.open(), Tokenizing):
            checked: list[Any] = [first.messages]
            await check_server(f"models.{name}", shared.model, asked.renderer, checked, engine.tokenize)
        return engine


def job_pool(shard: Shard, threads: int, *, may_load: bool) -> EnginePool:
    return EnginePool(threads, Storage(shard.config.cache_folder, shard.layout.spending), may_load=may_load)
