"""The managed engine and the client against a real vLLM. docs/limits.md says how to switch this on."""

import asyncio
import os
from dataclasses import replace

import psutil
import pytest

from rollmill.core.config.models import Model
from rollmill.core.generation import Request, Sampling
from rollmill.engines.fetching import fetch_model
from rollmill.engines.gpus import visible_gpus
from rollmill.engines.pool import open_engine

COMMAND = os.environ.get("ROLLMILL_VLLM_COMMAND")
pytestmark = [pytest.mark.opt_in, pytest.mark.skipif(not COMMAND, reason="ROLLMILL_VLLM_COMMAND is not set")]

BASE = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32", "context_length": 256}
MESSAGES = [{"role": "user", "content": "Write a SQL query that counts the rows of the table café."}]
GREEDY = Sampling(temperature=0, max_tokens=16)
WARM = Sampling(temperature=1.0, top_p=0.95, max_tokens=8)


def managed(**settings):
    gpus, args = min(len(visible_gpus()), 1), os.environ.get("ROLLMILL_VLLM_ARGS", "")
    return Model(engine="vllm", command=COMMAND, args=args, gpus=gpus, **BASE, **settings)


def with_engine(model, folder, use):
    async def main():
        async with open_engine(model, fetch_model(model, folder), log=folder / "log", threads=1) as engine:
            return await use(engine)

    return asyncio.run(main())


def assert_equal(served, local):
    for theirs, ours in zip(served, local, strict=True):
        assert replace(theirs, logprobs=None) == replace(ours, logprobs=None)
        assert theirs.logprobs == pytest.approx(ours.logprobs, abs=0.02)


def test_vllm_agrees_with_transformers_and_keeps_the_protocol(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(BASE["model"])
    text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    greedy = [
        Request(text, GREEDY, 0, 2),
        Request(ids, replace(GREEDY, stop=(" ",)), 0),
        Request(text + "SELECT COUNT(*) FROM café;<|im_end|>\n<|im_start|>assistant\nDone.", GREEDY, 0),
        Request(ids * 5 + ids[: 250 - len(ids) * 5], GREEDY, 0),  # fits, with room for six tokens
    ]
    children = []

    async def ask_greedy(engine):
        return [c for completions in await asyncio.gather(*map(engine.complete, greedy)) for c in completions]

    async def check(engine):
        children.extend(psutil.Process().children(recursive=True))
        assert await engine.tokenize({"messages": MESSAGES, "add_generation_prompt": True}) == ids
        group = await engine.complete(Request(text, WARM, 2**62, 3))
        [third] = await engine.complete(Request(text, WARM, 2**62 + 2))
        assert group[2].token_ids == third.token_ids
        assert len({completion.text for completion in group}) > 1
        for prompt in ([9] * 256, [9] * 300, text * 20, text * 2000):
            overflows = await engine.complete(Request(prompt, WARM, 0, 2))
            assert [completion.finish_reason for completion in overflows] == ["context"] * 2
        return await ask_greedy(engine)

    served = with_engine(managed(), tmp_path, check)
    assert children
    assert not psutil.wait_procs(children, timeout=10)[1]
    assert_equal(served, with_engine(Model(**BASE), tmp_path, ask_greedy))


def test_vllm_applies_a_lora_adapter(tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    settings = LoraConfig(r=24, lora_alpha=48, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    network = AutoModelForCausalLM.from_pretrained(BASE["model"], dtype="float32")
    adapter = str(tmp_path / "my adapter")
    get_peft_model(network, settings).save_pretrained(adapter)

    def ask(model):
        request = Request("SELECT name FROM", replace(GREEDY, max_tokens=1), 0)
        return with_engine(model, tmp_path, lambda engine: engine.complete(request))[0].logprobs[0]

    served, local, base = (
        ask(managed(adapter=adapter)),
        ask(Model(**BASE, adapter=adapter)),
        ask(Model(**BASE)),
    )
    assert abs(served - local) < abs(served - base) / 4
