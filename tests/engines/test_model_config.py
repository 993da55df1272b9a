"""What is refused before any job starts."""

import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from rollmill.core.config import parse_config
from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError
from rollmill.engines.availability import check_model

LOCAL = {"model": "lab/model"}
VLLM = LOCAL | {"engine": "vllm"}
SERVER = LOCAL | {"engine": "server", "url": "http://localhost:8000", "revision": 1}


def parse(settings):
    data = [{"split": "train", "path": "tasks.jsonl"}]
    stages = [{"name": "planner", "model": "m", "prompt": "planner"}]
    return parse_config({"data": data, "models": {"m": settings}, "stages": stages}).models["m"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "model: this key is required"),
        (LOCAL | {"url": "http://localhost"}, "url: .*`engine: server`"),
        (LOCAL | {"gpus": 2}, "gpus: .*one GPU"),
        (LOCAL | {"dtype": "int8"}, "dtype: .*bfloat16"),
        (LOCAL | {"chat_template": "a.jinja", "chat_format": "qwen"}, "chat_format: "),
        (SERVER | {"revision": None}, "revision: .*change it whenever the weights change"),
        (SERVER | {"url": []}, "url: .*needs its address"),
        (SERVER | {"url": "localhost:8000"}, "url: expected an address"),
        (SERVER | {"url": ["http://a", "http://b:port"]}, "url: .*b:port"),
        (SERVER | {"url": "http://me:secret@a"}, "url: a password"),
        (SERVER | {"api_key_env": "sk-secret"}, "api_key_env: expected a variable"),
        (SERVER | {"model": None, "served_name": "a"}, "model: .*chat_format"),
        (SERVER | {"model": None, "chat_format": "qwen"}, "served_name: "),
        (SERVER | {"adapter": "lora"}, "adapter: the `server` engine does not use"),
        (SERVER | {"gpus": 1}, "gpus: "),
        (SERVER | {"concurrency": 0}, "concurrency: "),
        (VLLM | {"gpus": 3, "tensor_parallel_size": 2}, "tensor_parallel_size: it must divide"),
        (VLLM | {"gpu_memory_share": 90}, "gpu_memory_share: "),
        (VLLM | {"args": ["--max_model_len=9"]}, "args: .*`context_length`"),
        (VLLM | {"args": "--port 8000"}, "args: each job chooses"),
        (VLLM | {"command": "'vllm serve"}, "command: No closing quotation"),
    ],
)
def test_a_bad_model_names_its_key(settings, message):
    with pytest.raises(ConfigError, match=rf"^models\.m\.{message}") as caught:
        parse(settings)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [(LOCAL, 0), (LOCAL | {"gpus": 1}, 1), (SERVER, 0), (VLLM, 1), (VLLM | {"tensor_parallel_size": 4}, 4)],
)
def test_gpus_asked_for_survive_a_round_trip(settings, gpus):
    assert parse(parse(settings).model_dump(mode="json")).job_gpus == gpus


@given(st.text() | st.text("[]:/.1av%é ").map("http://{}".format), st.text() | st.lists(st.text("-=_ap ")))
def test_any_url_or_args_are_accepted_or_refused_cleanly(url, args):
    with suppress(ValidationError):
        assert Model(**SERVER | {"url": url}).urls[0].lower().startswith("http")
    with suppress(ValidationError):
        assert all(flag.startswith("-") for flag in Model(**VLLM, args=args).flags)


@pytest.mark.parametrize(
    ("settings", "message", "passes_on_a_cluster"),
    [
        ({"model": "./absent"}, "model: there is no folder", False),
        ({"model": "."}, "model: .* holds no config.json", False),
        (LOCAL | {"adapter": "."}, "adapter: .* holds no LoRA adapter", False),
        (LOCAL | {"chat_template": "absent.jinja"}, "chat_template: there is no file", False),
        (SERVER | {"api_key_env": "UNSET_KEY"}, "api_key_env: the variable UNSET_KEY is not set", False),
        (VLLM, "command: there is no program 'vllm'", False),
        (VLLM | {"command": "vllm_env/bin/vllm serve"}, "command: there is no program", False),
        (VLLM | {"command": "/opt/absent/vllm serve"}, "command: there is no program", True),
        (VLLM | {"command": [sys.executable], "gpus": 2}, "gpus: vLLM needs 2 .* shows 1", True),
    ],
)
def test_a_model_that_cannot_run_is_refused(settings, message, passes_on_a_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for on_cluster in (False, True):
        if on_cluster and passes_on_a_cluster:
            check_model("models.m", Model(**settings), on_cluster=True)
        else:
            with pytest.raises(ConfigError, match=rf"^models\.m\.{message}"):
                check_model("models.m", Model(**settings), on_cluster=on_cluster)


def test_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match=r"rollmill\[local\]"):
        check_model("models.m", Model(**LOCAL), on_cluster=False)
