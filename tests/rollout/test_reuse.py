"""Each promise of reuse, by the requests that a server really received."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollmill.core.errors import InfrastructureError
from support.cast import by_seed, pipeline, spent
from support.project import Project, question
from support.scripted_server import ScriptedServer

PER_TASK = {"planner": 2, "validator": 4, "fixer": 8}
TWO_TASKS = {"planner": 4, "validator": 8, "fixer": 16}


@pytest.fixture
def project(tmp_path, server):
    project = Project(tmp_path / "first", **pipeline(server))
    project.grow()
    assert spent(server) == TWO_TASKS
    return project


def samples(project):
    return project.table("round0/train/stages/*/samples/*").sort("sample_id")


def test_a_rerun_samples_nothing_and_says_so(project, server, capsys):
    before = samples(project)
    project.grow()
    assert spent(server) == {}
    assert samples(project).equals(before)
    assert "fixer on round0/train: 16 rows reused, 0 new" in capsys.readouterr().err


def test_added_and_reordered_questions_sample_only_the_new(project, server):
    project.write_questions("train", map(question, (3, 2, 1)))
    project.grow()
    assert spent(server) == PER_TASK


def test_raising_k_samples_the_new_indices_and_what_is_below_them(project, server):
    project.settings["stages"][0]["k"] = 3
    project.grow()
    assert spent(server) == {"planner": 2, "validator": 4, "fixer": 8}


def test_a_grown_tree_equals_one_sampled_at_once(project, server, tmp_path):
    project.settings["stages"][0]["k"] = 3
    project.grow()
    at_once = Project(tmp_path / "second", **pipeline(server, k=(3, 2, 2)))
    at_once.grow()
    assert samples(project).equals(samples(at_once))


@pytest.mark.parametrize(
    "change",
    [
        {"shards": 3},
        {"pairs": [{"name": "hard", "stage": "fixer", "rejected": "hardest"}]},
        {"grading": {"rule": "spider"}},
        {"output": "run:2", "cache": "results/cache"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changes_that_sample_nothing(project, server, change):
    project.settings |= change
    project.grow()
    assert spent(server) == {}


def test_a_moved_project_and_server_sample_nothing(project, tmp_path):
    project.folder = shutil.move(project.folder, tmp_path / "moved")
    with ScriptedServer(by_seed) as other:
        project.settings |= pipeline(other)
        project.grow()
    assert spent(other) == {}


def test_a_new_fixer_prompt_resamples_only_the_fixer(project, server):
    (project.folder / "fix.jinja").write_text("{{ question }} {{ draft.sql }} {{ critique }}")
    project.settings["stages"][2]["prompt"] = "fix.jinja"
    project.grow()
    assert spent(server) == {"fixer": 16}


def test_a_new_revision_resamples_that_stage(project, server):
    project.settings["models"]["validator"]["revision"] = "2"
    project.grow()
    assert spent(server) == {"validator": 8}  # its replies are the same, so the fixer's prompts are too


def test_a_new_seed_resamples_everything(project, server):
    project.settings["seed"] = 101
    project.grow()
    assert spent(server) == TWO_TASKS


def test_no_two_samples_share_a_seed(tmp_path, server):
    Project(tmp_path, train=5, **pipeline(server)).grow()
    seeds = [request["seed"] + i for request in server.requests for i in range(request["n"])]
    assert len(set(seeds)) == len(seeds) == 70


def test_greedy_samples_are_one_generation(tmp_path, server):
    project = Project(tmp_path, train=1, **pipeline(server, k=(3, 1, 1)))
    project.settings["stages"][0]["temperature"] = 0
    project.grow()
    assert spent(server) == {"planner": 1, "validator": 1, "fixer": 1}
    assert project.table("round0/train/leaves/*").height == 3


def test_a_torn_cache_file_costs_only_its_own_rows(project, server, capsys):
    project.write_questions("train", map(question, (1, 2, 3)))
    project.grow()
    spent(server)
    fingerprint = project.table("round0/train/stages/fixer/samples/*")["model"][0]
    torn = max((project.results / "cache/samples" / fingerprint).glob("*.parquet"))
    torn.write_bytes(torn.read_bytes()[:-40])
    project.grow()
    assert spent(server) == {"fixer": 8}
    assert f"{torn.name} is torn" in capsys.readouterr().err


def test_a_server_that_stays_down_fails_the_job_and_keeps_what_was_finished(tmp_path, server):
    project = Project(tmp_path, train=5, **pipeline(server, k=(2, 1, 1)))
    project.settings["models"]["planner"] |= {"retries": 1, "concurrency": 1}
    server.faults = lambda number, body: 503 if number >= 3 else None
    with pytest.raises(InfrastructureError, match="503"):
        project.grow()
    assert not list(project.results.glob("round0/train/stages/planner/samples/*"))
    server.faults = ()
    spent(server)
    project.grow()
    assert spent(server)["planner"] == 4


def test_a_prompt_over_the_context_is_a_recorded_zero_until_the_context_grows(tmp_path, server):
    project = Project(tmp_path, **pipeline(server, k=(2, 1, 1)))
    project.write_questions("train", [question(1), question(2) | {"evidence": "long " * 2000}])
    server.context_length = 1000
    project.grow()
    planned = project.table("round0/train/stages/planner/samples/*")
    assert planned["finish_reason"].to_list() == ["stop", "stop", "context", "context"]
    assert [
        leaf["reward"] for leaf in project.lines("round0/train/trajectories.jsonl")[1]["trajectories"]
    ] == [0, 0]
    spent(server)
    server.context_length = None
    project.grow()
    assert spent(server) == {"planner": 2, "validator": 2, "fixer": 2}


def test_identical_samples_at_a_positive_temperature_are_reported(tmp_path, capsys):
    with ScriptedServer(lambda *_: "SELECT 1") as server:
        Project(tmp_path, **pipeline(server)).grow()
    assert "planner on round0/train: 2 of 2 groups hold only identical samples" in capsys.readouterr().err


@pytest.mark.slow
def test_two_experiments_fill_one_cache_at_once_and_agree(tmp_path):
    replies = iter(range(1000))
    with ScriptedServer(lambda *_: f"SELECT {next(replies)}", latency_s=4) as server:
        settings = pipeline(server) | {"pairs": [], "cache": str(tmp_path / "cache")}
        settings["stages"] = settings["stages"][:1]
        projects = [Project(tmp_path / name, **settings) for name in "ab"]
        target = "results/round0/train/stages/planner/samples/0.parquet"
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda project: project.snakemake(target), projects))
    assert samples(projects[0]).equals(samples(projects[1]))
