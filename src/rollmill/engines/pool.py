"""The engines of one job. Stages that share a model share its engine, which starts at its first request.

Models that differ only by an adapter have an engine each, on one copy of the weights: their host.
An engine's module is imported only when it is opened.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Coroutine, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import ModelFiles
from rollmill.engines.adapters import is_plain
from rollmill.engines.gpus import Lease, lease_gpus, place_on_gpus, visible_gpus
from rollmill.engines.protocol import Engine, Role, Storage

Value = TypeVar("Value")

QUEUED_PER_SLOT = 2  # so that a request always waits when another ends
SHARE_BESIDE_A_TRAINER = 0.4  # of a GPU's memory, for all vLLMs together


class SharedEngine:
    def __init__(
        self, pool: "EnginePool", model: Model, files: ModelFiles, log: Path, round_name: str, place: Hashable
    ) -> None:
        self.model, self.files, self.log, self.place, self._pool = model, files, log, place, pool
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


@dataclass(eq=False)
class _Host:
    place: Hashable
    engines: list[SharedEngine] = field(default_factory=list)
    opening: asyncio.Task[Sequence[Engine]] | None = None


def _hosts(engines: Sequence[SharedEngine]) -> dict[SharedEngine, _Host]:
    """One for each place, unless the files turn out not to be adapters of the same weights."""
    hosts: dict[Hashable, _Host] = {}
    for each in engines:
        folder, adapter = each.files.loaded
        is_alone = each.model.engine == "transformers" and adapter and not is_plain(Path(adapter))
        key = (each.place, folder, adapter if is_alone else None)
        hosts.setdefault(key, _Host(each.place)).engines.append(each)
    return {each: host for host in hosts.values() for each in host.engines}


class EnginePool:
    def __init__(
        self,
        threads: int,
        storage: Storage | None = None,
        *,
        may_load: bool = True,
        beside: Lease | None = None,
    ) -> None:
        """`beside` is the lease of a trainer in this process, whose GPU the models share."""
        self._beside = beside if beside and beside.devices else None
        self.changed = asyncio.Event()  # set whenever an engine may have room for more
        self._threads, self._storage, self._stack = threads, storage, AsyncExitStack()
        self._may_load = may_load  # a model's weights
        self._engines: dict[tuple[str, str], SharedEngine] = {}
        self._tasks: list[asyncio.Task[Any]] = []
        self._hosts: dict[SharedEngine, _Host] = {}
        self._leasing: asyncio.Task[dict[Hashable, Lease]] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()

    def engine(
        self, model: Model, files: ModelFiles, log: Path, round_name: str, place: Hashable = None
    ) -> SharedEngine:
        """Engines of one `place` were given the GPUs of one model. All must be named before any starts."""
        key = (model.model_dump_json(), files.fingerprint)
        return self._engines.setdefault(key, SharedEngine(self, model, files, log, round_name, place or key))

    def background(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        """Work that several trees wait for. It ends with the pool at the latest."""
        self._tasks.append(task := asyncio.create_task(work))
        return task

    async def start(self, shared: SharedEngine) -> Engine:
        if not shared.model.loads_weights:
            opening = open_engine(
                shared.model, shared.files, log=shared.log, threads=self._threads, storage=self._storage
            )
            return await self._stack.enter_async_context(opening)
        if not self._may_load:
            raise InfrastructureError(
                "A sample is not in the cache, and this job was given no GPU to draw it."
            )
        self._hosts = self._hosts or _hosts([e for e in self._engines.values() if e.model.loads_weights])
        host = self._hosts[shared]
        host.opening = host.opening or self.background(self._load(host))
        return (await asyncio.shield(host.opening))[host.engines.index(shared)]

    async def _load(self, host: _Host) -> Sequence[Engine]:
        hosts, first, lease = set(self._hosts.values()), host.engines[0], None
        # In process, the share limits all of a job's models together, and a trainer too.
        is_apart, share = first.model.engine == "vllm", first.model.gpu_memory_share
        if self._beside:
            lease = replace(self._beside, devices=[] if first.model.gpus == 0 else self._beside.devices)
            share = min(share, SHARE_BESIDE_A_TRAINER / len(hosts)) if is_apart else 1.0
        elif len(hosts) > 1:
            self._leasing = self._leasing or self.background(self._lease_together())
            lease = (await asyncio.shield(self._leasing))[host.place]
            share /= sum(each.place == host.place for each in hosts) if is_apart else 1
        roles = [(e.model.model_copy(update={"gpu_memory_share": share}), e.files) for e in host.engines]
        opening = open_roles(roles, log=first.log, threads=self._threads, lease=lease)
        return await self._stack.enter_async_context(opening)

    async def _lease_together(self) -> dict[Hashable, Lease]:
        """One lease for all, since two jobs that each held a part of what they need would wait for ever."""
        models = {each.place: each.model for each in self._hosts}
        places = place_on_gpus(list(models.values()))
        if not any(places) and visible_gpus():  # models that take a GPU only if there is one
            places = [[0] if model.gpus is None else [] for model in models.values()]
        count = len({gpu for place in places for gpu in place})
        lease = await self._stack.enter_async_context(lease_gpus(count, 1.0))
        return {
            key: replace(lease, devices=[lease.devices[gpu] for gpu in place])
            for key, place in zip(models, places, strict=True)
        }


@asynccontextmanager
async def open_engine(
    model: Model, files: ModelFiles, *, log: Path, threads: int, storage: Storage | None = None
) -> AsyncIterator[Engine]:
    """Entering loads or reaches one model. Without `storage`, it keeps nothing."""
    if model.loads_weights:
        async with open_roles([(model, files)], log=log, threads=threads) as (engine,):
            yield engine
    elif model.is_chat:
        from rollmill.engines.server.chat import open_chat

        async with open_chat(model, files.fingerprint, storage) as engine:
            yield engine
    else:
        from rollmill.engines.server.client import open_server

        async with open_server(model, files.folder) as engine:
            yield engine


def open_roles(
    roles: Sequence[Role], *, log: Path, threads: int, lease: Lease | None = None
) -> AbstractAsyncContextManager[Sequence[Engine]]:
    """Entering loads their weights once, and gives an engine for each role.

    A managed server appends its output to `log`. Without a `lease`, it waits for GPUs of its own.
    """
    if roles[0][0].engine == "vllm":
        from rollmill.engines.vllm.managed import open_vllm

        return open_vllm(roles, log, lease)
    from rollmill.engines.local.engine import open_transformers

    return open_transformers(roles, threads, lease)


def known_context_length(model: Model) -> int | None:
    """It opens no engine. 0 for a server whose length nothing states, and None for one that is down."""
    if model.engine != "server":
        return model.context_length or sys.maxsize  # the model's own limit, which nothing exceeds
    from rollmill.engines.server.client import ask_context_length

    with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop
        return thread.submit(asyncio.run, ask_context_length(model)).result()
