"""A user's grades are computed once, and feedback only where it is read."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rollmill import TaskRewarder, read_tasks
from rollmill.cli.cache import cache
from rollmill.core.config.environments import Grading
from rollmill.core.errors import UserCodeError
from rollmill.core.task import Task
from rollmill.environments import graders
from rollmill.environments.base import Setup
from rollmill.environments.graders import Grader, Submission
from rollmill.environments.loader import Definition
from rollmill.store.cache import namespaces
from support.waiting import wait_until

DICE = """\
import os, random, time, rollmill
class Dice(rollmill.Environment):
    def __init__(self, key=None):
        pass
    def installed(self):
        return os.path.exists("repaired")
    def roll(self, method, answer):
        with open(method, "a") as calls:
            print(answer, file=calls)
        if answer == f"{method} hangs":
            time.sleep(600)
        return random.random() / (answer != f"{method} fails")
    def score(self, task, answer):
        return self.roll("score", answer)
    def feedback(self, task, answer):
        return str(self.roll("feedback", answer))
"""
BATCHED = f"""{DICE}\
    def score_batch(self, tasks, answers):
        return map(self.score, tasks, answers)
"""
TASK = Task(task_id="one", split="train", family="", question="?", target_json='{"answer": 1}')


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dice.py").write_text(DICE)


def grader(name="dice", options=None, sandbox=None, cache="cache", **setup):
    definition = Definition("dice.py:Dice", options or {}, str(Path.cwd()), sandbox or {})
    return closing(Grader(name, definition, Setup(cache=Path(cache).absolute(), **setup)))


def said(*replies, task=TASK, feedback=False):
    return [Submission(task, reply, wants_feedback=feedback) for reply in replies]


def job(submissions, **settings):
    with grader(**settings) as grade:
        return [outcome for _, outcome in grade(submissions)]


def calls(method):
    return Path(method).read_text().splitlines() if Path(method).exists() else []


@pytest.mark.parametrize("source", [DICE, BATCHED], ids=["score", "score_batch"])
def test_jobs_share_a_grade_and_add_feedback_without_scoring_again(source):
    Path("dice.py").write_text(source)
    first = job(said("a", "b", "a"), jobs=2)
    assert calls("feedback") == []
    mixed = said("a", "c", "", feedback=True) + said("b", "c")
    a, c, empty, b, bare_c = second = job(mixed)
    assert (a.reward, b, c.reward) == (first[0].reward, first[1], bare_c.reward)
    assert [bool(each.feedback) for each in (a, c, b, bare_c)] == [True, True, False, False]
    assert empty.feedback == "No answer was found."
    assert job(mixed) == second
    assert (sorted(calls("score")), calls("feedback")) == (["a", "b", "c"], ["a", "c"])


def test_threads_of_one_job_score_an_answer_once(monkeypatch):
    monkeypatch.setattr(graders, "REMEMBERED_BYTES", 2000)
    with grader(jobs=2) as grade, ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(grade, [said(*"abcdef")] * 8)
    assert others == [first] * 7
    assert sorted(calls("score")) == list("abcdef")


def test_whatever_may_change_a_grade_is_in_its_key_and_no_secret_is_stored():
    job(said("a"))
    job(said("a"), options={"key": "sk-hush"})
    job(said("a"), sandbox={"env": {"TOKEN": "sk-hush"}})
    job(said("a", task=replace(TASK, target_json='{"answer": 2}')))
    job([Submission(TASK, "a", revises=True)])
    Path("repaired").touch()
    job(said("a"))
    Path("dice.py").write_text(BATCHED)
    job(said("a"))
    assert len(calls("score")) == 7
    assert not any(b"sk-hush" in path.read_bytes() for path in Path("cache").rglob("*") if path.is_file())


@pytest.mark.parametrize("method", ["score", "feedback"])
@pytest.mark.parametrize(("fault", "cause"), [("fails", "ZeroDivisionError"), ("hangs", "after 2 s")])
def test_a_fault_is_not_stored_and_what_came_before_it_is(method, fault, cause):
    for _ in range(2):
        with pytest.raises(UserCodeError, match=f"Dice.{method} failed on task 'one', at .*dice.py.*{cause}"):
            job(said("a", f"{method} {fault}", feedback=True), grading=Grading(timeout_s=2))
    assert calls(method) == ["a", f"{method} {fault}", f"{method} {fault}"]
    assert method == "score" or len(calls("score")) == 2


def test_a_killed_job_keeps_the_grades_that_it_finished():
    program = f"import runpy; t = runpy.run_path({__file__!r}); t['job'](t['said']('a', 'score hangs'))"
    with subprocess.Popen([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {program}"]) as killed:
        try:
            wait_until(lambda: any(Path("cache").glob("grades/dice/[0-9]*.parquet")))
        finally:
            killed.kill()
    job(said("a"))
    assert calls("score").count("a") == 1


def test_pruning_an_environments_namespace_has_only_its_answers_graded_again():
    names = ["loaded-dice", "loaded-dice-2"]
    for name in names:
        job(said(name), name=name)
    assert "grades/loaded-dice-2" in CliRunner().invoke(cache, ["--cache", "cache"]).output
    assert CliRunner().invoke(cache, ["prune", "grades/loaded-dice", "--cache", "cache"]).exit_code == 0
    assert [(namespace.name, namespace.rows) for namespace in namespaces(Path("cache"))] == [
        ("grades/loaded-dice-2", 1)
    ]
    for name in names:
        job(said(name), name=name)
    assert calls("score") == [*names, "loaded-dice"]


def test_the_reward_stores_nothing_and_asks_for_no_feedback():
    Path("rows.jsonl").write_text('{"task_id": "one", "question": "?", "answer": 1}\n')
    reward = TaskRewarder(read_tasks("rows.jsonl", environment="dice.py:Dice"), jobs=1)
    assert reward(completions=["a"], task_id=["one"]) != reward(completions=["a"], task_id=["one"])
    assert calls("feedback") == []


@pytest.mark.parametrize(("reply", "differs"), [("a", True), ("", False)])
def test_a_job_can_tell_that_another_stored_a_different_grade_first(reply, differs):
    with grader() as slow:
        slow(said("b"))
        first = job(said(reply), cache="cache/../cache")  # under one name they would share an index
        ((_, own),) = slow(said(reply))
        assert slow.was_raced() == ([own] != first) == differs
    assert job(said(reply)) == first


def test_each_call_has_the_whole_time_limit_and_a_worker_may_wait_between_batches():
    Path("dice.py").write_text(DICE.replace("return random.random()", "return time.sleep(0.3) or 1"))
    with grader(grading=Grading(timeout_s=1.5)) as grade:
        assert len(grade(said(*"abcdefg"))) == 7
        time.sleep(1.6)
        assert grade(said("h"))[0].outcome.correct


def test_an_own_grade_method_may_give_numpy_numbers_and_is_told_of_an_unfit_outcome():
    own = """\
    def grade(self, attempts):
        import dataclasses, numpy
        one = numpy.float32(1)
        (outcome,), ((_, answer),) = super().grade(attempts), attempts
        return [dataclasses.replace(outcome, reward=one, correct=one > 0, status=answer)]
"""
    Path("dice.py").write_text(DICE + own)
    (outcome,) = job(said("ok", feedback=True))
    assert outcome.reward == 1 and outcome.feedback
    assert job(said("ok", feedback=True)) == [outcome]
    with pytest.raises(UserCodeError, match=r"unfit outcome.*status"):
        job(said("great"))


def test_a_worker_that_starts_after_feedback_was_removed_still_answers():
    Path("dice.py").write_text(DICE.replace("random.random()", "os.getpid()"))
    with grader() as grade:
        ((_, first),) = grade(said("a"))
        Path("dice.py").write_text(DICE.partition("    def feedback")[0])
        os.kill(worker := int(first.reward), signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        assert grade(said("a", feedback=True)) == [("a", first)]
