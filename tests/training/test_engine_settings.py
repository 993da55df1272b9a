"""A trained folder as vLLM reads it: its stop tokens, and its RoPE settings under their older names."""

import json

import pytest

from rollmill.core.config.models import Model
from rollmill.engines.checkpoints import model_config
from rollmill.prompts.renderer import Renderer
from rollmill.training.weights import prepare_for_engines
from support.tiny_model import CHATML, make_tiny_model

END_OF_TEXT, END_OF_TURN = 0, 2
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LINEAR = {"rope_type": "linear", "factor": 8.0}
COPY = {"method": "sft", "command": "cp -r {model}/. {output}"}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def as_base_model(folder):
    edit(folder / "config.json", eos_token_id=END_OF_TEXT)
    edit(folder / "generation_config.json", eos_token_id=END_OF_TEXT)
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    return folder


def stops(folder):
    return json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param({"method": "sft"}, marks=pytest.mark.slow, id="lora"),
        pytest.param({"method": "sft", "weights": "full"}, marks=pytest.mark.slow, id="full"),
        pytest.param(COPY, id="command"),
    ],
)
def test_a_tuned_base_model_stops_at_the_end_of_a_turn_and_keeps_its_rope(bench, recipe):
    edit(as_base_model(bench.base) / "config.json", rope_theta=1e6, rope_scaling=YARN)
    folder = bench.train(recipe)
    assert (stops(folder), stops(bench.base)) == ([END_OF_TEXT, END_OF_TURN], END_OF_TEXT)
    assert (model_config(folder)["rope_theta"], model_config(folder)["rope_scaling"]) == (1e6, YARN)
    if "command" not in recipe:
        from transformers import AutoConfig

        assert AutoConfig.from_pretrained(folder).rope_parameters == YARN | {"rope_theta": 1e6}


def test_cached_weights_that_would_never_stop_are_mended(bench):
    as_base_model(bench.base)
    edit(bench.train(COPY) / "generation_config.json", eos_token_id=END_OF_TEXT)
    assert stops(bench.train(COPY)) == [END_OF_TEXT, END_OF_TURN]


@pytest.mark.parametrize(
    ("closer", "expected"),
    [
        ("<|im_end|><|endoftext|>", [0, 2]),
        ("</answer><|im_end|>", [0, 2]),
        ("<|endoftext|>", [0]),
        (";", [0]),
    ],
)
def test_only_a_special_token_becomes_a_stop_and_a_missing_file_is_written(tmp_path, closer, expected):
    folder = as_base_model(make_tiny_model(tmp_path))
    (folder / "generation_config.json").unlink()
    edit(folder / "tokenizer_config.json", chat_template=CHATML.replace("<|im_end|>", closer))
    prepare_for_engines(folder, Renderer(Model(model=str(folder)), str(folder)))
    assert stops(folder) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "older"),
    [
        ("qwen2", {"rope_theta": 1e6}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("phi", {"rope_theta": 2e4, "partial_rotary_factor": 0.25}),
        ("gemma3_text", {"rope_theta": 2e6, "rope_local_base_freq": 2e4, "rope_scaling": LINEAR}),
        ("olmo3", {"rope_theta": 5e5, "rope_scaling": YARN}),
    ],
)
def test_what_transformers_5_saved_gets_the_older_names_back(tmp_path, model_type, older):
    from transformers import AutoConfig

    folder = make_tiny_model(tmp_path / "model")
    renderer = Renderer(Model(model=str(folder)), str(folder))
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(older)))
    config.save_pretrained(output := tmp_path / "output")
    assert "rope_theta" not in model_config(output)
    prepare_for_engines(output, renderer)
    assert {key: model_config(output)[key] for key in older} == older
    assert AutoConfig.from_pretrained(output).rope_parameters == config.rope_parameters
