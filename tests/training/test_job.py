"""The job around a trainer. A small program stands in for TRL, so torch is not loaded."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rollmill.core.errors import ConfigError, InfrastructureError, InputError
from rollmill.core.plan import Round
from rollmill.prompts.renderer import Renderer
from rollmill.training.job import Training, train_stage
from support.project import question
from support.tiny_model import CHATML, make_tiny_model

TRAINER = """
import json, os, shutil, sys, time
from pathlib import Path

model, data, output, checkpoints = (Path(word.split("=", 1)[1]) for word in sys.argv[1:5])
call = {
    "rows": [json.loads(line) for line in data.read_text().splitlines()],
    "template": (model / "chat_template.jinja").read_text(),
    "resumed": (checkpoints / "step").exists(),
    "output": os.listdir(output),
    "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
    "rest": sys.argv[5:],
}
with open("calls.jsonl", "a") as calls:
    print(json.dumps(call), file=calls)
(checkpoints / "step").touch()
shutil.copy(model / "config.json", output)
while Path("hold").exists():
    time.sleep(0.02)
if Path("fail").exists():
    sys.exit(3)
if not Path("forget").exists():
    (output / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-1] + b"?")
"""
COMMAND = [sys.executable, "trainer.py", "--model={model}", "-d={data}", "-o={output}", "-c={checkpoints}"]
RECIPE = {"method": "orpo", "data": "indep", "command": COMMAND}
JOB = """
from rollmill.core.config import load_config
from rollmill.core.plan import Round
from rollmill.training.job import train_stage
train_stage(load_config("experiment.yaml"), Round(1), "planner", threads=1)
"""


@pytest.fixture(autouse=True)
def trainer(bench):
    Path("trainer.py").write_text(TRAINER)


def calls():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


def test_a_command_gets_whole_paths_the_template_in_force_and_token_ids(bench):
    Path("chat.jinja").write_text("Be brief.\n" + CHATML)
    bench.settings["models"]["tiny"]["chat_template"] = "chat.jinja"
    recipe = RECIPE | {"command": [*COMMAND, "{seed}", "{gpus}", '{"a": 1}', "${HOME}"]}
    folder = bench.train(recipe)

    (call,) = calls()
    assert call["rest"] == ["100", "0", '{"a": 1}', "${HOME}"]
    assert not Path("pwned").exists()
    assert call["template"] == (folder / "chat_template.jinja").read_text() == "Be brief.\n" + CHATML
    assert not (bench.base / "chat_template.jinja").exists()
    renderer = Renderer(bench.stage_job(recipe)[0].models["tiny"], str(folder))
    assert len(call["rows"]) == 4
    for row in call["rows"]:
        assert renderer.decode(row["prompt_ids"]) == renderer.render(row["prompt"])
        assert renderer.decode(row["rejected_ids"]) == "ls && cat<|im_end|>"


def test_the_link_to_the_weights_survives_a_move(bench):
    weights = (bench.train(RECIPE) / "model.safetensors").read_bytes()
    moved = bench.results.rename("moved")
    assert (moved / "models/round1/planner/model.safetensors").read_bytes() == weights


def test_weights_are_reused_across_paths_arms_row_order_and_idle_settings(bench):
    first = bench.train(RECIPE)
    bench.settings["models"]["tiny"]["model"] = str(shutil.copytree(bench.base, bench.folder / "copy"))
    bench.settings["arms"] = {"other": {}}
    rows = bench.rows
    bench.rows = lambda method: reversed(list(rows(method)))
    assert bench.train(RECIPE | {"max_length": 4000, "gpus": 0}, Round(1, "other")) == first
    assert len(calls()) == 1


def test_every_input_of_training_gives_new_weights(bench):
    folders = [bench.train(RECIPE)]
    for change in (
        lambda: bench.replies.pop(),
        lambda: bench.settings.update(seed=7),
        lambda: make_tiny_model(bench.base, seed=1),
        lambda: bench.settings["models"]["tiny"].update(chat_format="llama3"),
        lambda: Path("trainer.py").write_text(TRAINER + "# edited"),
    ):
        change()
        folders.append(bench.train(RECIPE))
    assert len(set(folders)) == len(calls()) == 6


def test_the_key_follows_settings_and_for_grpo_the_grading_and_sampling(bench):
    def key(method, **recipe):
        config, round_, _ = bench.stage_job({"method": method} | recipe)
        return Training(config, round_, config.stages[0], 1).weights_key

    sft, grpo = key("sft"), [key("grpo")]
    assert sft == key("sft", checkpoint_steps=3, learning_rate=2e-4, epochs=1.0, lora_alpha=32)
    changes = [{"epochs": 2}, {"weights": "full"}, {"lora_rank": 4}, {"trl": {"warmup_steps": 1}}]
    assert len({sft, *(key("sft", **change) for change in changes)}) == 5
    for section, change in (
        (bench.settings, {"grading": {"rule": "spider"}}),
        (bench.settings["stages"][0], {"stop": [";"]}),
        (bench.settings["stages"][0], {"top_p": 0.5}),
    ):
        section.update(change)
        (bench.results / "tasks.parquet").unlink()  # each task carries its own grading
        grpo.append(key("grpo"))
    bench.write_questions("train", [question(number) | {"sql": "SELECT 1"} for number in range(1, 5)])
    (bench.results / "tasks.parquet").unlink()
    assert len({*grpo, key("grpo")}) == 5
    assert key("sft") == sft


def test_a_failed_command_publishes_nothing_and_finds_its_checkpoints_again(bench):
    Path("fail").touch()
    with pytest.raises(InfrastructureError, match=r"train\.planner\.command exited with status 3"):
        bench.train(RECIPE)
    assert {path.suffix for path in (bench.results / "cache/models").iterdir()} == {".lock", ".training"}
    Path("fail").unlink()
    folder = bench.train(RECIPE)
    assert [(call["resumed"], call["output"]) for call in calls()] == [(False, []), (True, [])]
    assert not folder.with_suffix(".training").exists()


def test_a_command_that_saves_no_weights_is_an_error(bench):
    Path("forget").touch()
    with pytest.raises(InputError, match=r"succeeded, but \{output\} holds no weights"):
        bench.train(RECIPE)


@pytest.mark.parametrize("first_is_killed", [False, True])
def test_a_second_job_waits_for_the_first_or_for_its_orphan(bench, first_is_killed):
    bench.stage_job(RECIPE)
    Path("hold").touch()
    jobs = []
    try:
        for expected in ("running", "Waiting for it"):
            jobs.append(subprocess.Popen([sys.executable, "-c", JOB], stderr=subprocess.PIPE, text=True))
            assert any(expected in line for line in jobs[-1].stderr)
            while not Path("calls.jsonl").exists():
                time.sleep(0.02)
            if first_is_killed:
                jobs[0].kill()
                jobs[0].wait()
    finally:
        Path("hold").unlink()
        for job in jobs:
            job.communicate()
    assert jobs[1].returncode == 0
    assert len(calls()) == 1 + first_is_killed


def test_a_command_sees_only_its_leased_gpus(bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6")
    bench.train(RECIPE | {"command": [*COMMAND, "{gpus}"], "gpus": 2})
    bench.train(RECIPE | {"gpus": 0})
    assert [(call["gpus"], call["rest"]) for call in calls()] == [("3,5", ["2"]), ("", [])]


@pytest.mark.parametrize(("signal", "why"), [("reward", "different scores"), ("value", "better than luck")])
def test_no_pairs_keeps_the_previous_weights_and_says_why(bench, capsys, signal, why):
    bench.replies, bench.settings["pairs"][0]["signal"] = [], signal
    assert bench.train({"method": "orpo", "data": "indep"}) == bench.base
    said = capsys.readouterr().err
    assert "train.planner: 'indep' has no pairs" in said and why in said
    assert "round1 keeps the weights of round0" in said


def test_a_warm_start_without_rows_is_an_error(bench):
    bench.replies, bench.settings["warm_start"] = [], {"planner": {"method": "sft"}}
    with pytest.raises(InputError, match=r"warm_start\.planner: no task is trainable"):
        train_stage(*bench.stage_job({"method": "sft"}, Round(0)), threads=1)


def test_families_narrow_the_rows(bench):
    bench.write_questions(
        "train", [question(n) | {"family": "odd" if n % 2 else "even"} for n in range(1, 5)]
    )
    bench.train(RECIPE | {"families": ["odd"]})
    asked = {row["prompt"][0]["content"] for row in calls()[0]["rows"]}
    assert asked == {question(1)["question"], question(3)["question"]}
    with pytest.raises(ConfigError, match=r"train\.planner\.families: .*Did you mean 'even'"):
        bench.train(RECIPE | {"families": ["evn"]})
