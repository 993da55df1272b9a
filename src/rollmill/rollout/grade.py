"""Grades a stage's answers by execution, or reads its critiques."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors, is_read_below
from rollmill.core.config.stages import Stage
from rollmill.core.errors import TaskFault
from rollmill.core.progress import share_counts
from rollmill.core.records import UNFINISHED_THOUGHT, Grade, Sample
from rollmill.core.task import Task
from rollmill.environments.graders import Graded, Graders, Submission
from rollmill.environments.loader import Environments
from rollmill.prompts.replies import parse_reply, read_critique
from rollmill.rollout.ask import Asker, job_pool
from rollmill.rollout.shard import Faults, Shard, run_until_signalled
from rollmill.rollout.tournament import grade_choices
from rollmill.rollout.tree import ByTask, task_trees
from rollmill.store.tables import write_rows

LANES = 4  # batches at once, so that one slow answer does not hold up every tree
JUDGED_LANES = 64  # which mostly wait, and must keep a judge busy meanwhile
GATHER_S = 0.01
BATCH_CHARACTERS = 30_000_000  # of the replies that the grade job holds at once

Waiting = tuple[Task, Sequence[Sample], "asyncio.Future[list[Grade] | None]"]


def grade(shard: Shard, names: Sequence[str], threads: int = 1) -> None:
    """What the generate job executed is found in the cache."""

    def grade_all(graders: Graders) -> None:
        for name in names:
            _grade_stage(shard, name, graders)

    async def with_judges(environments: Environments, judges: Sequence[str]) -> None:
        """A signal then stops it only once the verdicts that are paid for have been stored."""
        asker = Asker.of(shard, judges, pool := job_pool(shard, threads, may_load=False))
        with Graders(environments, asker) as graders:
            async with pool, asker:
                await asyncio.to_thread(grade_all, graders)

    with Environments.of(shard.config, threads) as environments:
        if judges := environments.asked(map(shard.stage, names), in_episodes=False):
            run_until_signalled(with_judges(environments, judges))
        else:
            with Graders(environments) as graders:
                grade_all(graders)


def _grade_stage(shard: Shard, name: str, graders: Graders) -> None:
    stage = shard.stage(name)
    shard = (faults := Faults(shard, [stage], "grades")).shard
    tasks = shard.tasks()
    if stage.selects:
        grades = list(_stored_choices(shard, stage))
        faults.settle()
        share_counts(name, count_right(grades))
        write_rows(shard.stage_path(name, "grades"), Grade, grades)
        return
    extra = set[str]()  # drawn until one was right or wrong, and so no measure of accuracy

    def samples() -> Iterator[Sample]:
        for sample in shard.samples(name, tokens=False):
            extra.update([sample.sample_id] * sample.extra)
            yield sample

    def one_by_one(grader: StageGrader) -> Iterator[Grade]:
        for task_id, own in itertools.groupby(samples(), attrgetter("task_id")):
            faults.start_another()
            with faults.trying(task_id):
                yield from grader.grade((tasks[task_id], each) for each in own)

    grader = StageGrader(shard.config, stage, graders)
    try:
        grades = []
        for batch in _batches(samples()):
            grades += grader.grade((tasks[each.task_id], each) for each in batch)
    except TaskFault:
        grades = list(one_by_one(grader))
    faults.settle()
    share_counts(name, count_right(grade for grade in grades if grade.sample_id not in extra))
    write_rows(shard.stage_path(name, "grades"), Grade, grades)


def _batches(samples: Iterable[Sample]) -> Iterator[Iterator[Sample]]:
    characters = 0

    def number(sample: Sample) -> int:
        nonlocal characters
        characters += len(sample.text)
        return characters // BATCH_CHARACTERS

    return (batch for _, batch in itertools.groupby(samples, number))


def count_right(grades: Iterable[Grade]) -> dict[str, int]:
    scored = [grade for grade in grades if grade.correct is not None]
    counts = {"graded": len(scored), "right": sum(bool(grade.correct) for grade in scored)}
    unjudged = sum(grade.correct_assumed and grade.reward not in (-1, 0, 1) for grade in scored)
    return counts | ({"unjudged": unjudged} if unjudged else {})


def _stored_choices(shard: Shard, stage: Stage) -> Iterator[Grade]:
    nodes, samples = ByTask(shard.nodes(stage.name)), ByTask(shard.samples(stage.name, tokens=False))
    for tree in task_trees(shard, ancestors(shard.config, stage)):
        tree.samples.update((each.sample_id, each) for each in samples.take(tree.task.task_id))
        yield from grade_choices(tree, nodes.take(tree.task.task_id))


class StageGrader:
    def __init__(self, config: Config, stage: Stage, graders: Graders) -> None:
        self._stage, self._grader = stage, graders[stage.environment] if stage.output == "answer" else None
        self._revises = any(above.output == "answer" for above in ancestors(config, stage))
        self._is_followed = is_read_below(config, stage, config.stages)
        self._waiting: list[Waiting] = []
        self._lanes: set[asyncio.Task[None]] = set()
        is_own = stage.environment in config.environments
        is_judged = is_own and graders.environments.asked([stage], in_episodes=False)
        self._most_lanes = JUDGED_LANES if is_judged else LANES
        self._threads = ThreadPoolExecutor(self._most_lanes, "grader")

    def grade(self, samples: Iterable[tuple[Task, Sample]]) -> list[Grade]:
        read = (self._read(task, sample) for task, sample in samples)
        if not self._grader:
            return [self._critique(fields, said.content or "") for fields, said in read]
        rows = list(read)
        graded = self._grader([said for _, said in rows])
        return [_grade_of(fields, each) for (fields, _), each in zip(rows, graded, strict=True)]

    async def grade_soon(self, task: Task, samples: Sequence[Sample]) -> list[Grade]:
        """Off the event loop, in one batch with those of the other trees that are waiting."""
        if not self._grader or not samples:
            return self.grade((task, sample) for sample in samples)
        loop = asyncio.get_running_loop()
        graded: asyncio.Future[list[Grade] | None] = loop.create_future()
        self._waiting.append((task, samples, graded))
        if len(self._waiting) == 1 and len(self._lanes) < self._most_lanes:
            self._lanes.add(asyncio.create_task(self._work()))
        return await graded or await loop.run_in_executor(
            self._threads, self.grade, [(task, sample) for sample in samples]
        )

    def close(self) -> None:
        for lane in self._lanes:
            lane.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, task: Task, sample: Sample) -> tuple[dict[str, Any], Submission]:
        """The fields of its grade that no environment decides, and what it hands in."""
        reply = parse_reply(sample.text, sample.open_thought)
        fields = {name: getattr(sample, name) for name in ("task_id", "stage", "group_id", "sample_id")}
        fields["flags"] = [UNFINISHED_THOUGHT] if reply.unfinished else []
        content: str | None = reply.content
        answer = sample.answer
        if sample.finish_reason == "content_filter":
            content = answer = None
            fields |= {"status": "content_filter"} | (
                {"reward": 0.0, "correct": False} if self._grader else {}
            )
        elif self._grader and self._stage.many_turn and sample.finish_reason != "submitted":
            content = None  # an episode that a limit ended has given no last word, only what it has produced
        return fields, Submission(task, content, answer, self._revises, self._is_followed)

    def _critique(self, fields: dict[str, Any], content: str) -> Grade:
        verdict, sections = read_critique(content, self._stage.sections)
        return Grade(**fields, verdict=verdict, sections=sections)

    async def _work(self) -> None:
        while self._waiting:
            await asyncio.sleep(GATHER_S)
            batch, self._waiting = self._waiting, []
            samples = [(task, sample) for task, own, _ in batch for sample in own]
            work = asyncio.get_running_loop().run_in_executor(self._threads, self.grade, samples)
            await asyncio.gather(work, return_exceptions=True)  # which cancels it along with this lane
            failure = work.exception()
            grades = iter(() if failure else work.result())
            for _, own, graded in batch:
                result = list(itertools.islice(grades, len(own)))
                if graded.done():
                    continue
                if isinstance(failure, TaskFault) and len(batch) > 1:
                    graded.set_result(None)  # each is graded alone, to see whose fault it is
                elif failure:
                    graded.set_exception(failure)
                else:
                    graded.set_result(result)
        self._lanes.discard(asyncio.current_task())


def _grade_of(fields: dict[str, Any], graded: Graded) -> Grade:
    answer, outcome = graded
    fields["flags"] += outcome.flags
    scored: dict[str, Any] = {"status": outcome.status, "reward": outcome.reward, "correct": outcome.correct}
    return Grade(
        **scored | fields,
        answer=answer,
        feedback=outcome.feedback,
        error=outcome.error,
        preview=outcome.preview,
        result_digest=outcome.result_digest,
        rule=outcome.rule,
        sqlite_version=outcome.sqlite_version,
        fragile=outcome.fragile,
        mistakes=list(outcome.mistakes),
        parts=dict(outcome.parts),
        correct_assumed=outcome.correct_assumed,
        judge_replies=list(outcome.judge_replies),
    )
