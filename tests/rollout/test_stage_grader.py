"""Grading beside the event loop."""

import asyncio
import gc
import threading

from rollmill.core.errors import InfrastructureError
from rollmill.core.plan import Plan
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.shard import shards
from support.cast import pipeline
from support.project import Project


def test_grading_that_nobody_awaits_any_more_ends_in_silence(tmp_path, server, caplog):
    config = Project(tmp_path, train=1, **pipeline(server)).grow()
    (shard,) = shards(config, Plan(config).trees[0])
    sample = next(shard.samples("planner"))
    started, stopped = threading.Event(), threading.Event()

    def judge(submissions):
        started.set()
        stopped.wait()
        raise InfrastructureError("Grading was stopped.")

    async def abandon():
        grader = StageGrader(config, config.stages[0], {"sql": judge})
        waiting = asyncio.create_task(grader.grade_soon(shard.tasks()[sample.task_id], [sample]))
        await asyncio.to_thread(started.wait)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.wait([waiting])
        stopped.set()
        await asyncio.sleep(0.1)
        grader.close()

    asyncio.run(abandon())
    gc.collect()
    assert "never retrieved" not in caplog.text
