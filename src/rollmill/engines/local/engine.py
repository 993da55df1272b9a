"""The `transformers` engine: concurrent requests share forward passes, which run off the event loop."""

import asyncio
import itertools
import os
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import torch

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.generation import Completion, Request
from rollmill.engines.availability import require_gpu_build
from rollmill.engines.gpus import Lease, lease_gpus, visible_gpus
from rollmill.engines.local.decoding import Decoding, Loaded, load, prepack_linear_layers
from rollmill.engines.local.runners import PackedRunner, PlainRunner, can_pack
from rollmill.engines.protocol import Role

GROUP_ROWS = 8  # each row of a group attends over the slots of the others, so large groups are split
# While it loads, transformers changes torch's default type for the whole process.
_TORCH = threading.Lock()


@asynccontextmanager
async def open_transformers(
    roles: Sequence[Role], threads: int, held: Lease | None = None
) -> AsyncIterator[list["LocalEngine"]]:
    """An engine for each role. They take turns at one network, and share no pass and no prefix."""
    model = roles[0][0]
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
                batches = await asyncio.wrap_future(thread.submit(_batches, roles, threads, gpu))
            engines = [LocalEngine(batch, thread, batch.model.batch_size) for batch in batches]
            try:
                yield engines
            finally:
                for engine in engines:
                    engine.close()


def _batches(roles: Sequence[Role], threads: int, gpu: int | None) -> list["Batch"]:
    torch.set_num_threads(threads)
    if gpu is not None:
        torch.cuda.set_per_process_memory_fraction(roles[0][0].gpu_memory_share, gpu)
    with _TORCH, _explaining_exhaustion():
        loaded = load(roles, "cpu" if gpu is None else f"cuda:{gpu}")
        if can_pack(loaded[0].network.config):
            prepack_linear_layers(loaded[0].network)
    return [Batch(model, each, len(roles)) for (model, _), each in zip(roles, loaded, strict=True)]


class LocalEngine:
    def __init__(self, batch: "Batch", thread: ThreadPoolExecutor, batch_size: int) -> None:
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


class Batch:
    """The requests of one role that the model is working on. One thread makes every call."""

    def __init__(self, model: Model, loaded: Loaded, roles: int) -> None:
        self.model, self._loaded, network = model, loaded, loaded.network
        self._runner = (
            PackedRunner(network, model.gpu_memory_share, roles)
            if can_pack(network.config)
            else PlainRunner(network)
        )
        self._running: dict[int, Decoding] = {}

    def step(self, requests: Mapping[int, Request]) -> dict[int, list[Completion]]:
        """Makes one pass over the unanswered requests, oldest first, and returns those that it finished."""
        for ticket in self._running.keys() - requests.keys():  # cancelled
            self._runner.remove(self._running.pop(ticket))
        waiting = next((ticket for ticket in requests if ticket not in self._running), None)
        with _TORCH, torch.inference_mode(), _explaining_exhaustion():
            if waiting is not None and (overflow := self._admit(waiting, requests[waiting])):
                return {waiting: overflow}
            self._loaded.activate()
            self._runner.step()
        finished = {ticket: group for ticket, group in self._running.items() if not group.unfinished}
        for ticket in finished:
            self._runner.remove(self._running.pop(ticket))
        return {ticket: group.completions for ticket, group in finished.items()}

    def _admit(self, ticket: int, request: Request) -> list[Completion] | None:
        """Starts the request if there is room, or answers it if its prompt overflows the context."""
        rows = request.n + sum(group.unfinished for group in self._running.values())
        if rows > self.model.batch_size or not self._runner.has_room():
            return None
        prompt = request.prompt
        if isinstance(prompt, str):
            prompt = self._loaded.tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
        if not prompt:
            raise InputError("A prompt has no tokens. Check the stage's template and the chat template.")
        if len(prompt) >= self._loaded.context_length:
            return [Completion(text="", finish_reason="context", prompt_tokens=len(prompt))] * request.n
        seeds = range(request.seed, request.seed + request.n)
        self._running[ticket] = Decoding(self._loaded, prompt, request.sampling, seeds, self.model.logprobs)
        self._runner.add(self._running[ticket])
        return None


@contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise InfrastructureError(
            "The model ran out of memory. Lower `batch_size`, set `dtype: bfloat16`, or use `engine: vllm`."
        ) from None
