"""The job that samples. It runs the loop over some stages, and writes their prompts, nodes and samples.

It grades only what a later prompt or the next draw needs, and leaves the tables of grades to a job on a CPU.
"""

import asyncio
import itertools
import signal
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from rollmill.core.config.references import ancestors, is_read_below, mixed_stages
from rollmill.core.config.stages import Stage
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import NO_REPLY
from rollmill.core.plan import Plan
from rollmill.core.progress import Progress, log, say, share_counts
from rollmill.core.records import Node, Prompt, Sample
from rollmill.core.task import Task
from rollmill.engines import in_flight
from rollmill.engines.pool import EnginePool
from rollmill.engines.protocol import Storage
from rollmill.environments.judges import Judges
from rollmill.environments.loader import Environments
from rollmill.prompts.templates import builtin_templates
from rollmill.rollout.budget import Purse
from rollmill.rollout.faults import Faults, first_of
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.loop import Level, Trial, grow_all
from rollmill.rollout.rehearsal import idle_sampler
from rollmill.rollout.render import brancher_for, renderer_for
from rollmill.rollout.sampler import Sampler, stage_cache
from rollmill.rollout.stored import Shard, model_files
from rollmill.rollout.tally import Tally
from rollmill.rollout.tree import TaskTree, task_trees
from rollmill.rollout.undecided import Wish, undecided
from rollmill.store.atomic import write_json
from rollmill.store.cache import RowCache
from rollmill.store.layout import SAMPLED_TABLES
from rollmill.store.tables import TableWriter


def generate(shard: Shard, names: Sequence[str], threads: int = 1) -> None:
    _run_until_signalled(_grow_until_agreed(shard, [shard.stage(name) for name in names], threads))


def needs_no_engine(shard: Shard, name: str) -> bool:
    """Whether the cache holds every row. False where the rows that are wanted depend on the replies."""
    config, stage = shard.config, shard.stage(name)
    if stage.selects or _Spender(shard, [stage], 0).is_adaptive:
        return False
    files, renderer = model_files(config, shard.tree.round, name), renderer_for(shard, stage)
    with Environments.of(config) as environments:
        sampler = idle_sampler(config, stage, files, renderer, environments[stage.environment])
        brancher = brancher_for(shard, stage, renderer, environments)
        return all(
            sample
            for tree in _trees(shard, [stage])
            for _, sample in sampler.cached(sampler.draws(tree.task, brancher.branch(tree)[1]))
        )


def _takes(stages: Sequence[Stage], task: Task) -> bool:
    return any(stage.applies_to(task.environment, task.family) for stage in stages)


def _trees(shard: Shard, stages: Sequence[Stage]) -> Iterator[TaskTree]:
    """Of the tasks that these stages take, as earlier jobs have grown them."""
    above = ancestors(shard.config, stages[0])
    return (tree for tree in task_trees(shard, above) if _takes(stages, tree.task))


async def _grow_until_agreed(shard: Shard, stages: Sequence[Stage], threads: int) -> None:
    while await _grow(shard, stages, threads):
        say("Another run may have sampled the same rows. The first stored counts, so they are read again.")


async def _grow(shard: Shard, written: Sequence[Stage], threads: int) -> bool:
    """Returns whether another run stored some of the same rows meanwhile."""
    config, label = shard.config, shard.label("all stages" if len(written) > 1 else written[0].name)
    stages = Plan(config).grown_for(shard.tree, [stage.name for stage in written])
    faults = Faults(shard, written, *SAMPLED_TABLES)
    shard = faults.shard
    tasks = sum(_takes(written, task) for task in shard.tasks().values())
    spender = _Spender(shard, written, tasks)
    purse, finished = spender.purse, 0
    async with AsyncExitStack() as stack:
        tables = [stack.enter_context(_StageTables(shard, stage)) for stage in written]
        environments = stack.enter_context(Environments.of(config, threads))
        environments.setup = replace(environments.setup, names_mistakes=False)  # too slow to hold a GPU for
        judges = stack.enter_context(Judges(environments))
        caches: dict[Path, RowCache[Any]] = {}
        pool, levels = EnginePool(threads, Storage(config.cache_folder, shard.layout.spending)), []
        for stage in stages:
            files, renderer = model_files(config, shard.tree.round, stage.name), renderer_for(shard, stage)
            engine_log = shard.layout.log(f"engine.{shard.tree.name}.{stage.name}.{shard.index}")
            engine = pool.engine(config.models[stage.model], files, engine_log, shard.tree.round.name)
            cache = stage_cache(config, stage, files.fingerprint)
            if cache.folder not in caches:
                caches[cache.folder] = stack.enter_context(cache)
            sampler = Sampler(
                config, stage, renderer, environments[stage.environment], engine, caches[cache.folder]
            )
            branch = brancher_for(shard, stage, renderer, environments).branch
            grades = spender.is_adaptive or is_read_below(config, stage, stages)
            grader = None
            if grades or stage.environment in environments.defined:
                grader = stack.enter_context(closing(StageGrader(config, stage, judges)))
            tally = await stack.enter_async_context(
                Tally(config, stage, sampler.counts, judges, is_graded=grades)
            )
            levels.append(Level(stage, branch, sampler, grader if grades else None, tally.add, grader))
            share_counts(stage.name, sampler.counts)
        await stack.enter_async_context(pool)
        progress = Progress(
            f"{label}, budget" if purse else f"{label}, tasks",
            purse.limit if purse else tasks,
            lambda: f"; {sum(level.sampler.counts['drawn'] for level in levels):,} new samples so far",
        )

        def finish(tree: TaskTree) -> None:
            nonlocal finished
            for each in tables:
                each.add(tree)
            finished += 1

        def tick() -> None:
            """Under a budget the trees wait for each other, so their number says little."""
            progress.reach(min(purse.spent, purse.limit) if purse else finished)

        trees = _trees(shard, written)
        trial = Trial(
            is_needed=any(stage.environment in environments.defined and not stage.selects for stage in stages)
            or any(
                stage.prompt not in builtin_templates()
                for stage in stages
                if ancestors(config, stage) and not stage.selects
            )
        )
        await grow_all(
            trees, levels, spender, finish, pool.changed, tick, faults, trial, all_at_once=purse is not None
        )
        faults.settle()
        was_raced = judges.was_raced() or any(cache.was_raced() for cache in caches.values())
    for level, own in zip(levels, tables, strict=False):
        _report(shard, level, own.endings, own.variety)
    if config.budget and purse:
        unit = "tokens" if config.budget.tokens else "samples"
        wanting = f", and {purse.refused:,} groups wanted more" if purse.refused else ""
        say(f"{label}: {purse.spent:,} of the budget's {config.budget.limit:,} {unit} are spent{wanting}")
    return was_raced


