"""The managed engine and the client against a real vLLM. docs/limits.md says how to switch this on."""

import asyncio
import json
import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from rollmill.core.config.models import Model
from rollmill.core.generation import Request, Sampling
from rollmill.engines.fetching import fetch_model
from rollmill.engines.gpus import visible_gpus
from rollmill.engines.pool import open_engine, open_roles
from rollmill.prompts.renderer import Renderer
from rollmill.training.adapters import cached_adapter
from rollmill.training.weights import add_tokenizer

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


def test_one_vllm_gives_each_role_its_own_adapter_and_stop_ids(tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = fetch_model(Model(**BASE), tmp_path)
    for name, rank, targets in (("my adapter", 24, ["q_proj", "v_proj"]), ("trained", 4, "all-linear")):
        settings = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False)
        network = get_peft_model(AutoModelForCausalLM.from_pretrained(base.folder, dtype="float32"), settings)
        network.save_pretrained(tmp_path / name)
    network.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    add_tokenizer(merged, Renderer(Model(**BASE), base.folder))
    factored = base.folder, str(cached_adapter(merged, Path(base.folder), "base", 4))
    own = replace(base, adapter=str(tmp_path / "my adapter"))
    roles = [base, own, replace(base, folder=str(merged), factored=factored)]
    request = Request("The table has rows. " * 28 + "SELECT name FROM", replace(GREEDY, max_tokens=4), 0)

    async def ask(model, roles):
        async with open_roles([(model, each) for each in roles], log=tmp_path / "log", threads=1) as engines:
            await engines[0].complete(request)  # which leaves a prefix that the others must not use
            return [reply for [reply] in await asyncio.gather(*(each.complete(request) for each in engines))]

    [whole] = asyncio.run(ask(Model(**BASE), [replace(base, folder=str(merged))]))
    (merged / "generation_config.json").write_text(json.dumps({"eos_token_id": whole.token_ids[1:2]}))
    local = asyncio.run(ask(Model(**BASE), roles))
    model = managed().model_copy(update={"dtype": "bfloat16"} if visible_gpus() else {})
    served = asyncio.run(ask(model, roles))
    assert served[2].finish_reason == "stop"
    assert served[2].token_ids == whole.token_ids[: len(served[2].token_ids)]
    for theirs, ours in zip(served, local, strict=True):
        assert (theirs.text, theirs.token_ids) == (ours.text, ours.token_ids)
        assert theirs.logprobs == pytest.approx(ours.logprobs, abs=0.2 if visible_gpus() else 0.02)
    assert len({tuple(each.token_ids) for each in local}) == len(roles)
