"""Rounds and arms through the real workflow, with real training and sampling on a tiny model."""

import json
import re
from pathlib import Path

import pytest
import yaml

from rollmill.core.config import load_config
from rollmill.report.terminal import print_summary
from support.project import CHECKOUT, Project, question
from support.tiny_model import make_tiny_model

pytestmark = pytest.mark.slow

EXAMPLE = CHECKOUT / "examples/indep-vs-collab.yaml"
# The prompt hides which of these is asked for, so a model that has learnt them can only guess.
QUERIES = ["SELECT 1", "SELECT 2"]
MEMORISE = {"method": "sft", "weights": "full", "learning_rate": 0.01, "epochs": 50, "accumulation": 1}


def tasks(family, queries):
    return [
        {"question": f"{family} {index}", "sql": sql, "db_id": "shop", "family": family}
        for index, sql in enumerate(queries)
    ]


def reply_log_probabilities(folder, prompt, reply_ids):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = torch.tensor(
        AutoTokenizer.from_pretrained(folder).encode(prompt, add_special_tokens=False) + reply_ids
    )
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[-len(reply_ids) :, 0].tolist()


def test_round_one_samples_from_the_weights_trained_on_round_zero(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planner = {"name": "planner", "model": "coder", "prompt": "guess.jinja", "k": 8, "max_tokens": 16}
    orpo = {"method": "orpo", "data": "indep", "learning_rate": 3e-3, "epochs": 10, "beta": 1}
    Path("guess.jinja").write_text("Guess.")
    project = Project(
        tmp_path,
        dev=1,
        models={"coder": {"model": str(make_tiny_model(tmp_path / "tiny"))}},
        stages=[planner],
        pairs=[{"name": "indep", "stage": "planner"}],
        rounds=2,
        warm_start={"planner": MEMORISE | {"families": ["warm"]}},
        evaluation={"greedy": False, "k": 32},
        audit={"untrainable": []},  # the model can only learn the held-out gold by heart
    )
    project.settings["train"] = {"planner": orpo | {"families": ["rollouts"]}}
    project.write_questions("train", tasks("warm", QUERIES) + tasks("rollouts", QUERIES[:1] * 3))
    project.write_questions("dev", tasks("dev", QUERIES[:1]))
    project.run()

    right = {}
    for name in ("base", "round0", "round1"):
        right[name] = project.table(f"{name}/dev/stages/planner/grades/*")["correct"].sum()
    assert right["base"] == 0 < right["round0"] < right["round1"]

    warm, trained = (
        json.loads((project.results / f"models/{name}/planner.json").read_bytes())
        for name in ("round0", "round1")
    )
    record = json.loads((project.results / "models/round1/planner/training.json").read_bytes())
    assert record["base"] == warm["fingerprint"]
    pairs = project.lines("export/round0/pairs/indep.jsonl")
    assert record["rows"] == sum(pair["family"] == "rollouts" for pair in pairs) < len(pairs)
    (prompt,), sample = (
        project.table("round1/dev/stages/planner/prompts/*")["text"],
        project.table("round1/dev/stages/planner/samples/*").row(0, named=True),
    )
    assert sample["model"] == trained["fingerprint"] != warm["fingerprint"]
    new, old = (
        reply_log_probabilities(each["folder"], prompt, sample["token_ids"]) for each in (trained, warm)
    )
    assert sample["logprobs"] == pytest.approx(new, abs=1e-3)
    assert sample["logprobs"] != pytest.approx(old, abs=0.05)

    again = project.run("results/models/round1/planner.json", "--forcerun", "train").stdout
    assert again.count("trained before and are reused") == 2


def test_the_example_of_two_arms_runs_at_tiny_size(bench, monkeypatch, capsys):
    prompts = ["Guess.", *QUERIES]
    bench.write_questions("train", [question(1) | {"question": text} for text in prompts for _ in QUERIES])
    bench.replies = [(sql, None) for _ in prompts for sql in QUERIES]
    guesser = bench.train(MEMORISE)

    load_config(EXAMPLE)
    example = yaml.safe_load(EXAMPLE.read_text())
    del example["data"], example["output"]
    example["pairs"][1]["confidence"] = 0  # the guesser's fixes are luck, so no order could be settled
    project = Project(bench.folder / "arms", dev=1)
    monkeypatch.chdir(project.folder)
    project.write_questions("train", tasks("train", QUERIES * 6))
    project.settings |= example | {"shards": 1, "models": {"coder": {"model": str(guesser)}}}
    for stage, template in zip(example["stages"], ["Guess.", "Guess.", "{{ draft.sql }}"], strict=True):
        stage |= {"prompt": f"{stage['name']}.jinja", "max_tokens": 8}
        Path(stage["prompt"]).write_text(template)
    assert re.search(r"^train +12$", project.run("--dry-run").stdout, re.MULTILINE)

    project.run("all")
    print_summary(project.results)
    answer = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(
        r"Over 3 seeds, this run cannot tell arm (collab from indep|indep from collab), .*\.", answer
    )

    def sampled_from(stage):
        rounds = [
            "round0",
            *(f"round1-{arm}.seed{seed}" for arm in ("indep", "collab") for seed in (1, 2, 3)),
        ]
        return [project.table(f"{each}/dev.greedy/stages/{stage}/samples/*")["model"][0] for each in rounds]

    assert len(set(sampled_from("planner"))) == 7
    assert len(set(sampled_from("validator"))) == 1
    fixers = sampled_from("fixer")
    assert len(set(fixers)) == 4 and fixers[1:4] == fixers[4:]
    assert len(list(project.results.glob("cache/models/*/training.json"))) == 9
    for arm in ("indep", "collab"):
        record = bench.record(project.results / f"models/round1-{arm}.seed2/planner")
        assert record["rows"] == len(project.lines(f"export/round0/pairs/planner-{arm}.jsonl"))
        assert record["settings"]["arguments"]["seed"] == 2
