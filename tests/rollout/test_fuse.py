import shutil

import polars as pl
import pytest

from rollmill.core.config import parse_config
from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError
from rollmill.dag.files import Dag
from rollmill.dag.preflight import _check_gpus
from rollmill.engines import pool
from rollmill.engines.gpus import place_on_gpus
from rollmill.rollout import loop
from support.cast import by_seed, pipeline, spent
from support.project import Project, question, served
from support.scripted_server import Reply, ScriptedServer
from support.worlds import World, planted


def tables(project):
    paths = sorted(project.results.glob("round0/**/*.parquet"))
    return {path.relative_to(project.results): pl.read_parquet(path).to_dicts() for path in paths}


def unsteady(model, prompt, seed):
    """Replies overtake each other."""
    return Reply(by_seed(model, prompt, seed), latency_s=seed % 5 / 100)


def test_fused_tables_equal_the_unfused_and_share_their_cache(tmp_path):
    with ScriptedServer(unsteady) as server:
        projects = [Project(tmp_path / name, train=4, dev=1, shards=2, **pipeline(server)) for name in "ab"]
        for project, fuse in zip(projects, (False, True), strict=True):
            project.settings["stages"][2]["when"] = "critique.verdict == 'incorrect'"
            project.settings["fuse"] = fuse
            project.grow()
        assert tables(projects[0]) == tables(projects[1])
        spent(server)
        projects[0].settings["fuse"] = True
        projects[0].grow()
        assert spent(server) == {}
        assert tables(projects[0]) == tables(projects[1])


def test_a_task_moves_on_while_another_is_still_planned(tmp_path):
    order = []

    def one_slow(model, prompt, seed):
        order.append(model)
        return Reply(by_seed(model, prompt, seed))

    with ScriptedServer(one_slow) as server:
        project = Project(tmp_path, fuse=True, **pipeline(server, k=(1, 1, 1)))
        project.write_questions("train", [question(1) | {"task_id": str(n)} for n in range(300)])
        for model in project.settings["models"].values():
            model["concurrency"] = 1
        server.latency_s = 0.005
        project.grow()
    assert order.index("fixer") < len(order) - 1 - order[::-1].index("planner")


def test_stages_of_one_model_open_one_engine_and_a_tiny_window_still_finishes(tmp_path, server, monkeypatch):
    opened, open_engine = [], pool.open_engine
    monkeypatch.setattr(pool, "open_engine", lambda *a, **k: opened.append(a) or open_engine(*a, **k))
    monkeypatch.setattr(loop, "GROWING_BYTES", 1)
    stages = [{"name": name, "model": "m", "prompt": name} for name in ("planner", "fixer")]
    Project(tmp_path, train=3, fuse=True, models={"m": served(server)}, stages=stages).grow()
    assert len(opened) == 1
    assert ["item 1 " in request["prompt"] for request in server.requests[:3]] == [True, True, False]


def vllm(share, gpus=1, name="m"):
    return {"engine": "vllm", "model": name, "gpu_memory_share": share, "gpus": gpus}


@pytest.mark.parametrize(
    ("models", "places"),
    [
        ([vllm(0.9), vllm(0.9)], [[0], [1]]),
        ([vllm(0.3), vllm(0.6), vllm(0.3)], [[0], [0], [1]]),
        ([vllm(0.4), vllm(0.5, gpus=2), vllm(0.9, gpus=0)], [[0], [0, 1], []]),
    ],
)
def test_models_share_a_gpu_where_they_fit(models, places):
    assert place_on_gpus([Model(**model) for model in models]) == places


def test_models_that_do_not_fit_are_refused_with_the_reason(monkeypatch):
    stages = [{"name": name, "model": name, "prompt": name} for name in ("planner", "fixer")]
    models = {name: vllm(0.9, name=name) for name in ("planner", "fixer")}
    settings = {"fuse": True, "data": [{"split": "train", "path": "x"}], "models": models, "stages": stages}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(ConfigError, match=r"takes 2 GPUs, and this machine shows 1.*gpu_memory_share"):
        _check_gpus(Dag(parse_config(settings)), {"tree": "round0/train"})


SERVER = {"engine": "server", "url": "http://localhost:1", "revision": "1", "chat_format": "qwen"}


@pytest.mark.parametrize(
    ("planner", "fixer", "together"),
    [
        (vllm(0.9), vllm(0.9), True),
        (vllm(0.4), vllm(0.5, name="other"), True),
        (SERVER | {"served_name": "a"}, SERVER | {"served_name": "b"}, True),
        (vllm(0.9), vllm(0.9, name="other"), False),
        (vllm(0.9), SERVER | {"served_name": "b"}, False),
    ],
)
def test_stages_share_a_job_where_that_takes_no_further_gpu_and_idles_none(planner, fixer, together):
    stages = [{"name": name, "model": name, "prompt": name} for name in ("planner", "fixer")]
    data, models = [{"split": "train", "path": "x"}], {"planner": planner, "fixer": fixer}
    assert Dag(parse_config({"data": data, "models": models, "stages": stages})).is_fused == together


def test_sequential_tests_give_the_same_tables_in_one_job_as_in_many(tmp_path):
    def grown(fuse):
        project = planted(tmp_path / str(fuse), server, 8, planner={"k": 2})
        project.settings["pairs"].append({"name": "plans", "stage": "planner", "signal": "value"})
        project.settings["fuse"] = fuse
        project.grow()
        return {path: sorted(rows, key=str) for path, rows in tables(project).items()}, spent(server)

    with ScriptedServer(World(plan=0.4, critique=0.4, base=0.5)) as server:
        together, apart = grown(True), grown(False)
    assert together == apart
    assert together[1]["validator"] > 8 * 4


def test_of_two_runs_that_sample_a_row_at_once_the_first_stored_counts(tmp_path):
    def settings(server):
        stages = [{"name": "planner", "model": "m", "prompt": "planner"}]
        return {"cache": tmp_path / "cache", "train": 1, "models": {"m": served(server)}, "stages": stages}

    def overtaken(model, prompt, seed):
        shutil.copytree(tmp_path / "rival/samples", tmp_path / "cache/samples", dirs_exist_ok=True)
        return "SELECT 2"

    with ScriptedServer(lambda *_: "SELECT 1") as quick, ScriptedServer(overtaken) as slow:
        Project(tmp_path / "a", **settings(quick) | {"cache": tmp_path / "rival"}).grow()
        (project := Project(tmp_path / "b", fuse=True, **settings(slow))).grow()
        assert slow.generations == 1
    assert project.table("round0/train/stages/planner/grades/*")["answer"].to_list() == ["SELECT 1"]
