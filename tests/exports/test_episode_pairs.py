"""Pairs of episodes: every trainer scores the replies as they were sampled, and no observation."""

import contextlib
import itertools
import json
import math
import shutil
from pathlib import Path

import pytest

from rollmill.core.config import load_config
from rollmill.core.errors import InputError
from rollmill.core.plan import Round
from rollmill.engines.fetching import fetch_model
from rollmill.exports.check import TRAINERS, check_export
from rollmill.store.atomic import write_json, write_jsonl
from rollmill.store.layout import Layout
from rollmill.training.job import train_stage
from support.chats import TEMPLATES, renderer_of
from support.exported import exported, right
from support.manual import blocks
from support.scripted_server import Reply
from support.tiny_model import make_tiny_model
from support.trl_trainers import trl_trainer

PAIRS = "export/round0/pairs/{}agent.jsonl"


def agent(model, prompt, seed):
    if "AS probe" not in prompt:
        return f"<think>\nLook.\n</think>\n\n```sql\nSELECT {seed % 2} + 70 AS probe\n```"
    return (
        f"<think>\nSo.\n</think>\n\nFinal SQL query:\n```sql\n{right(1 if '1 + 70' in prompt else 22)}\n```"
    )


@pytest.fixture(scope="module", params=["qwen2_5", "qwen3"])
def run(request, tmp_path_factory):
    """Qwen3's template drops earlier thoughts, so there each reply has a sequence of its own."""
    folder = tmp_path_factory.mktemp("episodes")
    model = make_tiny_model(folder / "model")
    shutil.copy(TEMPLATES / f"{request.param}.jinja", model / "chat_template.jinja")
    project, *_ = exported(
        folder,
        model,
        script=agent,
        train=1,
        stages=[{"name": "agent", "model": "m", "prompt": "sql-agent", "max_turns": 3, "k": 2}],
        pairs=[{"name": "agent", "stage": "agent"}],
        exports={"tinker": True},
    )
    return project, model


def one_agent(folder, script, k):
    tokenizer = make_tiny_model(folder / "model")
    stages = [
        {"name": "agent", "model": "m", "prompt": "sql-agent", "max_turns": 2, "max_tokens": 150, "k": k}
    ]
    pairs = [{"name": "agent", "stage": "agent", "max_per_group": 1}]
    exports = {"sft": ["agent"], "kto": ["agent"], "sft_per_group": k}
    project, *_ = exported(
        folder, tokenizer, script=script, train=1, stages=stages, pairs=pairs, exports=exports
    )
    return project, {row["sample_id"]: row for row in project.lines("export/round0/groups/agent.jsonl")}


def playing(*episodes):
    """Each episode is two replies, and is known by the number that the first one holds."""
    starts = itertools.cycle(episodes)

    def script(model, prompt, seed):
        return (
            next((second for at, (_, second) in enumerate(episodes) if f"AS probe{at}" in prompt), None)
            or next(starts)[0]
        )

    return script


def query(sql, final=False):
    return "Final SQL query:\n" * final + f"```sql\n{sql}\n```"


@pytest.mark.parametrize(("submits", "chosen"), [(False, "max_turns"), (True, "submitted")])
def test_a_right_episode_that_ran_out_of_turns_is_chosen_for_want_of_another(tmp_path, submits, chosen):
    lasts = [query("SELECT 0", final=True), *[query(right(1))] * 3, *[query(right(1), final=True)] * submits]
    script = playing(*((query(f"SELECT 1 AS probe{at}"), last) for at, last in enumerate(lasts)))
    project, rows = one_agent(tmp_path, script, k=len(lasts))
    (pair,) = project.lines(PAIRS.format(""))
    assert rows[pair["chosen_id"]]["finish_reason"] == chosen
    assert rows[pair["chosen_id"]]["advantage"] > 0


def test_no_export_learns_from_an_episode_with_a_cut_off_reply(tmp_path):
    script = playing(
        (Reply(query("SELECT 1 AS probe0") + "\nSo" * 200, "length"), query(right(1), final=True)),
        (query("SELECT 1 AS probe1"), query("SELECT 0", final=True)),
    )
    project, rows = one_agent(tmp_path, script, k=2)
    assert sorted((row["reward"], row["advantage"]) for row in rows.values()) == [(0, 0), (1, 0)]
    assert project.lines(PAIRS.format("")) == project.lines("export/round0/sft/agent.jsonl") == []
    assert {row["label"] for row in project.lines("export/round0/kto/agent.jsonl")} == {False}


