import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.errors import InputError
from rollmill.exports.check import TRAINERS, check_export
from rollmill.store.atomic import write_jsonl
from support.chats import renderer_of, said, with_template
from support.tiny_model import BOS, make_tokenizer


def row(prompt="Hi", reply="SELECT 1"):
    return {"prompt": [said("user", prompt)], "completion": [said("assistant", reply)]}


@pytest.fixture
def check(tmp_path):
    def run(template, rows, trainer, *flags):
        write_jsonl(tmp_path / "rows.jsonl", rows)
        model = with_template(tmp_path / "model", template)
        arguments = ["check-export", tmp_path / "rows.jsonl", "--model", model, "--trainer", trainer, *flags]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run


def test_long_rows_are_counted_and_the_named_setting_keeps_them(check):
    rows = [row(), row(prompt="~" * 1500), row(reply="~" * 1200)]
    result = check("qwen2_5", rows, "sft")
    assert (result.exit_code, "1 rows would be dropped and 1 cut" in result.output) == (1, True)
    needed = int(result.output.split("SFTConfig(max_length=")[1].split(")")[0])
    assert check("qwen2_5", rows, "sft", "--max-length", needed - 1).exit_code == 1
    kept = check("qwen2_5", rows, "sft", "--max-length", needed)
    assert (kept.exit_code, "EOS in the reply: 1 in 3 replies" in kept.output) == (0, True)
    assert "data.max_prompt_length=" in check("qwen2_5", rows, "verl").output


def test_a_thinking_template_shows_the_first_differing_token(check):
    result = check("deepseek_r1_distill", [row(reply="Count.</think>SELECT 1")], "sft")
    assert result.exit_code == 1
    for expected in ("not a prefix", "First differing token", "stripped reasoning"):
        assert expected in result.output


@pytest.mark.parametrize(
    ("template", "rows", "trainer", "problem"),
    [
        ("llama3", [{"prompt": f"{BOS}Hi"}], "grpo", "doubled BOS"),
        ("qwen2_5", [{"prompt": "Hi"}], "grpo", "BOS before 1 rows that the chat template does not write"),
        ("llama3", [row()], "sft", "lack the tokenizer's EOS"),
        ("llama3", [], "sft", "no rows"),
    ],
)
def test_special_token_faults_are_named(check, template, rows, trainer, problem):
    result = check(template, rows, trainer)
    assert (result.exit_code, problem in result.output) == (1, True)


def test_a_file_for_another_trainer_is_explained(check):
    with pytest.raises(InputError, match="row 1: dpo needs the column `chosen`"):
        check("qwen2_5", [row()], "dpo")


def test_any_file_is_checked_or_refused(tmp_path):
    renderer = renderer_of(make_tokenizer(tmp_path))
    cell = st.none() | st.text(max_size=3) | st.lists(st.sampled_from([said("user", ""), {}, 1]), max_size=2)
    rows = st.dictionaries(
        st.sampled_from(["prompt", "completion", "chosen", "rejected", "label"]), cell, min_size=3
    )

    @given(
        st.binary(max_size=8) | rows.map(lambda each: json.dumps(each).encode()),
        st.sampled_from(list(TRAINERS)),
    )
    def survives(content, trainer):
        (tmp_path / "rows.jsonl").write_bytes(content)
        with suppress(InputError):
            assert check_export(tmp_path / "rows.jsonl", TRAINERS[trainer], renderer).describe()

    survives()
