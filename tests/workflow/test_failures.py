"""What a failure costs: faulty tasks, faults of every task, and the requests that are in flight."""

import json
import re

import pytest
import yaml

from rollmill.core.errors import UserCodeError
from rollmill.engines.server.meter import CostLimitError
from support.chat_server import ChatServer
from support.project import Project

OWN = """
import time, rollmill
class Own(rollmill.Environment):
    def score(self, task, answer):
        if task.target["answer"] == "hangs":
            time.sleep(600)
        return {score}
"""


def number_in(body):
    return int(re.search(r"\d+", body["messages"][0]["content"])[0])


def echo(body, seed):
    return f"{number_in(body)}.{seed % 2}"


def sums(
    folder, server, count, *, odd=None, score="float(answer) == float(task.target['answer'])", **settings
):
    """The first stage's template fails on the question "0 x", and the second's on "0 y"."""
    (folder / "own.py").write_text(OWN.format(score=score))
    stages = []
    for name, mark in (("first", "x"), ("second", "y")):
        (folder / f"{name}.jinja").write_text(
            f"{{{{ question }}}} {name} {{{{ 1 / ('{mark}' not in question) }}}}"
        )
        stages.append({"name": name, "model": "m", "prompt": f"{name}.jinja", "environment": "own", "k": 2})
    project = Project(folder, train=0, models={"m": server.model()}, stages=stages, **settings)
    rows = [{"task_id": f"t{n}", "question": str(n), "answer": str(n)} for n in range(count)]
    project.write_questions("train", [row | (odd or {}).get(n, {}) for n, row in enumerate(rows)])
    project.settings["data"] = [{"split": "train", "path": "train.jsonl", "environment": "own"}]
    project.settings["environments"] = {"own": {"class": "own.py:Own"}}
    return project


def counted(project):
    return sum(
        json.loads(path.read_bytes())["output_tokens"] for path in project.results.glob("spending/*.json")
    )


@pytest.mark.parametrize("fuse", [False, True])
def test_one_run_names_every_faulty_task_and_its_advice_drops_them(tmp_path, fuse):
    def refuse(body):
        return (400, {"message": "Invalid prompt"}) if number_in(body) == 5 else None

    odd = {1: {"question": "1 x"}, 3: {"answer": "hangs"}, 7: {"question": "7 y"}, 27: {"answer": "none"}}
    causes = {
        1: "first.jinja failed",
        3: "had not returned",
        5: "Invalid prompt",
        7: "second.jinja",
        27: "Value",
    }
    with ChatServer(echo, refuse=refuse) as server:
        project = sums(tmp_path, server, 30, odd=odd, fuse=fuse, shards=2, grading={"timeout_s": 2})
        failed = project.rollmill("run", "--configfile", project.write_config(), check=False)
        assert failed.returncode == 1 and "Traceback" not in failed.stdout
        for report in (failed.stdout, project.rollmill("status", "-r", "results").stdout):
            named = dict(re.findall(r"^  t(\d+): (.*)", report, re.MULTILINE))
            assert named.keys() == set(map(str, causes)), report
            assert all(cause in named[str(number)] for number, cause in causes.items())
        assert not [*project.results.glob("round0/**/credit/*"), *project.results.glob("round0/**/grades/*")]
        asked = len(server.requests)
        project.settings |= yaml.safe_load(re.search(r"add `(.*)` to the config", failed.stdout)[1])
        project.run()
        assert len(server.requests) == asked
    assert project.table("round0/train/stages/second/grades/*")["task_id"].n_unique() == 25
    assert project.table("tasks")["excluded"].drop_nulls().len() == 5
    assert counted(project) == server.billed


