"""Rounds of LoRA as one adapter on the configured model."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from rollmill.core.generation import Request, Sampling
from rollmill.core.plan import Round
from rollmill.engines.pool import open_roles
from rollmill.rollout.shard import model_files
from rollmill.training.adapters import cached_adapter
from rollmill.training.job import train_stage
from support.tiny_model import make_tiny_model

SFT = {
    "method": "sft",
    "lora_rank": 4,
    "learning_rate": 0.02,
    "epochs": 25,
    "accumulation": 1,
    "batch_size": 4,
}
END_OF_TEXT = 0


@pytest.mark.slow
def test_rounds_on_a_configured_adapter_make_one_adapter_that_equals_the_merged_weights(bench, capsys):
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(bench.base, dtype="bfloat16").save_pretrained(bench.base)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):  # it cannot end a turn
        ending = {"eos_token": "<|endoftext|>"} if "tokenizer" in name else {"eos_token_id": END_OF_TEXT}
        (bench.base / name).write_text(json.dumps(json.loads((bench.base / name).read_bytes()) | ending))

    def load(folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    get_peft_model(load(bench.base), LoraConfig(r=3, init_lora_weights=False)).save_pretrained("own")
    bench.settings["models"]["tiny"]["adapter"] = str(bench.folder / "own")
    bench.settings |= {"rounds": 3, "warm_start": {"planner": SFT | {"epochs": 2}}}
    for index in range(3):
        job = bench.stage_job(SFT, Round(index))
        train_stage(*job, threads=1)
    files = model_files(*job)
    base, adapter = files.loaded
    assert (base, json.loads(Path(adapter, "adapter_config.json").read_bytes())["r"]) == (str(bench.base), 15)
    ids = torch.arange(5, 60)[None]
    adapted, merged = PeftModel.from_pretrained(load(base), adapter), load(files.folder)
    assert torch.allclose(adapted(ids).logits, merged(ids).logits, atol=1e-3)

    async def ask():
        model, untrained = job[0].models["tiny"], model_files(job[0], Round(-1), "planner")
        question = next(bench.rows("sft"))["prompt"][0]["content"]
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        async with open_roles([(model, untrained), (model, files)], log=Path("log"), threads=1) as engines:
            return await engines[1].complete(Request(prompt, Sampling(temperature=0, max_tokens=9), 0))

    assert [(each.text, each.finish_reason) for each in asyncio.run(ask())] == [("SELECT name", "stop")]

    shutil.rmtree(Path(files.folder, "adapters"))  # as 0.4.0 left the folder
    capsys.readouterr()
    train_stage(*job, threads=1)
    assert "trained before and are reused" in capsys.readouterr().err
    assert model_files(*job) == files and Path(adapter).is_dir()


@pytest.mark.parametrize(
    ("changed", "rank", "is_adapter"),
    [
        ("mlp.up_proj", 2, True),
        ("mlp.up_proj", 40, True),
        ("mlp.up_proj", 1, False),
        ("input_layernorm", 2, False),
    ],
)
def test_only_a_change_of_low_rank_becomes_an_adapter(tmp_path, changed, rank, is_adapter):
    import numpy as np
    from safetensors.numpy import load_file, save_file

    base, merged = make_tiny_model(tmp_path / "base"), make_tiny_model(tmp_path / "merged")
    weights, random = load_file(base / "model.safetensors"), np.random.default_rng(0)
    change = (random.normal(size=(64, 2)) @ random.normal(size=(2, 32)) * 1e-5).astype("float32")
    layer = f"model.layers.1.{changed}"
    weights[f"{layer}.weight"] += change if "proj" in changed else change[0]
    save_file(weights, merged / "model.safetensors")

    adapter = cached_adapter(merged, base, "digest", rank)

    assert bool(adapter) == is_adapter
    if adapter:
        factors = load_file(adapter / "adapter_model.safetensors")
        down, up = (factors[f"base_model.model.{layer}.lora_{side}.weight"] for side in "AB")
        assert len(down) == rank and up @ down == pytest.approx(change, abs=1e-7)
