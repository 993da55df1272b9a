"""The engines of one job. Stages that share a model share its engine, which starts at its first request.

An engine's module is imported only when it is opened.
"""

import asyncio
import sys
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import ModelFiles
from rollmill.engines.gpus import Lease, lease_gpus, place_on_gpus, visible_gpus
from rollmill.engines.protocol import Engine, Storage

Value = TypeVar("Value")

QUEUED_PER_SLOT = 2  # so that a request always waits when another ends


class SharedEngine:
    def __init__(
        self, pool: "EnginePool", model: Model, files: ModelFiles, log: Path, round_name: str
    ) -> None:
        self.model, self.files, self.log, self._pool = model, files, log, pool
        weights = (model.served_name or model.model, model.revision, model.adapter)
        self.label = f"{' '.join(filter(None, weights))} in {round_name}"
        self._opening: asyncio.Task[Engine] | None = None
        self._requests, self._concurrency = 0, 1

    @property
    def is_backlogged(self) -> bool:
        return self._requests >= QUEUED_PER_SLOT * self._concurrency

    def count_requests(self, change: int) -> None:
        self._requests += change
        self._pool.changed.set()

    def background(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        return self._pool.background(work)

    async def open(self) -> Engine:
        self._opening = self._opening or self.background(self._pool.start(self))
        engine = await asyncio.shield(self._opening)
        self._concurrency = engine.concurrency
        self._pool.changed.set()
        return engine


class EnginePool:
    def __init__(self, threads: int, storage: Storage | None = None, *, may_load: bool = True) -> None:
        self.changed = asyncio.Event()  # set whenever an engine may have room for more
        self._threads, self._storage, self._stack = threads, storage, AsyncExitStack()
        self._may_load = may_load  # a model's weights
        self._engines: dict[tuple[str, str], SharedEngine] = {}
        self._tasks: list[asyncio.Task[Any]] = []
        self._leasing: asyncio.Task[dict[SharedEngine, Lease]] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()

    def engine(self, model: Model, files: ModelFiles, log: Path, round_name: str) -> SharedEngine:
        key = (model.model_dump_json(), files.fingerprint)
        return self._engines.setdefault(key, SharedEngine(self, model, files, log, round_name))

    def background(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        """Work that several trees wait for. It ends with the pool at the latest."""
        self._tasks.append(task := asyncio.create_task(work))
        return task

    async def start(self, shared: SharedEngine) -> Engine:
        local = [each for each in self._engines.values() if each.model.loads_weights]
        if shared in local and not self._may_load:
            raise InfrastructureError(
                "A sample is not in the cache, and this job was given no GPU to draw it."
            )
        lease = None
        if shared in local and len(local) > 1:
            self._leasing = self._leasing or self.background(self._lease_together(local))
            lease = (await asyncio.shield(self._leasing))[shared]
        opening = open_engine(
            shared.model,
            shared.files,
            log=shared.log,
            threads=self._threads,
            lease=lease,
            storage=self._storage,
        )
        return await self._stack.enter_async_context(opening)

    async def _lease_together(self, engines: Sequence[SharedEngine]) -> dict[SharedEngine, Lease]:
        """One lease for all, since two jobs that each held a part of what they need would wait for ever."""
        places = place_on_gpus([each.model for each in engines])
        if not any(places) and visible_gpus():  # models that take a GPU only if there is one
            places = [[0] if each.model.gpus is None else [] for each in engines]
        count = len({gpu for place in places for gpu in place})
        lease = await self._stack.enter_async_context(lease_gpus(count, 1.0))
        return {
            engine: replace(lease, devices=[lease.devices[gpu] for gpu in place])
            for engine, place in zip(engines, places, strict=True)
        }


def open_engine(
    model: Model,
    files: ModelFiles,
    *,
    log: Path,
    threads: int,
    lease: Lease | None = None,
    storage: Storage | None = None,
) -> AbstractAsyncContextManager[Engine]:
    """Entering loads or reaches the model. A managed server appends its output to `log`.

    Without a `lease`, the engine waits for GPUs of its own. Without `storage`, it keeps nothing.
    """
    match model.engine:
        case "server" if model.is_chat:
            from rollmill.engines.server.chat import open_chat

            return open_chat(model, files.fingerprint, storage)
        case "server":
            from rollmill.engines.server.client import open_server

            return open_server(model, files.folder)
        case "vllm":
            from rollmill.engines.vllm.managed import open_vllm

            return open_vllm(model, files, log, lease)
        case _:
            from rollmill.engines.local.engine import open_transformers

            return open_transformers(model, files, threads, lease)


def known_context_length(model: Model) -> int | None:
    """It opens no engine. 0 for a server whose length nothing states, and None for one that is down."""
    if model.engine != "server":
        return model.context_length or sys.maxsize  # the model's own limit, which nothing exceeds
    from rollmill.engines.server.client import ask_context_length

    with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop
        return thread.submit(asyncio.run, ask_context_length(model)).result()
