"""What the default sequential tests cost and leave behind, beside the other settings of a run."""

import contextlib
from collections import Counter

from rollmill.core.config import parse_config
from rollmill.core.config.references import advice
from rollmill.dag.files import Dag
from rollmill.rollout.estimate import estimate
from support.cast import pipeline, spent
from support.fake_vllm import COMMAND, read_journal
from support.project import Project
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer
from support.worlds import World, planted


def test_a_repeated_critique_does_not_multiply_the_fixers_training_data(tmp_path):
    world = World(plan=0.3, base=0.5)

    def terse(model, prompt, seed):
        return "critique 0" if model == "validator" else world(model, prompt, seed)

    with ScriptedServer(terse) as server:
        project = planted(tmp_path, server, 8, stage="planner", planner={"k": 2})
        project.settings["pairs"].append({"name": "fixes", "stage": "fixer", "max_per_group": 1})
        project.settings["exports"] = {"sft": ["fixer"], "sft_per_group": 1}
        project.grow()
        assert spent(server)["validator"] > 8 * 2 * 2
    for name in ("pairs/fixes", "sft/fixer"):
        prompts = Counter(str(row["prompt"]) for row in project.lines(f"export/round0/{name}.jsonl"))
        assert set(prompts.values()) == {1}


def test_a_duel_buys_no_fixes_below_a_greedy_critique_that_it_has_seen(tmp_path):
    with ScriptedServer(World(plan=0.3, base=0.5)) as server:
        stages = {"planner": {"k": 2}, "validator": {"temperature": [0, 0.7]}}
        (project := planted(tmp_path, server, 8, stage="planner", **stages)).grow()
    extra = project.table("round0/train/stages/validator/samples/*").filter(extra=True)
    assert set(extra["temperature"]) == {0.7}


def test_the_estimate_counts_the_plans_drawn_where_the_stages_below_are_skipped(tmp_path):
    with ScriptedServer(World()) as server:
        skipped = {"when": "draft.status != 'ok'"}
        stages = {"planner": {"k": 2, "max_k": 5}, "validator": skipped, "fixer": skipped}
        project = planted(tmp_path, server, 2, stage="planner", **stages)
        with contextlib.chdir(tmp_path):
            planner, *_ = estimate(config := parse_config(project.settings))
        project.grow()
        assert spent(server) == {"planner": planner.most} == {"planner": 10}
    assert advice(config) == []


def test_training_on_pairs_by_value_and_evaluating_takes_one_gpu(tmp_path, server, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    settings = planted(tmp_path, server, 1).settings
    settings["data"].append({"split": "dev", "path": "dev.jsonl"})
    settings["models"] = {name: {"engine": "vllm", "model": "lab/coder"} for name in settings["models"]}
    settings |= {"rounds": 2, "train": {"validator": {"method": "orpo", "data": "set"}}}
    dag = Dag(parse_config(settings))
    assert set(map(dag.generate_gpus, dag.generate_jobs)) == {1}


def test_sequential_tests_run_on_one_gpu_that_the_models_take_in_turn(tmp_path, server, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("ROLLMILL_LEASE_DIR", str(tmp_path / "leases"))
    project = planted(tmp_path, server, 1)
    for name in ("planner", "fixer"):
        folder = make_tokenizer(tmp_path / name)
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_text(name)
        project.settings["models"][name] = {
            "engine": "vllm",
            "model": folder,
            "command": COMMAND,
            "args": ["--fake-journal", str(tmp_path / "journal")],
        }
    project.grow()
    assert [start["devices"] for start in read_journal(tmp_path / "journal", "start")] == ["0", "0"]
    assert len(project.table("round0/train/leaves/*")) == 4


def test_no_export_approves_of_a_constant_that_happens_to_be_right(tmp_path):
    def reply(model, prompt, seed):
        if model == "validator":
            return f"Conclude: {'correct' if seed % 2 else 'incorrect'}."
        return "SELECT 2.5" if model == "planner" else "SELECT price FROM item WHERE id = 1"

    with ScriptedServer(reply) as server:
        project = Project(tmp_path, train=1, **pipeline(server, k=(1, 2, 1)), exports={"sft": ["validator"]})
        project.grow()
    rows = project.lines("export/round0/sft/validator.jsonl")
    assert [row["completion"][0]["content"] for row in rows] == ["Conclude: incorrect."]