def as_sampled(project, model, side):
    """The log-probability of each token that was sampled, by transformers alone."""
    import torch
    from transformers import AutoModelForCausalLM

    (pair,), network, found = project.lines(PAIRS.format("")), AutoModelForCausalLM.from_pretrained(model), []
    for row in project.lines("export/round0/groups/agent.jsonl"):
        if row["sample_id"] == pair[f"{side}_id"]:
            ids, mask = torch.tensor(row["token_ids"]), torch.tensor(row["loss_mask"]).bool()
            with torch.no_grad():
                scores = network(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            found += scores[mask[1:], 0].tolist()
    return found


def test_the_twin_holds_the_sampled_sequences_and_tinker_gets_nothing(run):
    project, _ = run
    (pair,), rows = (
        project.lines(PAIRS.format("rendered/")),
        project.lines("export/round0/groups/agent.jsonl"),
    )
    for side in ("chosen", "rejected"):
        own = [row for row in rows if row["sample_id"] == pair[f"{side}_id"]]
        assert pair[f"{side}_input_ids"] == [token for row in own for token in row["token_ids"]]
        assert pair[f"{side}_loss_mask"] == [bit for row in own for bit in row["loss_mask"]]
        assert pair[f"{side}_position_ids"] == [at for row in own for at in range(len(row["token_ids"]))]
    assert not (project.results / PAIRS.format("tinker/")).exists()


@pytest.mark.parametrize("form", ["", "rendered/"])
def test_the_check_measures_episodes_and_finds_observations_without_a_mask(run, form, tmp_path):
    project, model = run
    path, renderer = project.results / PAIRS.format(form), renderer_of(model)
    longest = max(len(row["token_ids"]) for row in project.lines("export/round0/groups/agent.jsonl"))
    assert check_export(path, TRAINERS["dpo"], renderer, longest).problems == []
    (problem,) = check_export(path, TRAINERS["dpo"], renderer, longest - 1).problems
    assert f"refused and 0 cut; DPOConfig(max_length={longest})" in problem

    (pair,) = project.lines(PAIRS.format(form))
    write_jsonl(tmp_path / "bare.jsonl", [{key.removesuffix("_turns"): pair[key] for key in pair}])
    assert check_export(tmp_path / "bare.jsonl", TRAINERS["dpo"], renderer).scored_observations == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "settings"),
    [("", ""), ("", "precompute_ref_log_probs=True, "), ("rendered/", "")],
    ids=["messages", "precomputed", "twin"],
)
def test_the_manuals_example_scores_the_sampled_replies(run, form, settings):
    project, model = run
    (example,) = (each for each in blocks("docs/exports.md", "python") if "EpisodeDPOTrainer" in each)
    settings += "use_cpu=True, bf16=False, max_steps=1, logging_steps=1, save_strategy='no', "
    example = example.replace("DPOConfig(", f"DPOConfig({settings}").replace("pairs/", f"pairs/{form}")
    with contextlib.chdir(project.folder):
        exec(
            example.replace('split="train"', 'split="train", cache_dir="rows"'),
            names := {"model": str(model)},
        )
    step = names["trainer"].state.log_history[0]
    for side in ("chosen", "rejected"):
        assert step[f"logps/{side}"] == pytest.approx(sum(as_sampled(project, model, side)), rel=1e-4)
        # A reward is the policy's log-probability less the reference's, and both begin as one model.
        assert step[f"rewards/{side}"] == pytest.approx(0, abs=1e-3)
    assert step["grad_norm"] > 0


@pytest.mark.slow
def test_no_episode_is_cut_or_scored_without_its_mask(run):
    project, model = run
    with pytest.raises(InputError, match=r"Set DPOConfig\(max_length=\d+\)"):
        trl_trainer("EpisodeDPO", model, project.results / PAIRS.format(""), max_length=64)
    for form in ("", "rendered/"):
        with pytest.raises(KeyError, match="chosen"):
            trl_trainer("DPO", model, project.results / PAIRS.format(form))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "weights"), [("dpo", "lora"), ("dpo", "full"), ("orpo", "lora")])
def test_recipes_score_the_sampled_replies(run, method, weights, monkeypatch):
    project, model = run
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.settings["models"] = {"m": {"model": str(model)}}
    project.settings |= {
        "rounds": 2,
        "train": {"agent": {"method": method, "data": "agent", "weights": weights}},
    }
    config = load_config(project.write_config())
    write_json(Layout(config.output).fetched_model("m"), fetch_model(config.models["m"], config.cache_folder))
    train_stage(config, Round(1), "agent", threads=1)
    step = json.loads(Path(config.output, "models/round1/agent/training.json").read_bytes())["history"][0]
    for side in ("chosen", "rejected"):
        scores = as_sampled(project, model, side)
        assert step[f"logps/{side}"] == pytest.approx(
            sum(scores) / (1 if method == "dpo" else len(scores)), rel=1e-4
        )
    if method == "dpo":
        assert step["loss"] == pytest.approx(math.log(2), abs=1e-3)
    else:
        assert step["nll_loss"] == pytest.approx(-step["logps/chosen"], rel=1e-4)
