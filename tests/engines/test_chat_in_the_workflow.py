"""A teacher behind a chat API, from the config to the exports and the summary."""

import contextlib
import json
import re

import pytest
import yaml

from rollmill.core.config import load_config
from rollmill.core.errors import ConfigError, InfrastructureError
from rollmill.report import Results
from rollmill.report.figures import read_summary
from rollmill.rollout.estimate import estimate
from support.cast import by_seed, pipeline
from support.chat_server import PROMPT_TOKENS, REPLY_TOKENS, ChatServer
from support.project import CHECKOUT, Project

KEY = "sk-0a1b2c3d4e5f"
UNCALLED_TEACHER = {
    "engine": "server",
    "api": "chat",
    "url": "http://localhost:1",
    "model": "big",
    "revision": "1",
}


def thoughtful(body, seed):
    prompt = "\n".join(message["content"] for message in body["messages"])
    return {"reasoning_content": "Let me see.", "content": by_seed(body["model"], prompt, seed)}


def test_the_example_stops_at_max_cost_and_resumes_once_it_is_raised(tmp_path):
    example = yaml.safe_load((CHECKOUT / "examples/teacher/config.yaml").read_text())
    del example["data"], example["output"]
    project, teacher = Project(tmp_path, train=4, **example), example["models"]["teacher"]
    each = (PROMPT_TOKENS * 2.5 + 2 * REPLY_TOKENS * 10) / 1e6
    environment = {"TEACHER_API_KEY": KEY}

    def refuse(body):
        return (400, {"message": f"{KEY} may not set seed"}) if "seed" in body else None

    with ChatServer(thoughtful, api_key=KEY, refuse=refuse) as server:
        teacher |= {"url": f"{server.url}/v1", "max_cost": 2.5 * each}
        stopped = project.run(check=False, env=environment)
        assert (stopped.returncode, len(server.served)) == (1, 2), stopped.stdout
        assert "Raise `max_cost` and run again" in stopped.stdout and "Traceback" not in stopped.stdout
        teacher["max_cost"] = 1
        done = project.run(env=environment)
    assert len(server.served) == 4
    assert read_summary(project.results).cost == pytest.approx(4 * each)
    assert "teacher has cost 0.0026, for 400 input and 160 output tokens in 4 requests." in done.stdout
    assert "would not take `seed`" in done.stdout and "So it exports no groups" in done.stdout
    assert "has cost 0.0026" in (project.results / "report.html").read_text()
    rows = project.lines("export/round0/sft/planner.jsonl")
    assert len(rows) == 4
    for row in rows:
        assert row["completion"][0]["content"].startswith("<think>\nLet me see.\n</think>\n\n```sql")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    assert KEY not in stopped.stdout + done.stdout


@pytest.mark.parametrize("fuse", [False, True])
def test_every_stage_runs_and_a_filtered_sample_is_in_no_export(tmp_path, fuse):
    def censored(body, seed):
        if body["model"] == "planner" and seed % 3 == 0:
            return thoughtful(body, 0) | {"finish_reason": "content_filter"}
        return thoughtful(body, seed)

    with ChatServer(censored) as server, contextlib.chdir(tmp_path):
        settings = pipeline(server, k=(3, 1, 1)) | {"exports": {"kto": ["planner"]}, "fuse": fuse}
        settings["models"] = {name: server.model(served_name=name) for name in settings["models"]}
        project = Project(tmp_path, **settings)
        project.grow()
        asked = len(server.requests)
        project.grow("all")
        assert len(server.requests) == asked
    summary = read_summary(project.results)
    planner, _, fixer = summary.trees[0].stages
    assert planner.outcomes["content_filter"] == planner.finish_reasons["content_filter"] == 2
    assert (planner.completion_tokens, planner.uncounted) == (6 * REPLY_TOKENS, 0)
    assert fixer.samples and [bill.model for bill in summary.bills] == ["planner", "validator", "fixer"]
    grades = project.table("round0/train/stages/planner/grades/*").filter(status="content_filter")
    assert grades["reward"].to_list() == [0, 0]
    shown = repr(Results(project.results).show(grades["group_id"][0]))
    assert len(re.findall(r" [+-]\d\.\d\d ", shown)) == 2  # advantages
    assert len(project.lines("export/round0/kto/planner.jsonl")) == 4
    exported = "".join(path.read_text() for path in (project.results / "export").rglob("*.jsonl"))
    assert not re.search("|".join(grades["sample_id"]), exported) and '"content":""' not in exported
    assert "Let me see" not in json.dumps(server.requests)


