import json

import pytest

from support.browsing import chromium, visiting
from support.marked_run import marked_run
from support.project import Project, question
from support.repositories import FIX, fenced, make_task
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer
from support.worked_run import rounds, three_stages


@pytest.fixture(scope="session")
def worked(tmp_path_factory):
    """The config of `three_stages`, in a folder whose name is also a glob, a partition and a quote."""
    return three_stages(tmp_path_factory.mktemp("worked") / "l'été [1]" / "split=x")[1]


@pytest.fixture(scope="session")
def arms(tmp_path_factory):
    solved = {
        "base": range(5),
        "round0": range(15),
        "round1-indep": range(2, 19),
        "round1-collab": range(1, 30),
    }
    return rounds(tmp_path_factory.mktemp("arms"), solved)


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    return marked_run(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="session")
def agents(tmp_path_factory):
    """An SQL question beside a bug, which one of two agents fixes. Needs bubblewrap."""
    folder = tmp_path_factory.mktemp("agents")
    tokenizer, task = make_tokenizer(folder / "tokenizer"), make_task(folder)

    def reply(model, prompt, seed):
        if "item 1" in prompt:
            return "SELECT 2.5"
        return fenced(FIX if seed % 2 and prompt.count("<|im_start|>assistant") == 1 else "submit")

    with ScriptedServer(reply, tokenizer=tokenizer) as server:
        project = Project(
            folder,
            train=0,
            dev=1,
            models={"m": {"engine": "server", "url": server.url, "model": str(tokenizer), "revision": "1"}},
            stages=[
                {"name": "planner", "model": "m", "prompt": "planner", "k": 3},
                {"name": "agent", "model": "m", "prompt": "bash-agent", "environment": "bash", "k": 2},
            ],
            exports={"scale_advantages": True},
        )
        bug = {"task_id": "calc", "environment": "bash", "issue": task.question, "repo": task.repo}
        project.write_questions("dev", [question(1), bug | {"test_command": task.test_command}])
        return project.grow("all")


@pytest.fixture
def summary_of():
    return lambda config: json.loads((config.output / "summary.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    with visiting(browser, tmp_path) as visit:
        yield visit