def test_a_table_that_lacks_a_task_fails_its_run_and_the_task_is_tried_again(tmp_path):
    target = "results/round0/train/stages/first/samples/0.parquet"
    with ChatServer(
        echo, refuse=lambda body: (422, {"message": "No"}) if number_in(body) else None
    ) as server:
        project = sums(tmp_path, server, 2, fuse=False)
        failed = project.run(target, check=False)
        assert failed.returncode == 1 and "  t1: " in failed.stdout and "Traceback" not in failed.stdout
        server.refuse = None
        project.run(target)
    assert project.table("round0/train/stages/first/samples/*").height == server.generations == 4


def test_a_prompt_that_breaks_a_server_which_serves_others_is_its_tasks_fault(tmp_path):
    with ChatServer(echo, refuse=lambda body: None if number_in(body) != 1 else (500, {})) as server:
        project = sums(tmp_path, server, 12, fuse=True)
        project.settings["models"]["m"]["retries"] = 2
        with pytest.raises(UserCodeError, match=r"1 task failed:\n  t1: .*500"):
            project.grow()
    assert len(server.served) == 2 * 11


def test_a_budget_does_not_wait_for_a_faulty_task(tmp_path):
    with ChatServer(echo) as server:
        project = sums(tmp_path, server, 12, odd={2: {"answer": "none"}}, budget={"samples": 60})
        project.settings["stages"] = [project.settings["stages"][0] | {"max_k": 4}]
        project.settings["pairs"] = [{"name": "first", "stage": "first"}]
        with pytest.raises(UserCodeError, match="1 task failed:\n  t2: "):
            project.grow()


@pytest.mark.parametrize("fuse", [False, True])
def test_a_typo_in_score_buys_little_and_all_of_that_is_counted_and_kept(tmp_path, fuse):
    def slow_from_the_twelfth(body, seed):
        return {"content": echo(body, seed), "latency_s": 3 * (12 <= number_in(body) < 20)}

    with ChatServer(slow_from_the_twelfth) as server:
        project = sums(tmp_path, server, 100, score="anwser", fuse=fuse)
        del project.settings["stages"][1]
        with pytest.raises(UserCodeError, match="NameError"):
            project.grow()
        assert 10 <= len(server.requests) <= 20 and counted(project) == server.billed
        (tmp_path / "own.py").write_text(OWN.format(score=1))
        project.grow()
    assert len(server.requests) == 100


def test_one_model_at_its_max_cost_lets_the_requests_of_another_finish(tmp_path):
    def reply(body, seed):
        return {"content": echo(body, seed), "latency_s": 3 * (number_in(body) > 3)}

    with ChatServer(reply) as server:
        project = sums(tmp_path, server, 60, fuse=True)
        project.settings["models"]["m"]["concurrency"] = 5
        project.settings["models"]["dear"] = server.model(
            served_name="dear", price={"input": 0, "output": 1e6}, max_cost=50
        )
        project.settings["stages"][1]["model"] = "dear"
        with pytest.raises(CostLimitError):
            project.grow()
    assert counted(project) == server.billed and len(server.served) == len(server.requests) < 20


TOOLS = '''
    def tools(self, task):
        def share(amount: int) -> str:
            """Shares an amount out."""
            return str(amount / int(task.target["answer"]))

        return [share]
'''


def test_a_tool_that_raises_stops_only_its_task(tmp_path):
    def call_once(body, seed):
        call = {"function": {"name": "share", "arguments": '{"amount": 6}'}}
        return "1" if len(body["messages"]) > 1 else {"content": None, "tool_calls": [call]}

    with ChatServer(call_once) as server:
        project = sums(tmp_path, server, 12, odd={9: {"answer": "0"}})
        (tmp_path / "own.py").write_text(OWN.format(score=1) + TOOLS)
        project.settings["stages"] = [project.settings["stages"][0] | {"max_turns": 3}]
        with pytest.raises(UserCodeError, match=r"2 tasks failed:(\n  t[09]: The tool share failed.*){2}"):
            project.grow()
    assert sum(len(body["messages"]) > 1 for body in server.served) == 2 * 10
    assert counted(project) == server.billed
