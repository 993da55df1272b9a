"""Samples a one-turn stage."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, Request
from rollmill.core.ids import digest
from rollmill.core.records import Sample
from rollmill.engines.protocol import Engine
from rollmill.rollout.draws import Draw
from rollmill.store.cache import RowCache


class Replies:
    def __init__(self, cache: Path, model: Model, fingerprint: str) -> None:
        self.cache = RowCache(cache, "samples", fingerprint, Completion)
        self._model, self._fingerprint = model, fingerprint
        self._uncached: dict[str, Completion] = {}

    def in_flight(self, engine: Engine) -> int:
        return engine.concurrency

    def batches(self, missing: Sequence[Draw]) -> Iterator[list[Draw]]:
        """Runs that one request can ask for: one prompt, one temperature and consecutive seeds."""
        run: list[Draw] = []
        for draw in missing:
            if run and not _follows(draw, run[-1]):
                yield run
                run = []
            run.append(draw)
        if run:
            yield run

    async def compute(self, engine: Engine, batch: Sequence[Draw]) -> None:
        first = batch[0]
        completions = await engine.complete(
            Request(first.prompt.text, first.sampling, first.seed, len(batch))
        )
        for draw, completion in zip(batch, completions, strict=True):
            if self._model.engine != "server":
                self.cache.put(
                    self._cramped_key(draw) if _cramped(draw, completion) else draw.key, completion
                )
            elif completion.finish_reason == "context":
                self._uncached[draw.key] = completion  # a server's context can grow without our knowing
            else:
                self.cache.put(draw.key, completion)

    def missing(self, draws: Sequence[Draw]) -> list[Draw]:
        stored, cramped = self._look_up(draws)
        return [draw for draw in draws if draw.key not in stored and draw.key not in cramped]

    def samples(self, draws: Sequence[Draw]) -> Iterator[Sample]:
        stored, cramped = self._look_up(draws)
        for draw in draws:
            reply = stored[draw.key] if draw.key in stored else cramped[draw.key]
            yield draw.sample(
                self._fingerprint,
                text=reply.text,
                finish_reason=reply.finish_reason,
                prompt_tokens=reply.prompt_tokens,
                completion_tokens=None if reply.token_ids is None else len(reply.token_ids),
                token_ids=reply.token_ids,
                logprobs=reply.logprobs,
            )

    def _look_up(self, draws: Sequence[Draw]) -> tuple[Mapping[str, Completion], Mapping[str, Completion]]:
        stored = self.cache.get([draw.key for draw in draws])
        others = {self._cramped_key(draw): draw.key for draw in draws if draw.key not in stored}
        return stored, self._uncached | {others[key]: reply for key, reply in self.cache.get(others).items()}

    def _cramped_key(self, draw: Draw) -> str:
        """Holds for this context length only, so a longer one resamples just the rows that lacked room."""
        return digest(draw.key, self._model.context_length)


def _follows(draw: Draw, last: Draw) -> bool:
    return draw.seed == last.seed + 1 and (draw.prompt, draw.sampling) == (last.prompt, last.sampling)


def _cramped(draw: Draw, reply: Completion) -> bool:
    if reply.finish_reason == "length" and reply.token_ids is not None:
        return len(reply.token_ids) < draw.sampling.max_tokens
    return reply.finish_reason == "context"
