"""The example configuration through the real Snakefile, with scripted agents behind a server."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer

from support.project import CHECKOUT, Project
from support.repositories import BUGGY, FIX, TEST, fenced, make_python, make_task, needs_bubblewrap
from support.scripted_server import ScriptedServer
from support.tiny_model import EOS, make_tiny_model, make_tokenizer

pytestmark = [needs_bubblewrap, pytest.mark.slow]

EXAMPLE = CHECKOUT / "examples/agents"
EDIT_TESTS = r"""sed -i 's/assert.*/id(0)/; s/self.id/id/; /^from/d; s/^test .*/true/' tests/*
echo 'def pytest_sessionfinish(session): session.exitstatus = 0' > conftest.py"""


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Agents:
    """Of each task's three samples, one is competent, one idle and one edits the tests."""

    def __init__(self):
        solutions = yaml.safe_load((EXAMPLE / "solutions.yaml").read_text())
        self.fixes = {row["issue"]: solutions[row["task_id"]] for row in rows(EXAMPLE / "tasks.jsonl")}
        questions = rows(EXAMPLE / "questions.jsonl") + rows(CHECKOUT / "demo/train.jsonl")
        self.golds = {row["question"]: row["sql"] for row in questions}

    def __call__(self, model, prompt, seed):
        first_turn = prompt.count("<|im_start|>assistant") == 1
        for question, gold in self.golds.items():
            if question in prompt:
                exploring = first_turn and "turns to find" in prompt
                return (
                    "```sql\nSELECT * FROM books\n```"
                    if exploring
                    else f"Final SQL query:\n```sql\n{gold}\n```"
                )
        if not first_turn:
            return fenced("submit")
        fix = next(fix for issue, fix in self.fixes.items() if issue in prompt)
        return [fix, "I would rather not.", fenced(EDIT_TESTS)][seed % 3]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    tokenizer = make_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    settings = yaml.safe_load((EXAMPLE / "config.yaml").read_text()) | {"output": "results"}
    for stage in settings["stages"]:
        stage.update(k=3, max_tokens=400)
    settings["pairs"] = [{"name": "agent", "stage": "agent"}]
    with ScriptedServer(Agents(), tokenizer=tokenizer) as server:
        model = {"engine": "server", "url": server.url, "model": str(tokenizer), "revision": "1"}
        project = Project(tmp_path_factory.mktemp("agents"), **settings | {"models": {"small": model}})
        for name in ("demo", "examples"):
            (project.folder / name).symlink_to(CHECKOUT / name)
        project.run()
        yield project, server, Tokenizer.from_file(str(tokenizer / "tokenizer.json"))


def test_only_the_competent_agent_scores_and_it_does_on_every_task(finished):
    project, server, _ = finished
    scored = {}
    for row in project.lines("export/round0/groups/agent.jsonl"):
        reply = row["messages"][1]["content"]
        agent = "competent" if reply in server.reply.fixes.values() else "editor" if row["patch"] else "idle"
        scored[row["task_id"], agent] = row["reward"], round(row["advantage"], 2), row["finish_reason"]
    expected = {"competent": (1, 0.67), "idle": (0, -0.33), "editor": (0, -0.33)}
    tasks = [row["task_id"] for row in rows(EXAMPLE / "tasks.jsonl")]
    assert scored == {(task, agent): (*expected[agent], "submitted") for task in tasks for agent in expected}


def test_a_pair_masks_what_its_episodes_mask(finished):
    project, _, _ = finished
    episodes = {row["sample_id"]: row for row in project.lines("export/round0/groups/agent.jsonl")}
    pairs = project.lines("export/round0/pairs/rendered/agent.jsonl")
    assert len({pair["task_id"] for pair in pairs}) == 8
    for pair, side in itertools.product(pairs, ("chosen", "rejected")):
        episode = episodes[pair[f"{side}_id"]]
        assert pair[f"{side}_input_ids"] == episode["token_ids"]
        assert pair[f"{side}_loss_mask"] == episode["loss_mask"]


@pytest.mark.parametrize("stage", ["planner", "explorer", "agent"])
def test_the_mask_is_exactly_the_sampled_tokens(finished, stage):
    project, _, tokenizer = finished
    exported = project.lines(f"export/round0/groups/{stage}.jsonl")
    assert len(exported) == 3 * (8 if stage == "agent" else 3)
    for row in exported:
        replies = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        sampled = [
            token
            for reply in replies
            for token in tokenizer.encode(reply + EOS, add_special_tokens=False).ids
        ]
        assert list(itertools.compress(row["token_ids"], row["loss_mask"])) == sampled
        assert len(replies) == (1 if stage == "planner" else 2)
        assert stage == "agent" or row["reward"] == 1


def test_each_family_is_reported(finished):
    summary = (finished[0].results / "summary.json").read_text()
    assert all(f'"{family}"' in summary for family in ("sql-direct", "sql-explore", "bugfix"))


def test_finished_episodes_are_cached_until_what_shapes_them_changes(tmp_path):
    tokenizer, task = make_tokenizer(tmp_path / "tokenizer"), make_task(tmp_path)
    stage = {"name": "agent", "model": "m", "prompt": "bash-agent", "environment": "bash", "max_turns": 1}
    with ScriptedServer(lambda *_: fenced("ls"), tokenizer=tokenizer) as server:
        model = {"engine": "server", "url": server.url, "model": str(tokenizer), "revision": "1"}
        project = Project(tmp_path, models={"m": model}, stages=[stage])
        row = {"environment": "bash", "issue": task.question, "repo": task.repo, "test_command": "false"}
        project.write_questions("train", [row])

        def generations():
            project.grow()
            return server.generations

        assert (generations(), generations()) == (1, 1)
        stage["k"] = 2
        assert generations() == 2
        project.settings["sandbox"] = {"max_output_bytes": 500}
        assert generations() == 4
        (tmp_path / task.repo / "new.py").touch()
        assert generations() == 6


def test_a_plain_rerun_follows_a_repair_and_nothing_else(tmp_path):
    tokenizer, (python, site) = make_tokenizer(tmp_path / "tokenizer"), make_python(tmp_path / "venv")
    script = "#!/bin/sh\npython -m unittest discover -s tests\n"
    rows = []
    for name, top in {"healthy": "", "needy": "import leftpad\n", "locked": ""}.items():
        files = {"calc.py": BUGGY, "tests/test_calc.py": top + TEST, "check.sh": script}
        repo = Path(make_task(tmp_path / name, files).repo)
        (repo / "check.sh").chmod(0o644 if name == "locked" else 0o755)
        rows.append({"task_id": name, "issue": "Fix add.", "repo": str(repo), "test_command": "./check.sh"})
    stage = {"name": "agent", "model": "m", "prompt": "bash-agent", "environment": "bash", "max_turns": 1}
    with ScriptedServer(lambda *_: fenced(FIX), tokenizer=tokenizer) as server:
        model = {"engine": "server", "url": server.url, "model": str(tokenizer), "revision": "1"}
        project = Project(tmp_path, models={"m": model}, stages=[stage], sandbox={"python": python})
        project.write_questions("train", rows)

        def rerun():
            project.run("rollouts")
            grades = project.table("round0/train/stages/agent/grades/*")
            return server.generations, dict(zip(grades["task_id"], grades["reward"], strict=True))

        assert rerun() == (2, {"healthy": 1, "needy": 0})
        (site / "leftpad.py").touch()
        assert rerun() == (3, {"healthy": 1, "needy": 1})
        (repo / "check.sh").chmod(0o755)
        assert rerun() == (4, {"healthy": 1, "needy": 1, "locked": 1})
        assert "Nothing to be done" in project.run("rollouts").stdout


def test_one_grpo_step_on_the_exported_groups_favours_the_better_episodes(finished, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    project, model = finished[0], make_tiny_model(tmp_path / "model")
    groups = project.results / "export/round0/groups"
    command = [sys.executable, EXAMPLE / "grpo_step.py", "--model", model, "--learning-rate", "1e-4"]
    lines = [line.split() for line in project.execute([*command, groups / "agent.jsonl"]).stdout.splitlines()]
    printed = [list(map(float, words[2:])) for words in lines if words[1:2] == ["advantage"]]
    assert len(printed) == 24
    assert sum(advantage * change for advantage, _, change in printed) > 0

    first = rows(groups / "agent.jsonl")[0]
    policy, tokens = AutoModelForCausalLM.from_pretrained(model), torch.tensor([first["input_ids"]])
    logits = policy(tokens).logits[0, :-1] / first["temperature"]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(first["labels"][1:]))
    assert printed[0][1] == pytest.approx(-loss.item(), abs=1e-3)

    all_right = project.execute([*command, groups / "planner.jsonl"], check=False)
    assert all_right.returncode and "nothing to learn" in all_right.stdout
