"""Fills a stage's samples from the cache, and starts an engine only for the rows that it lacks."""

import asyncio
import itertools
import signal
from collections import Counter
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from rollmill.core.config.stages import Stage
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import Wall
from rollmill.core.progress import REPORT_EVERY_S, Progress, say
from rollmill.core.records import Prompt, Sample
from rollmill.engines.protocol import Engine, Tokenizing
from rollmill.engines.registry import open_engine
from rollmill.prompts.parity.server import check_server
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import Draw
from rollmill.rollout.sampler import Sampler, open_sampler
from rollmill.rollout.stored import Shard, model_files
from rollmill.store.atomic import write_json
from rollmill.store.tables import write_rows

PARITY_PROMPTS = 3


def generate_stage(shard: Shard, name: str, threads: int = 1) -> None:
    config, stage, label = shard.config, shard.stage(name), shard.label(name)
    model, files = config.models[stage.model], model_files(config, shard.tree.round, name)
    renderer = Renderer(model, files.folder)

    async def compute(sampler: Sampler, missing: Sequence[Draw]) -> None:
        log = shard.layout.log(f"engine.{shard.tree.name}.{name}.{shard.index}")
        async with open_engine(model, files, log=log, threads=threads) as engine:
            if isinstance(engine, Tokenizing):
                checked = [each.messages for each in itertools.islice(shard.prompts(name), PARITY_PROMPTS)]
                await check_server(f"models.{stage.model}", model, renderer, checked, engine.tokenize)
            await _keep_busy(engine, sampler, missing, Progress(label, len(missing)))

    tasks = shard.tasks() if stage.many_turn else {}
    prompts = _prompts(shard, stage)
    with open_sampler(config, stage, files, renderer, tasks, prompts, threads) as (sampler, draws):
        missing = list({draw.key: draw for draw in sampler.missing(draws)}.values())
        reused = len({draw.key for draw in draws}) - len(missing)
        say(f"{label}: {reused:,} rows reused, {len(missing):,} new")
        if missing:
            # Neighbours in this order share the longest prefixes, which engines compute once.
            missing.sort(key=lambda draw: draw.prompt.text)
            weights = (model.served_name or model.model, model.revision, model.adapter)
            sampler.cache.label(f"{' '.join(filter(None, weights))} in {shard.tree.round.name}")
            with sampler.cache:
                _run_until_signalled(compute(sampler, missing))
        # Read back even what was just sampled: if another run stored the same key first, its row counts.
        write_rows(shard.stage_path(name, "samples"), Sample, _with_warnings(label, sampler.samples(draws)))
        _note_walls(shard, name, sampler.rows.walls)


def _note_walls(shard: Shard, name: str, walls: list[Wall]) -> None:
    """Tells the next run to ask the server whether its context has grown."""
    path = shard.layout.walls(shard.tree.name, name, shard.index)
    if walls:
        write_json(path, walls)
        say(
            f"{shard.label(name)}: the server's context was too small for some rows. "
            "Raise it and run again, and those rows will be drawn again."
        )
    else:
        path.unlink(missing_ok=True)


def _prompts(shard: Shard, stage: Stage) -> Iterator[Prompt]:
    """One turn needs only the text, which halves the memory."""
    prompts = shard.prompts(stage.name)
    return prompts if stage.many_turn else (replace(prompt, messages=[]) for prompt in prompts)


async def _keep_busy(engine: Engine, sampler: Sampler, missing: Sequence[Draw], progress: Progress) -> None:
    batches = sampler.batches(missing)

    async def work() -> None:
        for batch in batches:
            await sampler.compute(engine, batch)
            progress.advance(len(batch))

    try:
        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(work()) for _ in range(sampler.in_flight(engine))]
            while (await asyncio.wait(workers, timeout=REPORT_EVERY_S))[1]:
                progress.advance(0)  # a slow model's first batch takes minutes
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


def _run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Turns a scheduler's SIGTERM, like Ctrl-C, into a cancellation, so engines stop and rows are kept."""

    async def main() -> None:
        task = asyncio.ensure_future(work)

        def cancel_once() -> None:
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, cancel_once)
        await task

    try:
        asyncio.run(main())
    except asyncio.CancelledError:
        raise InfrastructureError(
            "Stopped from outside, as by Ctrl-C, a cancellation or a time limit."
        ) from None


def _with_warnings(label: str, samples: Iterable[Sample]) -> Iterator[Sample]:
    endings, varied, identical = Counter[str](), 0, 0
    for _, run in itertools.groupby(samples, attrgetter("group_id")):
        group = list(run)
        yield from group
        endings.update(sample.finish_reason for sample in group)
        drawn = [(s.text, s.turns) for s in group if s.temperature and s.finish_reason != "context"]
        if len(drawn) > 1:
            same = all(each == drawn[0] for each in drawn)
            identical, varied = identical + same, varied + (not same)
    if endings["context"]:
        say(f"{label}: {endings['context']:,} samples ran out of context")
    if endings["length"]:
        say(f"{label}: {endings['length']:,} of {endings.total():,} replies were cut off")
    if identical:
        hint = "" if varied else ". Check that the engine honours the temperature and the seed"
        say(f"{label}: {identical:,} of {identical + varied:,} groups hold only identical samples{hint}")
