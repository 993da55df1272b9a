"""The figures in a run's status lines."""

import subprocess
import time

import pytest

from rollmill.core.progress import JobState, Position
from rollmill.report.status import Status
from rollmill.store.runs import SILENCE_S, Run, StageJobs

SAMPLING, GRADING = ["generate.0", "generate.1", "generate.2"], ["grade.0", "grade.1", "grade.2"]


def run_of(**more):
    jobs = {name: [] for name in (*SAMPLING, *GRADING)}
    return Run({}, jobs, [StageJobs("round0/train", "planner", SAMPLING, GRADING)], **more)


def test_shards_add_up_and_a_waiting_shard_counts_towards_the_time_left(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    states = {
        "generate.0": JobState(
            600,
            850,
            counts={"planner": {"drawn": 400, "tokens": 9000, "graded": 8, "right": 8}},
            spans={"planner": (700, 800), "fixer": (800, 850)},
        ),
        "grade.0": JobState(850, 860, counts={"planner": {"graded": 400, "right": 100}}),
        "generate.1": JobState(
            900,
            position=Position("tasks", 50, 100, 900),
            counts={"planner": {"drawn": 150, "reused": 50, "tokens": 1000, "graded": 100, "right": 100}},
            spans={"planner": (900, 1000)},
        ),
    }
    (line,) = Status(run_of(), states).stages()
    assert line.phase == "sampling"
    # Loading the model, drawing another stage and the queue between the shards are no part of the rate.
    assert line.detail == "600 rows, 50 reused, 50 tokens/s, 40.0% right, about 5m00s left"


@pytest.mark.parametrize(("silent_s", "is_alive"), [(1, True), (SILENCE_S + 1, False)])
def test_a_run_on_another_machine_lives_while_it_gives_signs(silent_s, is_alive):
    assert run_of(host="elsewhere", pid=2**30, seen=time.time() - silent_s).is_alive == is_alive


@pytest.mark.parametrize(("silent_s", "phase"), [(1, "sampling"), (SILENCE_S + 1, "stopped")])
def test_a_job_on_another_node_is_shown_at_work_though_its_run_was_killed(silent_s, phase):
    job = JobState(host="node7", pid=12, seen=time.time() - silent_s)
    status = Status(run_of(ending="killed"), {"generate.0": job})
    assert status.stages()[0].phase == phase
    assert ("Still at work: generate.0 (process 12 on node7)" in status.headline) == (phase == "sampling")


def test_a_run_on_this_machine_lives_as_long_as_its_process_even_if_suspended():
    assert run_of(seen=0).is_alive
    with subprocess.Popen(["true"]) as gone:
        pass
    assert not run_of(pid=gone.pid).is_alive


def test_the_steps_before_a_resume_do_not_count_towards_the_pace(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    states = {"train": JobState(900, position=Position("step", 110, 140, 900, resumed_at=100))}
    (line,) = Status(Run({}, {"train": []}, []), states).other_jobs()
    assert line.detail == "step 110/140, about 5m00s left"