def test_a_filtered_critique_has_that_outcome(tmp_path):
    def censored(body, seed):
        return thoughtful(body, seed) | ({"refusal": "No."} if body["model"] == "validator" else {})

    with ChatServer(censored) as server, contextlib.chdir(tmp_path):
        settings = pipeline(server, k=(1, 2, 1))
        settings["models"] = {name: server.model(served_name=name) for name in settings["models"]}
        (project := Project(tmp_path, train=1, **settings)).grow("all")
    assert project.summary()["trees"][0]["stages"][1]["outcomes"] == {"content_filter": 2}
    step = project.lines("round0/train/trajectories.jsonl")[0]["trajectories"][0]["steps"][1]
    assert (step["finish_reason"], step["verdict"]) == ("content_filter", None)


def test_an_error_that_stops_the_job_names_its_task(tmp_path):
    with ChatServer(thoughtful, refuse=lambda _: (402, {"message": "Pay."})) as server:
        stage = {"name": "planner", "model": "teacher", "prompt": "planner"}
        project = Project(tmp_path, train=1, models={"teacher": server.model()}, stages=[stage])
        with pytest.raises(InfrastructureError, match=r"At task '.+': .* no credit"):
            project.grow()


def test_an_overflow_is_drawn_again_only_once_the_context_is_raised(tmp_path):
    overflow = (400, {"message": "Too long.", "code": "context_length_exceeded"})
    with ChatServer(thoughtful, models=["big"], context_length=10, refuse=lambda _: overflow) as server:
        stage = {"name": "planner", "model": "teacher", "prompt": "planner", "k": 2}
        project = Project(tmp_path, train=1, models={"teacher": server.model()}, stages=[stage])
        project.grow()
        project.grow()
        assert len(server.requests) == 1
        server.context_length, server.refuse = 9000, None
        project.grow()
    assert project.table("round0/train/stages/planner/samples/*")["finish_reason"].to_list() == ["stop"] * 2


def test_the_estimate_prices_only_what_is_not_cached(tmp_path):
    with ChatServer(thoughtful) as server, contextlib.chdir(tmp_path):
        stage = {"name": "planner", "model": "teacher", "prompt": "planner", "k": 3, "max_tokens": 100}
        project = Project(
            tmp_path, models={"teacher": server.model(price={"input": 2, "output": 10})}, stages=[stage]
        )
        (cost,) = estimate(load_config(project.write_config()))
        assert not server.requests
        assert cost.least_money == pytest.approx(cost.prompt_tokens * 2e-6)
        assert cost.most_money == pytest.approx(3 * cost.least_money + 6 * 100 * 10e-6, rel=0.01)
        (cost,) = estimate(project.grow())
        assert (cost.cached, cost.least_money, cost.most_money) == (6, 0, 0)
    printed = project.rollmill("estimate", "--configfile", "experiment.yaml").stdout
    assert "It has cost 0.0016 so far." in printed


def test_the_estimate_prices_extra_draws_and_every_name_of_a_model(tmp_path):
    teacher = UNCALLED_TEACHER | {"price": {"input": 0, "output": 1000}}  # so that a whole reply costs 1
    stages = [
        {"name": "planner", "model": "one", "prompt": "planner", "k": 2, "max_k": 5, "max_tokens": 1000},
        {"name": "fixer", "model": "other", "prompt": "fixer", "max_tokens": 1000},
    ]
    models, pairs = {"one": teacher, "other": teacher}, [{"name": "p", "stage": "planner"}]
    project = Project(tmp_path, train=1, models=models, stages=stages, pairs=pairs)
    printed = project.rollmill("estimate", "--configfile", project.write_config()).stdout
    assert "to about 4.00, if" in printed and "Extra draws can add about 3.00." in printed


@pytest.mark.parametrize("exports", [{"groups": ["planner"]}, {"check": ["sft"]}])
def test_exports_that_need_token_ids_say_why_there_are_none(tmp_path, exports):
    stages = [{"name": "planner", "model": "teacher", "prompt": "planner"}]
    project = Project(tmp_path, models={"teacher": UNCALLED_TEACHER}, stages=stages, exports=exports)
    with pytest.raises(ConfigError, match="a chat API shows neither its template nor its tokens"):
        project.check()
