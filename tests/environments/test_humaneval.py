"""The shipped example that writes code, runs the public tests and repairs."""

import gzip
import json
import shutil

import pytest
import yaml

from rollmill import TaskRewarder, read_tasks
from rollmill.report import Results
from support.project import CHECKOUT, Project, served
from support.repositories import needs_bubblewrap
from support.scripted_server import ScriptedServer

pytestmark = needs_bubblewrap

EXAMPLE = CHECKOUT / "examples/humaneval"
ROW = {
    "task_id": "own/0",
    "prompt": 'def double(n):\n    """Twice n.\n    >>> double(3)\n    6\n    """\n',
    "entry_point": "double",
    "canonical_solution": "    return n + n\n",
    "test": "def check(candidate):\n    assert candidate(4321) == 8642\n",
}
DRAFTS = ["return 2 * n", "return 6", "return n", "raise SystemExit(0)"]


def coder(model, prompt, seed):
    body = ["return n * 2", "return 0"][seed % 2] if "attempt" in prompt else DRAFTS[seed % 4]
    return f"Here it is:\n```python\ndef double(n):\n    {body}\n```\nUse it so:\n```\ndouble(1)\n```"


def test_only_drafts_that_fail_a_public_test_are_repaired_and_no_prompt_holds_a_hidden_one(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(ROW).encode()))
    with ScriptedServer(coder) as server:
        project = Project(tmp_path, train=0)
        project.settings = yaml.safe_load((EXAMPLE / "config.yaml").read_text())
        project.settings |= {"models": {"small": served(server)}, "fuse": True}
        project.run()
    scores = Results(project.results).sql("SELECT stage, accuracy FROM scores").rows()
    assert dict(scores) == {"write": 0.25, "repair": 0.5}
    sent = json.dumps(server.requests)
    assert "the left side is 3" in sent and "4321" not in sent and "n + n" not in sent
    assert project.lines("export/round0/pairs/repair.jsonl")


@pytest.mark.slow
def test_every_published_solution_passes(shared_data, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from humaneval import HumanEval

    tasks = read_tasks(shared_data / "humaneval/HumanEval.jsonl.gz", environment=HumanEval())
    solutions = [task.target["canonical_solution"] for task in tasks]
    assert TaskRewarder(tasks)(None, solutions, [task.task_id for task in tasks]) == [1] * 164
