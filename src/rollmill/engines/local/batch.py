"""The requests that the model is working on. One thread makes every call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.generation import Completion, ModelFiles, Request
from rollmill.engines.local.group import Decoding
from rollmill.engines.local.loading import load, prepack_linear_layers
from rollmill.engines.local.packed import PackedRunner, can_pack
from rollmill.engines.local.plain import PlainRunner


class Batch:
    def __init__(self, model: Model, files: ModelFiles, threads: int, gpu: int | None) -> None:
        torch.set_num_threads(threads)
        if gpu is not None:
            torch.cuda.set_per_process_memory_fraction(model.gpu_memory_share, gpu)
        with _explaining_exhaustion():
            self._loaded = load(model, files, "cpu" if gpu is None else f"cuda:{gpu}")
        self._model, network = model, self._loaded.network
        self._runner: PackedRunner | PlainRunner
        if can_pack(network.config):
            prepack_linear_layers(network)
            self._runner = PackedRunner(network, model.gpu_memory_share)
        else:
            self._runner = PlainRunner(network)
        self._running: dict[int, Decoding] = {}

    def step(self, requests: Mapping[int, Request]) -> dict[int, list[Completion]]:
        """Makes one pass over the unanswered requests, oldest first, and returns those that it finished."""
        for ticket in self._running.keys() - requests.keys():  # cancelled
            self._runner.remove(self._running.pop(ticket))
        waiting = next((ticket for ticket in requests if ticket not in self._running), None)
        with torch.inference_mode(), _explaining_exhaustion():
            if waiting is not None and (overflow := self._admit(waiting, requests[waiting])):
                return {waiting: overflow}
            self._runner.step()
        finished = {ticket: group for ticket, group in self._running.items() if not group.unfinished}
        for ticket in finished:
            self._runner.remove(self._running.pop(ticket))
        return {ticket: group.completions for ticket, group in finished.items()}

    def _admit(self, ticket: int, request: Request) -> list[Completion] | None:
        """Starts the request if there is room, or answers it if its prompt overflows the context."""
        rows = request.n + sum(group.unfinished for group in self._running.values())
        if rows > self._model.batch_size or not self._runner.has_room():
            return None
        prompt = request.prompt
        if isinstance(prompt, str):
            prompt = self._loaded.tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
        if not prompt:
            raise InputError("A prompt has no tokens. Check the stage's template and the chat template.")
        if len(prompt) >= self._loaded.context_length:
            return [Completion(text="", finish_reason="context", prompt_tokens=len(prompt))] * request.n
        seeds = range(request.seed, request.seed + request.n)
        self._running[ticket] = Decoding(self._loaded, prompt, request.sampling, seeds, self._model.logprobs)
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
