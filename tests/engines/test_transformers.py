"""The in-process engine against transformers' own `generate`, on real random weights."""

import asyncio
import json
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.generation import Request, Sampling
from rollmill.engines.fetching import fetch_model
from rollmill.engines.pool import open_engine
from support.tiny_model import make_tiny_model, make_tokenizer

GREEDY = Sampling(temperature=0, max_tokens=12)
WARM = Sampling(temperature=0.7, top_p=0.9, max_tokens=12)
SCHEMA = "CREATE TABLE orders (id INTEGER, naïve TEXT); " * 20  # longer than one prefill pass
PROMPTS = ["How many?", SCHEMA + "Which name?", SCHEMA + "Which price is the highest?", SCHEMA, "x"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny modèle"))


def with_engine(folder, use, **settings):
    model = Model(model=str(folder), **settings)

    async def main():
        async with open_engine(model, fetch_model(model, folder), log=folder / "log", threads=1) as engine:
            return await use(engine)

    return asyncio.run(main())


def complete(folder, requests, **settings):
    return with_engine(folder, lambda engine: asyncio.gather(*map(engine.complete, requests)), **settings)


def load(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def assert_matches_the_model(folder, network, tokenizer, **settings):
    """Greedy replies equal `generate`'s, and sampled ones carry the logprobs of one uncached pass."""
    import torch

    requests = [Request(prompt, sampling, 5, 3) for sampling in (GREEDY, WARM) for prompt in PROMPTS]
    for request, completions in zip(requests, complete(folder, requests, **settings), strict=True):
        prompt = tokenizer.encode(request.prompt, add_special_tokens=False)
        assert [completion.prompt_tokens for completion in completions] == [len(prompt)] * 3
        if request.sampling is GREEDY:
            ids = torch.tensor([prompt])
            expected = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12)
            assert [c.token_ids for c in completions] == [expected[0, len(prompt) :].tolist()] * 3
            continue
        for completion in completions:
            with torch.no_grad():
                logits = network(torch.tensor([prompt + completion.token_ids])).logits[
                    0, len(prompt) - 1 : -1
                ]
            expected = logits.log_softmax(1)[range(len(logits)), completion.token_ids]
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_batched_replies_match_the_model(tiny):
    assert_matches_the_model(tiny, *load(tiny), batch_size=8)


SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
VARIANTS = {
    "gemma3_text": SLIDING | {"head_dim": 8},
    "mistral": {"sliding_window": 7},
    "phi3": {"sliding_window": 7},
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    # These take the plain path.
    "gemma2": SLIDING | {"head_dim": 8},
    "gpt2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.mark.slow
def test_every_packed_architecture_and_some_others_match_the_model(tmp_path, subtests):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from rollmill.engines.local.runners import ARCHITECTURES

    sizes = {"vocab_size": 448, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    for kind in sorted({*ARCHITECTURES, *VARIANTS}):
        with subtests.test(kind):
            torch.manual_seed(0)
            special = {"pad_token_id": 0, "eos_token_id": 2, "bos_token_id": 3}
            config = AutoConfig.for_model(kind, **sizes, **special, **VARIANTS.get(kind, {}))
            AutoModelForCausalLM.from_config(config).save_pretrained(make_tokenizer(tmp_path / kind))
            assert_matches_the_model(tmp_path / kind, *load(tmp_path / kind))


def test_a_sample_depends_on_its_seed_alone(tiny):
    crowd = [Request(prompt, WARM, 1, 2) for prompt in PROMPTS]
    together = complete(tiny, [*crowd, Request(PROMPTS[2], WARM, 40, 11)])[-1]
    alone = complete(tiny, [Request(PROMPTS[2], WARM, 40 + i) for i in range(11)], batch_size=1)
    assert [c.token_ids for c in together] == [c.token_ids for [c] in alone]
    assert len({c.text for c in together}) > 8


def test_a_later_turn_reuses_memory_without_changing_the_reply(tiny):
    async def two_turns(engine):
        [first] = await engine.complete(Request([7, 8, 9], WARM, 0))
        request = Request([7, 8, 9, *first.token_ids, 10, 11], WARM, 1)
        return request, await engine.complete(request)

    request, [continued] = with_engine(tiny, two_turns)
    [[fresh]] = complete(tiny, [request])
    assert continued.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)


def test_a_reply_outgrows_its_first_memory(tiny):
    long = replace(WARM, max_tokens=150)
    [together] = complete(tiny, [Request("How many?", long, 0, 3)])
    alone = complete(tiny, [Request("How many?", long, seed) for seed in range(3)])
    assert sum(len(c.token_ids) for c in together) > 300
    assert [c.token_ids for c in together] == [c.token_ids for [c] in alone]


def test_a_stop_string_leaves_the_text_but_stays_in_the_ids(tiny):
    _, tokenizer = load(tiny)
    [[whole]] = complete(tiny, [Request("How many?", GREEDY, 0)])
    assert whole.finish_reason == "length"
    before, through = tokenizer.decode(whole.token_ids[:5]), tokenizer.decode(whole.token_ids[:7])
    stop = through[len(before) :]
    [[cut]] = complete(tiny, [Request("How many?", replace(GREEDY, stop=("never", stop)), 0)])
    assert (cut.text, cut.finish_reason, cut.token_ids) == (before, "stop", whole.token_ids[:7])


def test_every_eos_id_stops_and_no_other_model_preference_applies(tiny, tmp_path):
    [[whole]] = complete(tiny, [Request("How many?", GREEDY, 0)])
    preferences = {"eos_token_id": [2, whole.token_ids[3]], "suppress_tokens": whole.token_ids[:1]}
    (make_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(preferences))
    [[cut]] = complete(tmp_path, [Request("How many?", GREEDY, 0)], logprobs=False)
    assert (cut.token_ids, cut.finish_reason, cut.logprobs) == (whole.token_ids[:4], "stop", None)
    assert cut.text == load(tiny)[1].decode(whole.token_ids[:3])


def test_the_context_shortens_a_reply_or_is_recorded(tiny):
    fits, overflows = complete(tiny, [Request([9] * n, GREEDY, 0, 2) for n in (17, 20)], context_length=20)
    assert [(len(c.token_ids), c.finish_reason) for c in fits] == [(3, "length")] * 2
    assert [(c.text, c.finish_reason) for c in overflows] == [("", "context")] * 2


def test_a_short_request_returns_first_and_a_cancelled_one_frees_its_place(tiny):
    async def race(engine):
        endless = asyncio.create_task(engine.complete(Request("x", replace(GREEDY, max_tokens=8000), 0)))
        await engine.complete(Request("How many?", replace(GREEDY, max_tokens=2), 0))
        assert endless.cancel()
        return await engine.complete(Request("How many?", WARM, 0, 2))

    assert len(with_engine(tiny, race, batch_size=2)) == 2


def test_a_lora_adapter_is_applied(tiny, tmp_path):
    from peft import LoraConfig, get_peft_model

    network, tokenizer = load(tiny)
    adapted = get_peft_model(
        network, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path)
    assert_matches_the_model(tiny, adapted.eval(), tokenizer, adapter=str(tmp_path))
    request = Request("How many?", GREEDY, 0)
    for dtype in ("float32", "bfloat16"):  # merged, and not
        with_adapter = complete(tiny, [request], adapter=str(tmp_path), dtype=dtype)
        assert with_adapter != complete(tiny, [request], dtype=dtype)

    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": ["k_proj"]}))
    with pytest.raises(InputError, match="missing adapter keys"):
        complete(tiny, [request], adapter=str(tmp_path))


def test_damaged_weights_are_an_error_and_never_a_sample(tmp_path):
    from safetensors.numpy import load_file, save_file

    file = make_tiny_model(tmp_path) / "model.safetensors"
    weights, requests = load_file(file), [Request("x", WARM, 0), Request("y", WARM, 0)]
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * float("nan")}, file)
    with pytest.raises(InfrastructureError, match="not finite"):
        complete(tmp_path, requests)
    del weights["lm_head.weight"]
    save_file(weights, file)
    with pytest.raises(InputError, match="no weights for lm_head"):
        complete(tmp_path, requests)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="Cannot load"):
        complete(tmp_path, requests)


@pytest.mark.parametrize(
    ("major", "saved", "used"),
    [(8, "bfloat16", "auto"), (7, "bfloat16", "float16"), (7, "float32", "float32")],
)
def test_bfloat16_is_used_only_on_a_card_that_has_it(tmp_path, monkeypatch, major, saved, used):
    from rollmill.engines.local.decoding import own_dtype, torch

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": saved}))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    assert own_dtype(str(tmp_path), "cuda:0") == used


def test_a_gpu_that_was_asked_for_is_not_silently_a_cpu(tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InfrastructureError, match="sees no GPU"):
        complete(tiny, [], gpus=1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 1e-45}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"temperature": 1, "top_p": 0.6}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, expected):
    import torch

    from rollmill.engines.local.decoding import Distribution

    distribution = Distribution(
        torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), Sampling(max_tokens=1, **settings)
    )
    generator = torch.Generator().manual_seed(0)
    drawn = [distribution.draw(generator)[0] for _ in range(4000)]
    shares = [weight / sum(expected) for weight in expected]
    assert [drawn.count(token) / 4000 for token in range(4)] == pytest.approx(shares, abs=0.02)
