"""`chat_template_kwargs`, from the config to the server, the exports and the checks."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from rollmill import TaskRewarder, load_tasks
from rollmill.cli.app import app
from rollmill.core.config.models import Model
from rollmill.core.errors import InputError
from rollmill.engines.fetching import server_fingerprint
from rollmill.exports.check import TRAINERS, sequences_of
from rollmill.training.examples import Encoder
from support.chat_server import ChatServer
from support.chats import QUESTION, renderer_of, with_template
from support.exported import exported, right
from support.project import Project

OFF = {"enable_thinking": False}
CLOSED = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """This template opens a thought unless it is told not to. The server's /tokenize uses it too."""
    folder = tmp_path_factory.mktemp("kwargs")
    tokenizer = with_template(folder / "tokenizer", "qwen3_5_think")
    exports = {"sft": ["planner"], "gold_sft": ["planner"], "rendered": True}
    project, _, prompts = exported(folder, tokenizer, model={"chat_template_kwargs": OFF}, exports=exports)
    return project, tokenizer, prompts


def test_sampling_exports_and_training_see_one_prompt(run):
    project, tokenizer, prompts = run
    assert all(prompt.endswith(CLOSED) for prompt in prompts)
    for file in ("round0/pairs/plans", "round0/groups/planner", "gold/planner", "rl/train_prompts"):
        assert project.lines(f"export/{file}.jsonl")[0]["chat_template_kwargs"] == OFF
    row, twin = (project.lines(f"export/round0/sft/{each}planner.jsonl")[0] for each in ("", "rendered/"))
    assert twin["prompt"] in prompts and "chat_template_kwargs" not in twin
    plain, told = renderer_of(tokenizer), renderer_of(tokenizer, chat_template_kwargs=OFF)
    assert plain.decode(sequences_of(row, TRAINERS["sft"], plain).prompt) == twin["prompt"]
    assert plain.decode(Encoder(told).example(row).ids["input_ids"]).startswith(twin["prompt"])
    grouped = project.lines("export/round0/groups/planner.jsonl")[0]
    assert plain.decode(grouped["token_ids"]).startswith(twin["prompt"])


def test_the_reward_expects_no_thought_and_refuses_a_trainer_that_was_not_told(run):
    row = run[0].lines("export/rl/train_prompts.jsonl")[0]
    reward = TaskRewarder(load_tasks(run[0].results))

    def under(arguments):
        trainer = SimpleNamespace(chat_template_kwargs=arguments, max_completion_length=9)
        columns = {name: [value] for name, value in row.items()} | {"completion_ids": [[1]]}
        return reward(completions=[right(1)], log_metric=SimpleNamespace(__self__=trainer), **columns)

    assert under(OFF) == [1]
    with pytest.raises(InputError, match="GRPOConfig"):
        under({})


def test_check_export_knows_that_grpo_ignores_the_column(run):
    project, tokenizer, _ = run
    file = project.results / "export/rl/train_prompts.jsonl"
    command = ["check-export", str(file), "--model", str(tokenizer), "--trainer", "grpo"]
    assert "grpo ignores the chat_template_kwargs" in CliRunner().invoke(app, command).output
    assert CliRunner().invoke(app, [*command, "--chat-template-kwargs", json.dumps(OFF)]).exit_code == 0


def test_a_misspelt_argument_is_refused_and_false_as_text_is_false(run):
    with pytest.raises(InputError, match="Did you mean 'enable_thinking'"):
        renderer_of(run[1], chat_template_kwargs={"enable_thinkng": False})
    as_text = renderer_of(run[1], chat_template_kwargs={"enable_thinking": "false"})
    assert as_text.render(QUESTION).endswith(CLOSED)


def test_a_chat_api_is_sent_them_and_its_samples_are_filed_apart(tmp_path):
    with ChatServer(lambda body, seed: right(1)) as server:
        model = server.model() | {"chat_template_kwargs": OFF}
        stages = [{"name": "planner", "model": "m", "prompt": "planner"}]
        Project(tmp_path, train=1, models={"m": model}, stages=stages).grow()
    assert server.served[0]["chat_template_kwargs"] == OFF
    assert server_fingerprint(Model(**model)) != server_fingerprint(Model(**server.model()))