class _Spender:
    """Asks where to draw more, and has the budget, if there is one, decide."""

    def __init__(self, shard: Shard, stages: Sequence[Stage], tasks: int) -> None:
        self._names = {stage.name for stage in stages}
        config, adaptive = shard.config, [stage.name for stage in stages if stage.is_adaptive]
        self._pair_sets = Plan(config).asking_for_more(shard.tree, self._names)
        self._mixed = [name for name in mixed_stages(config) if name in adaptive]
        self.is_adaptive = bool(self._pair_sets or self._mixed)
        self.purse = Purse(config.budget, tasks) if config.budget and self.is_adaptive else None

    async def __call__(self, tree: TaskTree) -> list[Wish]:
        # A task that is in no export would pay for nothing.
        wishes = (
            undecided(tree, self._pair_sets, self._mixed) if self.is_adaptive and tree.task.trainable else []
        )
        wishes = [wish for wish in wishes if any(node.stage in self._names for node in wish.nodes)]
        return await self.purse.grant(tree, wishes) if self.purse else wishes

    async def withdraw(self, tree: TaskTree) -> None:
        if self.purse:
            await self.purse.grant(tree, [])


class _StageTables(ExitStack):
    """Writes one stage's rows of each finished tree, and counts what a user should hear of."""

    def __init__(self, shard: Shard, stage: Stage) -> None:
        super().__init__()
        self._name = stage.name
        self.endings, self.variety = Counter[str](), Counter[bool]()
        self._writers: dict[str, TableWriter[Any]] = {
            table: self.enter_context(TableWriter(shard.stage_path(stage.name, table), kind))
            for table, kind in zip(SAMPLED_TABLES, (Prompt, Node, Sample), strict=True)
        }

    def add(self, tree: TaskTree) -> None:
        samples = tree.samples_of(self._name)
        rows: dict[str, Iterator[object]] = {
            "prompts": (prompt for prompt in tree.prompts.values() if prompt.stage == self._name),
            "nodes": iter(tree.nodes_of(self._name)),
            "samples": map(tree.with_tokens, samples),
        }
        for table, writer in self._writers.items():
            writer.add(rows[table])
        self.endings.update(sample.finish_reason for sample in samples)
        for _, group in itertools.groupby(samples, attrgetter("group_id")):
            drawn = [(s.text, s.turns) for s in group if s.temperature and s.finish_reason not in NO_REPLY]
            if len(drawn) > 1:
                self.variety[any(each != drawn[0] for each in drawn)] += 1


def _report(shard: Shard, level: Level, endings: Counter[str], variety: Counter[bool]) -> None:
    label, counts = shard.label(level.stage.name), level.sampler.counts
    log(f"{label}: {counts['reused']:,} rows reused, {counts['new']:,} new")
    if endings["context"]:
        say(f"{label}: {endings['context']:,} samples ran out of context")
    if endings["content_filter"]:
        say(f"{label}: a content filter refused {endings['content_filter']:,} samples")
    if endings["length"]:
        log(f"{label}: {endings['length']:,} of {endings.total():,} replies were cut off")
    if (identical := variety[False]) and not level.stage.selects:  # a selector should agree with itself
        hint = "" if variety[True] else ". Check that the engine honours the temperature and the seed"
        (say if hint else log)(
            f"{label}: {identical:,} of {variety.total():,} groups hold only identical samples{hint}"
        )
    # This file tells the next run to ask the server whether its context has grown.
    path = shard.layout.walls(shard.tree.name, level.stage.name, shard.index)
    if walls := level.sampler.shelf.walls:
        write_json(path, list(walls.values()))
        say(
            f"{label}: the server's context was too small for some rows. "
            "Raise it and run again, and those rows will be drawn again."
        )
    else:
        path.unlink(missing_ok=True)


def _run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Turns signals into a cancellation, so engines stop and rows are kept. Only Ctrl-C drops requests."""

    async def main() -> None:
        task = asyncio.ensure_future(work)

        def stop(number: int) -> None:
            if number == signal.SIGINT:
                in_flight.drop_all()
            if not task.cancelling():
                task.cancel()

        hangs_up = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # not under `nohup`
        for number in [signal.SIGTERM, signal.SIGINT] + [signal.SIGHUP] * hangs_up:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await task

    try:
        asyncio.run(main())
    except asyncio.CancelledError:
        raise InfrastructureError(
            "Stopped from outside, as by Ctrl-C, a cancellation, a time limit or the end of its run."
        ) from None
    except ExceptionGroup as failures:
        first = first_of(failures)
        raise first from first.__cause__
