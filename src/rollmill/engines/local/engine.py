"""The `transformers` engine: concurrent requests share forward passes, which run off the event loop."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import torch

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import Completion, ModelFiles, Request
from rollmill.engines.availability import require_gpu_build
from rollmill.engines.gpus import Lease, lease_gpus, visible_gpus
from rollmill.engines.local.batch import Batch

GROUP_ROWS = 8  # each row of a group attends over the slots of the others, so large groups are split


@asynccontextmanager
async def open_transformers(
    model: Model, files: ModelFiles, threads: int, held: Lease | None = None
) -> AsyncIterator["LocalEngine"]:
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order that leases are numbered in
    # A cluster job that was given no GPU may still see those of its neighbours.
    given_none = "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ
    wants_gpu = not given_none if model.gpus is None else model.gpus > 0
    visible = visible_gpus() if wants_gpu and torch.cuda.is_available() else []
    if model.gpus and not visible:
        require_gpu_build()
        raise InfrastructureError(
            f"`gpus` is 1, but torch {torch.__version__} sees no GPU in this job. "
            "Check the GPU's driver, or set `gpus: 0` to run on the CPU."
        )
    async with lease_gpus(min(len(visible), 1), model.gpu_memory_share, held) as lease:
        gpu = visible.index(lease.devices[0]) if visible and lease.devices else None
        with ThreadPoolExecutor(1, "transformers") as thread:
            async with lease.turn_to_start():
                batch = await asyncio.wrap_future(thread.submit(Batch, model, files, threads, gpu))
            engine = LocalEngine(batch, thread, model.batch_size)
            try:
                yield engine
            finally:
                engine.close()


class LocalEngine:
    def __init__(self, batch: Batch, thread: ThreadPoolExecutor, batch_size: int) -> None:
        self.concurrency = batch_size
        self._group_rows = min(batch_size, GROUP_ROWS)
        self._batch, self._thread = batch, thread
        self._tickets = itertools.count()
        self._requests: dict[int, Request] = {}
        self._answers: dict[int, asyncio.Future[list[Completion]]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._failure: Exception | None = None

    async def complete(self, request: Request) -> list[Completion]:
        parts = [
            self._complete(
                replace(request, seed=request.seed + first, n=min(self._group_rows, request.n - first))
            )
            for first in range(0, request.n, self._group_rows)
        ]
        return [completion for part in await asyncio.gather(*parts) for completion in part]

    def close(self) -> None:
        if self._driver:
            self._driver.cancel()
        self._fail(InfrastructureError("The engine was closed."))

    async def _complete(self, request: Request) -> list[Completion]:
        if self._failure:
            raise self._failure
        ticket = next(self._tickets)
        self._requests[ticket] = request
        self._answers[ticket] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await self._answers[ticket]
        finally:
            self._requests.pop(ticket, None)
            del self._answers[ticket]

    async def _drive(self) -> None:
        try:
            while self._requests:
                finished = await asyncio.wrap_future(
                    self._thread.submit(self._batch.step, dict(self._requests))
                )
                for ticket, completions in finished.items():
                    if self._requests.pop(ticket, None) and not self._answers[ticket].done():
                        self._answers[ticket].set_result(completions)
        except Exception as error:  # a pass that broke off leaves every group's memory in doubt
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(error)
