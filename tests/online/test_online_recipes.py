"""What a `grpo` recipe trains on, and when it trains again."""

import contextlib

import pytest

from rollmill.core.config import load_config
from rollmill.core.errors import ConfigError
from rollmill.core.plan import Round
from rollmill.training.job import Training
from support.project import question, served
from support.roles import HELPFUL, IDLE, RIGHT, WRONG, Scripted, group_of


@pytest.fixture
def made(project):
    made = project("validator")
    made.write_questions("dev", [question(5)])
    made.settings["data"].append({"split": "dev", "path": "dev.jsonl", "databases": "databases"})
    made.settings["stages"][1]["max_tokens"] = 12
    made.settings |= {"rounds": 2, "train": {"validator": {"method": "grpo"}}}
    return made


def training(made, stage="validator", arm=None):
    made.run(f"results/export/round0/prompts/{stage}.jsonl")
    config = load_config(made.write_config())
    return Training(config, Round(1, arm), config.stage(stage), 1)


def test_whatever_only_a_frozen_stage_reads_trains_again(made):
    keys = [training(made).weights_key]
    made.settings["models"]["fixer"]["concurrency"] = 3
    assert training(made).weights_key == keys[0]
    for change in (
        lambda: made.write_questions("train", [question(1) | {"evidence": "Prices are in coins."}]),
        lambda: made.settings["models"]["fixer"].update(context_length=4000),
        lambda: made.settings["models"]["fixer"].update(chat_format="llama3"),
        lambda: made.settings["stages"][2].update(k=3),
    ):
        change()
        keys.append(training(made).weights_key)
    assert len(set(keys)) == 5


def test_mixed_only_goes_by_each_recipes_own_signal(made, server, monkeypatch):
    """The plans are all wrong, and only one of them leads to a right fix."""
    planner, _, fixer = made.settings["stages"]
    made.settings["stages"] = [planner, fixer]
    made.settings["models"]["planner"] = served(server, "planner")
    server.reply = lambda model, prompt, seed: (
        WRONG.replace("2", str(2 + seed % 2)) if model == "planner" else RIGHT if "= 3" in prompt else WRONG
    )
    made.settings |= {"rounds": 2, "exports": {"mixed_only": True}, "train": {}}
    made.settings["arms"] = {
        name: {"planner": {"method": "grpo", "signal": name}} for name in ("reward", "value")
    }
    # A scripted server stands in for weights that could be trained.
    monkeypatch.setattr("rollmill.core.config.references._check_recipes", lambda *_: None)
    made.settings["models"]["planner"]["model"] = made.settings["models"]["tiny"]["model"]
    made.settings["models"]["planner"]["context_length"] = 4000
    assert [len(training(made, "planner", arm).examples) for arm in ("reward", "value")] == [0, 1]


def test_a_prompt_that_is_left_out_is_never_visited(made, server):
    server.reply = lambda model, prompt, seed: WRONG.replace("2", "2" + " + 0" * 30 * (seed % 2))
    made.settings["train"]["validator"] |= {"max_length": 100, "overlong": "drop"}
    policy = Scripted(made.folder / "tiny", [HELPFUL], [IDLE])
    with contextlib.closing(training(made)._groups(None)) as groups:
        assert all(group_of(groups, policy) for _ in range(8))
    assert len({tuple(prompt) for prompt in policy.asked}) == 1


def test_a_command_gets_no_prompts_that_it_could_not_score(made):
    with pytest.raises(ConfigError, match="fit only a stage of one answer"):
        made.check(train={"validator": {"method": "grpo", "command": "cp {model} {output}"}})
