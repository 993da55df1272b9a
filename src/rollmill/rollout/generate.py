"""The job that samples. It runs the loop over some stages, and writes their prompts, nodes and samples.

It grades only what a later prompt or the next draw needs, or what a judge's weights must be loaded for. It
leaves the tables of grades to a job on a CPU.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors, is_read_below
from rollmill.core.config.stages import Stage
from rollmill.core.errors import RollmillError
from rollmill.core.generation import NO_REPLY
from rollmill.core.plan import Plan
from rollmill.core.progress import Progress, log, say, share_counts
from rollmill.core.records import Node, Prompt, Sample
from rollmill.core.task import Task
from rollmill.engines.sharing import sharing_key
from rollmill.environments.graders import Graders
from rollmill.environments.loader import Environments
from rollmill.prompts.templates import builtin_templates
from rollmill.rollout.ask import Asker, job_pool
from rollmill.rollout.dry_run import idle_sampler
from rollmill.rollout.extra_draws import Allocator
from rollmill.rollout.grade import StageGrader, count_right
from rollmill.rollout.loop import Canaries, Level, grow_all
from rollmill.rollout.render import brancher_for, renderer_for
from rollmill.rollout.sampler import Sampler, stage_cache
from rollmill.rollout.shard import Faults, Shard, model_files, run_until_signalled
from rollmill.rollout.tree import TaskTree, task_trees
from rollmill.store.atomic import write_json
from rollmill.store.cache import RowCache
from rollmill.store.layout import SAMPLED_TABLES
from rollmill.store.tables import TableWriter

SPOT_CHECK_AFTER_S = 10.0
SPOT_CHECKED_TASKS = 200


def generate(shard: Shard, names: Sequence[str], threads: int = 1, *, may_load: bool = True) -> None:
    """Unless it `may_load` weights, it stops at the first sample that it would need them for."""
    stages = [shard.stage(name) for name in names]

    async def grow_until_agreed() -> None:
        while await _grow(shard, stages, threads, may_load=may_load):
            say(
                "Another run may have sampled the same rows. The first stored counts, so they are read again."
            )

    run_until_signalled(grow_until_agreed())


def starts_cached(shard: Shard, names: Sequence[str]) -> bool:
    """Whether the cache holds every sample that the job wants before it grades one. This grades nothing."""
    config = shard.config
    with Environments.of(config) as environments:
        for stage in map(shard.stage, names):
            if any(above.name in names for above in ancestors(config, stage)):
                continue
            files, renderer = model_files(config, shard.tree.round, stage.name), renderer_for(shard, stage)
            sampler = idle_sampler(config, stage, files, renderer, environments[stage.environment])
            brancher = brancher_for(shard, stage, renderer, environments)
            for tree in _trees(shard, [stage]):
                draws = sampler.draws(tree.task, brancher.branch(tree)[1])
                if not all(sample for _, sample in sampler.cached(draws)):
                    return False
    return True


def _takes(stages: Sequence[Stage], task: Task) -> bool:
    return any(stage.applies_to(task.environment, task.family) for stage in stages)


def _trees(shard: Shard, stages: Sequence[Stage]) -> Iterator[TaskTree]:
    """Of the tasks that these stages take, as earlier jobs have grown them."""
    above = ancestors(shard.config, stages[0])
    return (tree for tree in task_trees(shard, above) if _takes(stages, tree.task))


async def _grow(shard: Shard, written: Sequence[Stage], threads: int, *, may_load: bool) -> bool:
    """Returns whether another run stored some of the same rows meanwhile."""
    config, label = shard.config, shard.label("all stages" if len(written) > 1 else written[0].name)
    stages = Plan(config).grown_for(shard.tree, [stage.name for stage in written])
    faults = Faults(shard, written, *SAMPLED_TABLES)
    shard = faults.shard
    tasks = sum(_takes(written, task) for task in shard.tasks().values())
    allocator = Allocator(Plan(config), shard.tree, [stage.name for stage in written], tasks)
    budget, finished, samplers = allocator.budget, 0, list[Sampler]()
    async with AsyncExitStack() as stack:
        tables = [stack.enter_context(_StageTables(shard, stage)) for stage in written]
        environments = stack.enter_context(Environments.of(config, threads))
        environments.setup = replace(environments.setup, names_mistakes=False)  # too slow to hold a GPU for
        pool = job_pool(shard, threads, may_load=may_load)
        asker = Asker.of(shard, environments.asked(stages), pool)
        graders = stack.enter_context(Graders(environments, asker))
        caches: dict[Path, RowCache[Any]] = {}
        levels = []
        for stage in stages:
            files, renderer = model_files(config, shard.tree.round, stage.name), renderer_for(shard, stage)
            engine_log = shard.layout.log(f"engine.{shard.tree.name}.{stage.name}.{shard.index}")
            engine = pool.engine(
                config.models[stage.model],
                files,
                engine_log,
                shard.tree.round.name,
                sharing_key(Plan(config), shard.tree.round, stage),
            )
            cache = stage_cache(config, stage, files.fingerprint)
            if cache.folder not in caches:
                caches[cache.folder] = stack.enter_context(cache)
            sampler = Sampler(
                config, stage, renderer, environments[stage.environment], engine, caches[cache.folder], asker
            )
            branch = brancher_for(shard, stage, renderer, environments).branch
            grades = allocator.is_adaptive or is_read_below(config, stage, stages)
            judges = [config.models[name] for name in environments.asked([stage], in_episodes=False)]
            grades |= any(judge.loads_weights for judge in judges)  # the grade job has no GPU
            grader = None
            if grades or stage.environment in environments.defined:
                grader = stack.enter_context(closing(StageGrader(config, stage, graders)))
            tally = await stack.enter_async_context(
                _Tally(config, stage, sampler.counts, graders, is_checked=not (grades or judges))
            )
            levels.append(Level(stage, branch, sampler, grader, grades, tally.add))
            samplers.append(sampler)
            share_counts(stage.name, sampler.counts)
        await stack.enter_async_context(pool)
        await stack.enter_async_context(asker)
        progress = Progress(
            f"{label}, budget" if budget else f"{label}, tasks",
            budget.limit if budget else tasks,
            lambda: f"; {sum(each.counts['drawn'] for each in samplers):,} new samples so far",
        )

        def finish(tree: TaskTree) -> None:
            nonlocal finished
            for each in tables:
                each.add(tree)
            finished += 1

        def tick() -> None:
            """Under a budget the trees wait for each other, so their number says little."""
            progress.reach(min(allocator.spent, budget.limit) if budget else finished)

        trees = _trees(shard, written)
        canaries = Canaries(
            are_needed=any(
                stage.environment in environments.defined and not stage.selects for stage in stages
            )
            or any(
                stage.prompt not in builtin_templates()
                for stage in stages
                if ancestors(config, stage) and not stage.selects
            )
        )
        await grow_all(trees, levels, allocator, finish, pool.changed, tick, faults, canaries)
        faults.settle()
        was_raced = graders.was_raced() or asker.was_raced() or any(c.was_raced() for c in caches.values())
    for stage, sampler, own in zip(written, samplers, tables, strict=False):
        _report(shard, stage, sampler, own.endings, own.variety)
    if budget:
        unit = "tokens" if budget.tokens else "samples"
        wanting = f", and {allocator.refused:,} groups wanted more" if allocator.refused else ""
        say(f"{label}: {allocator.spent:,} of the budget's {budget.limit:,} {unit} are spent{wanting}")
    return was_raced


class _Tally:
    """Counts how a stage fares. Where a later job grades, a spot check shows a bad prompt early."""

    def __init__(
        self, config: Config, stage: Stage, counts: Counter[str], graders: Graders, *, is_checked: bool
    ) -> None:
        self._config, self._stage, self._graders = config, stage, graders
        self._counts, self._started = counts, time.monotonic()
        # An episode's tests are too heavy to run on the side.
        is_checked &= stage.output == "answer" and not stage.many_turn
        self._room = SPOT_CHECKED_TASKS * is_checked
        self._unchecked: list[tuple[Task, Sequence[Sample]]] = []
        self._grader: StageGrader | None = None
        self._checking: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        if self._checking:
            self._checking.cancel()
        if self._grader:
            self._grader.close()

    def add(self, tree: TaskTree, samples: Sequence[Sample]) -> None:
        """As they arrive, since under a budget no tree may end until the job does."""
        self._counts["cut_off"] += sum(sample.finish_reason == "length" for sample in samples)
        first = [sample for sample in samples if not sample.extra]
        self._counts.update(
            count_right(tree.grades[s.sample_id] for s in first if s.sample_id in tree.grades)
        )
        if self._room and first and first[0].sample_id not in tree.grades:
            self._room -= 1
            self._unchecked.append((tree.task, first))
        is_idle = not self._checking or self._checking.done()
        if self._unchecked and is_idle and time.monotonic() - self._started >= SPOT_CHECK_AFTER_S:
            self._checking = asyncio.create_task(self._check())

    async def _check(self) -> None:
        with suppress(RollmillError):  # the grade job will meet the same fault, and report it
            self._grader = self._grader or StageGrader(self._config, self._stage, self._graders)
            while self._unchecked:
                self._counts.update(count_right(await self._grader.grade_soon(*self._unchecked.pop(0))))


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


def _report(
    shard: Shard, stage: Stage, sampler: Sampler, endings: Counter[str], variety: Counter[bool]
) -> None:
    label, counts = shard.label(stage.name), sampler.counts
    log(f"{label}: {counts['reused']:,} rows reused, {counts['new']:,} new")
    if endings["context"]:
        say(f"{label}: {endings['context']:,} samples ran out of context")
    if endings["content_filter"]:
        say(f"{label}: a content filter refused {endings['content_filter']:,} samples")
    if endings["length"]:
        log(f"{label}: {endings['length']:,} of {endings.total():,} replies were cut off")
    if (identical := variety[False]) and not stage.selects:  # a selector should agree with itself
        hint = "" if variety[True] else ". Check that the engine honours the temperature and the seed"
        (say if hint else log)(
            f"{label}: {identical:,} of {variety.total():,} groups hold only identical samples{hint}"
        )
    # This file tells the next run to ask the server whether its context has grown.
    path = shard.layout.context_limit(shard.tree.name, stage.name, shard.index)
    limit = sampler.stored.context_limit
    if limit is not None and shard.config.models[stage.model].engine == "server":
        write_json(path, limit)
        say(
            f"{label}: the server's context was too small for some rows. "
            f"Raise it{'' if limit else ', give the new one as `context_length`,'} and run again, "
            "and those rows will be drawn again."
        )
    else:
        path.unlink(missing_ok=True)
