"""What a sampling job holds in memory, and what a slow request holds up."""

import asyncio
import gc
import time

from rollmill.environments.graders import Grader
from rollmill.rollout import grade, loop
from rollmill.rollout.tree import TaskTree
from support.project import Project, question, served
from support.scripted_server import Reply, ScriptedServer

TASKS = 60


def long_replies(folder, server):
    stages = [{"name": "planner", "model": "m", "prompt": "planner", "k": 2, "max_tokens": 3000}]
    project = Project(folder, models={"m": served(server)}, stages=stages)
    project.write_questions("train", [question(1) | {"question": f"Is it {n}?"} for n in range(TASKS)])
    return project


def long_reply(seed, **more):
    return Reply(f"{seed} {'word ' * 2000}", token_ids=list(range(seed % 7, 2500)), **more)


def samples(project):
    return project.table("round0/train/stages/planner/samples/*").to_dicts()


def test_a_slow_request_holds_up_no_other_and_changes_no_table(tmp_path, monkeypatch):
    asked, seen, give_up_at = set(), [], time.monotonic() + 120

    def is_released():
        if not seen and (len(asked) == TASKS or time.monotonic() > give_up_at):
            seen.extend([len(asked), sum(type(each) is TaskTree for each in gc.get_objects())])
        return bool(seen)

    def reply(model, prompt, seed):
        asked.add(prompt)
        return long_reply(seed, held_until=lambda: "Is it 0?" not in prompt or is_released())

    with ScriptedServer(lambda model, prompt, seed: long_reply(seed)) as server:
        (prompt := long_replies(tmp_path / "prompt", server)).grow()
    monkeypatch.setattr(loop, "GROWING_BYTES", 500_000)
    monkeypatch.setattr(loop, "FINISHED_BYTES", 200_000)
    gc.collect()
    with ScriptedServer(reply) as server:
        (slow := long_replies(tmp_path / "slow", server)).grow()
    asked_meanwhile, in_memory = seen
    assert asked_meanwhile == TASKS and in_memory < TASKS / 3
    assert samples(slow) == samples(prompt)


def test_the_bound_holds_before_any_tree_has_shown_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "GROWING_BYTES", 500_000)
    with ScriptedServer(lambda model, prompt, seed: long_reply(seed), latency_s=0.05) as server:
        long_replies(tmp_path, server).grow()
    assert 1 < server.peak_requests <= 8  # a tree takes about 70 kB


def test_a_servers_answers_are_freed_without_waiting_for_the_collector(tmp_path):
    gc.collect()
    gc.disable()
    try:
        with ScriptedServer(lambda model, prompt, seed: long_reply(seed)) as server:
            long_replies(tmp_path, server).grow()
        ended = [each for each in gc.get_objects() if type(each) is asyncio.Task and each.done()]
    finally:
        gc.enable()
    answers = [each.result() for each in ended if not each.cancelled() and not each.exception()]
    assert not any(isinstance(answer, bytes) and b"word" in answer for answer in answers)


def test_the_grade_job_holds_only_some_replies_at_once(tmp_path, monkeypatch):
    held, call = [], Grader.__call__

    def measured(grader, submissions):
        held.append(sum(len(each.content) for each in submissions))
        return call(grader, submissions)

    monkeypatch.setattr(grade, "BATCH_CHARACTERS", 100_000)
    monkeypatch.setattr(Grader, "__call__", measured)
    with ScriptedServer(lambda model, prompt, seed: long_reply(seed)) as server:
        (project := long_replies(tmp_path, server)).grow()
    assert max(held) < 120_000 < sum(held)
    grades = project.table("round0/train/stages/planner/grades/*")
    assert grades["sample_id"].to_list() == [each["sample_id"] for each in samples(project)]
