import contextlib
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.cli.doctor import checks
from rollmill.core.config import parse_config
from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError
from rollmill.training.settings import check_training, resolve

SFT, ORPO, GRPO = {"method": "sft"}, {"method": "orpo", "data": "indep"}, {"method": "grpo"}


def configured(recipe, stage=None, **more):
    return parse_config(
        {
            "data": [{"split": "train", "path": "a"}, {"split": "dev", "path": "b"}],
            "models": {"m": {"model": "org/name"}},
            "stages": [{"name": "planner", "model": "m", "prompt": "planner"} | (stage or {})],
            "pairs": [{"name": "indep", "stage": "planner"}],
            "rounds": 2,
            "train": {"planner": recipe},
        }
        | more
    )


def test_sft_data_is_gold_in_a_warm_start_and_best_elsewhere():
    config = configured(SFT, warm_start={"planner": SFT}, arms={"warm_start": {"planner": SFT}})
    sections = config.warm_start, config.train, config.arms["warm_start"]
    assert [section["planner"].data for section in sections] == ["gold", "best", "best"]


@pytest.mark.parametrize("recipe", [SFT, ORPO, GRPO, ORPO | {"command": "train {output}"}])
def test_a_dumped_config_reads_back_the_same(recipe):
    config = configured(recipe)
    assert parse_config(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (SFT | {"data": "indep"}, "data: `sft` trains on `best` or `gold`"),
        ({"method": "dpo"}, "data: `dpo` trains on pairs"),
        (GRPO | {"data": "indep"}, "data: `grpo` samples as"),
        (SFT | {"beta": 0.2}, "beta: `sft` has no such setting"),
        (ORPO | {"group_size": 2}, "group_size: `orpo` has no such"),
        (ORPO | {"method": "dpo", "beta": 0}, "beta: DPO learns nothing"),
        (SFT | {"weights": "full", "lora_rank": 4}, "lora_rank: `weights: full` trains no adapter"),
        (GRPO | {"group_size": 5}, "group_size: a step holds whole groups"),
        (SFT | {"gpus": 2}, "gpus: the built-in trainers use one GPU"),
        (SFT | {"trl": {"max_length": 9}}, "trl.max_length: rollmill sets this argument itself. Use the"),
        (SFT | {"trl": {"packing": True}}, "trl.packing: rollmill sets"),
        (SFT | {"command": "train {ouput}"}, "command: {ouput} is no placeholder. Did you mean 'output'?"),
        (SFT | {"command": "train {data}"}, "command: it must write the trained model to {output}"),
        (SFT | {"command": "train {output} > log"}, "command: no shell runs this"),
        (SFT | {"command": "train '{output}"}, "command: No closing quotation"),
        (SFT | {"command": "train {output}", "epochs": 2}, "epochs: a `command` brings its own settings"),
    ],
)
def test_a_recipe_that_cannot_work_names_its_key(recipe, message):
    with pytest.raises(ConfigError, match=re.escape(f"train.planner.{message}")):
        configured(recipe)


@given(st.lists(st.sampled_from([*"{}$'\"\\ |=\0é", "{output}", "{data}", "a.py", "x" * 300])).map("".join))
def test_any_command_is_read_or_refused_plainly(command):
    with contextlib.suppress(ConfigError):
        recipe = configured(SFT | {"command": command}).train["planner"]
        assert any("{output}" in word for word in recipe.command)
        assert recipe.command_files() == []


@pytest.mark.parametrize(
    ("of_stage", "of_recipe", "expected"),
    [(0.6, None, 0.6), (0, None, 1), ([0.5, 0.9], None, 1), (0.6, 1.2, 1.2)],
)
def test_grpo_samples_at_one_positive_temperature(of_stage, of_recipe, expected):
    config = configured(GRPO | {"temperature": of_recipe}, {"temperature": of_stage})
    settings = resolve(config.train["planner"], config.stages[0], seed=1, format_stops=())
    assert settings.arguments["temperature"] == expected


def test_only_a_command_inherits_several_gpus():
    assert Recipe(**SFT).job_gpus(4) == 1
    assert Recipe(**SFT, command="train {output}").job_gpus(4) == 4
    assert Recipe(**SFT, gpus=0).job_gpus(4) == 0


def test_missing_trl_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ConfigError, match=r"train.planner: .*trl.*pip install 'rollmill\[train\]'"):
        check_training("train.planner", Recipe(**SFT))
    check_training("train.planner", Recipe(**SFT, command=[sys.executable, "{output}"]))


def test_what_training_on_a_gpu_lacks_is_found_before_any_job(tmp_path, monkeypatch):
    def doctor(on_cluster=False, **recipe):
        found = checks(configured(SFT | recipe), on_cluster=on_cluster)
        return next(check for check in found if check.name == "training").run()

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("rollmill.training.settings.version", lambda name: "2.13.0+cpu")
    with pytest.raises(ConfigError, match="built for the CPU alone"):
        doctor(gpus=1, on_cluster=True)
    monkeypatch.setattr("rollmill.training.settings.version", lambda name: "2.13.0")
    assert "can run" in doctor()
    with pytest.raises(ConfigError, match="needs 1 and this machine shows 0"):
        doctor(gpus=1)
    assert re.search("`gcc`.*compute nodes may differ", doctor(gpus=1, on_cluster=True))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(ConfigError, match="`gcc`, which is not on PATH"):
        doctor()
    assert "can run" in doctor(gpus=0)
    (tmp_path / "clang").touch(mode=0o755)
    assert "gcc" not in doctor(gpus=1, on_cluster=True)


def test_a_missing_program_is_found_before_any_job():
    with pytest.raises(ConfigError, match=r"train\.planner\.command: 'no-such-trainer' is not"):
        check_training("train.planner", Recipe(**SFT, command="no-such-trainer {output}"))
