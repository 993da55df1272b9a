"""Whole runs on tasks that have images, pulled from a registry on loopback."""

import sys

import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from support.chat_server import ChatServer
from support.images import LIBRARY, as_a_user, build, busybox, needs_images, python, running_registry
from support.project import CHECKOUT, Project
from support.repositories import fenced

pytestmark = [needs_images, pytest.mark.slow]

NAMES = {1: "to_metres", 2: "metres"}  # version 2 of the package renamed its function
TEST = "import trip, units\nassert units.VERSION == {}\nassert trip.length() == 2000\n"


def agent(body, seed):
    """Even seeds use the name that they find installed, and odd ones always the old one."""
    if (turn := len(body["messages"]) // 2 + 1) == 1:
        return fenced("python -c 'import units; print(dir(units))'")
    name = NAMES[2] if "'metres'" in body["messages"][-1]["content"] and seed % 2 == 0 else NAMES[1]
    return fenced(f"sed -i s/convert/{name}/ trip.py" if turn == 2 else "submit")


@pytest.fixture
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def server():
    with ChatServer(agent) as server:
        yield server


def make_project(folder, server, rows, **source):
    stage = {"name": "agent", "model": "m", "prompt": "bash-agent", "environment": "bash", "k": 2}
    data = [{"split": "train", "path": "train.jsonl"} | source]
    project = Project(folder, data=data, models={"m": server.model()}, stages=[stage])
    project.write_questions("train", rows)
    return project


def test_a_user_solves_two_tasks_that_need_two_versions_of_one_package(tmp_path, registry):
    rows = []
    for version, name in NAMES.items():
        files = {
            f"usr/{LIBRARY}/site-packages/units.py": f"VERSION = {version}\n{name} = lambda km: 1000 * km\n",
            "app/trip.py": "import units\nlength = lambda: units.convert(2)\n",
            "app/test_trip.py": TEST.format(version),
        }
        image = build(tmp_path / f"image{version}", busybox(), python("usr"), files, workdir="/app")
        row = {
            "task_id": f"v{version}",
            "issue": f"Trip {version} fails.",
            "test_command": "python test_trip.py",
        }
        rows.append(row | {"image": registry.push(image, f"units:{version}")})
    with ChatServer(agent) as server:
        project = make_project(tmp_path / "project", server, rows)
        command = [
            sys.executable,
            "-m",
            "rollmill",
            "run",
            "--configfile",
            project.write_config(),
            "--cores=1",
        ]
        home = {"HOME": str(project.folder), "XDG_STATE_HOME": str(project.folder / "state")}
        project.execute(as_a_user(command, project.folder, CHECKOUT), env=home)
    assert (project.results / "report.html").stat().st_uid != 0
    grades = project.table("round0/train/stages/agent/grades/*")
    rewards = {task: sorted(grades.filter(task_id=task)["reward"]) for task in ("v1", "v2")}
    assert rewards == {"v1": [1, 1], "v2": [0, 1]}


def test_images_are_estimated_fetched_tried_again_listed_and_pruned(tmp_path, registry, monkeypatch):
    files = {"app/check.sh": "test -e done"}
    images = [build(tmp_path / str(n), busybox(), files, env=[f"N={n}"], workdir="/app") for n in range(3)]
    rows = [
        {
            "task_id": str(n),
            "issue": f"Do {n}.",
            "test_command": "sh check.sh",
            "image": f"{registry.address}/i:{n}",
        }
        for n in range(3)
    ]
    registry.push(images[0], "i:0")
    registry.push(images[2], "i:2")

    def rollmill(*words):
        done = CliRunner().invoke(
            app, [*words, "--configfile", str(project.write_config())], env={"COLUMNS": "200"}
        )
        assert done.exit_code == 0, done.output
        return done.output

    def exclusions():
        project.run("rollouts")
        return [each and each.partition(":")[0] for each in project.table("tasks")["excluded"]]

    with ChatServer(lambda *_: fenced("touch done && submit")) as server:
        project = make_project(tmp_path / "project", server, rows, limit=2)
        monkeypatch.chdir(project.folder)
        said = rollmill("estimate")
        assert "2 to fetch, which need about 3." in said  # busybox is 2 MB, and half that compressed
        assert "1 could not be sized" in said
        assert "skopeo and umoci are there" in rollmill("doctor")
        assert not list(project.results.glob("cache/images/*"))

        assert exclusions() == [None, "missing_image"]
        registry.push(images[1], "i:1")
        assert exclusions() == [None, None]
        assert "Nothing to be done" in project.run("rollouts").stdout
        assert "Images: 2 stored" in rollmill("estimate")
        assert [f"/i:{n}" in rollmill("cache") for n in range(3)] == [True, True, False]

        asked = len(server.served)
        assert "Deleted 2 of" in rollmill("cache", "prune", "images")
        assert exclusions() == [None, None]
        assert (len(server.served), rollmill("cache").count("images/")) == (asked, 2)
    assert project.table("round0/train/stages/agent/grades/*")["reward"].to_list() == [1] * 4


def test_a_sample_fetches_only_the_images_that_it_needs(tmp_path, server):
    image = [build(tmp_path / str(n), busybox(), env=[f"N={n}"]) for n in range(8)]
    rows = [{"task_id": str(n), "issue": "?", "test_command": "false", "image": image[n]} for n in range(8)]
    project = make_project(tmp_path / "project", server, rows, sample=1)
    project.run("prepare")
    rows[int(project.table("tasks")["task_id"].item())]["test_command"] = "true"  # so the audit excludes it
    project.write_questions("train", rows)
    project.run("prepare")
    assert project.table("tasks")["excluded"].is_null().sum() == 1
    assert len(list(project.results.glob("cache/images/*/root"))) == 2
