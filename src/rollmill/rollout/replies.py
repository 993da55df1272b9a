"""Samples a one-turn stage."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, Request
from rollmill.core.records import Sample
from rollmill.engines.protocol import Engine
from rollmill.rollout.cramped import LocalReplies, ServerReplies
from rollmill.rollout.draws import Draw
from rollmill.store.cache import RowCache


class Replies:
    def __init__(self, cache: Path, model: Model, fingerprint: str) -> None:
        self.cache = RowCache(cache, "samples", fingerprint, Completion)
        self.rows = (ServerReplies if model.engine == "server" else LocalReplies)(self.cache, model)
        self._fingerprint = fingerprint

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
            await self.rows.put(engine, draw, completion)

    def missing(self, draws: Sequence[Draw]) -> list[Draw]:
        return self.rows.missing(draws)

    def samples(self, draws: Sequence[Draw]) -> Iterator[Sample]:
        stored = self.rows.get(draws)
        for draw in draws:
            reply = stored[draw.key]
            yield draw.sample(
                self._fingerprint,
                text=reply.text,
                finish_reason=reply.finish_reason,
                prompt_tokens=reply.prompt_tokens,
                completion_tokens=None if reply.token_ids is None else len(reply.token_ids),
                token_ids=reply.token_ids,
                logprobs=reply.logprobs,
            )


def _follows(draw: Draw, last: Draw) -> bool:
    return draw.seed == last.seed + 1 and (draw.prompt, draw.sampling) == (last.prompt, last.sampling)
