"""Servers that read another prompt than they were sent, and sound ones that only count oddly."""

import asyncio
import random
from dataclasses import replace
from pathlib import Path

import pytest

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, RefusedPromptError
from rollmill.core.generation import ModelFiles, Request, Sampling
from rollmill.engines.pool import open_engine
from rollmill.engines.protocol import Storage
from rollmill.prompts.renderer import Renderer
from support.chat_server import ChatServer
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer

WARM = Sampling(temperature=0.7, max_tokens=50)
LLAMA_CPP = {"models": ["m"], "props": {"total_slots": 4, "default_generation_settings": {"n_ctx": 999}}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def kept(settings, requests, folder=None, storage=None):
    """One after another: whether each got its completions, or was refused for its server's context."""

    async def main():
        files, found = ModelFiles(folder=folder and str(folder), fingerprint="f"), []
        async with open_engine(Model(**settings), files, log=Path(), threads=1, storage=storage) as engine:
            for request in requests:
                try:
                    found.append(len(await engine.complete(request)) == request.n)
                except RefusedPromptError as error:
                    assert "the server's context is too small" in str(error)
                    found.append(False)
        return found

    return asyncio.run(main())


def served(server, chat_format="qwen"):
    return {
        "engine": "server",
        "url": server.url,
        "served_name": "m",
        "revision": "1",
        "chat_format": chat_format,
    }


def scripted(tokenizer, misreads=None, **settings):
    return ScriptedServer(lambda *_: "ok", tokenizer=tokenizer, misreads=misreads, **settings)


def sampled(server):
    return [body["prompt"] for body in server.requests if body["max_tokens"] == WARM.max_tokens]


def second_bos(ids, is_text):
    return [1, *ids] if is_text else ids


@pytest.mark.parametrize(("settings", "kinds"), [({}, [str, list, list]), (LLAMA_CPP, [list, list])])
def test_a_server_that_adds_a_bos_is_sent_ids(tokenizer, settings, kinds):
    with scripted(tokenizer, second_bos, **settings) as server:
        assert all(kept(served(server), [Request("one", WARM, 0), Request("t", WARM, 0)], tokenizer))
    assert [type(prompt) for prompt in sampled(server)] == kinds


def test_without_a_tokenizer_the_bos_is_left_to_such_a_server(tokenizer):
    with scripted(tokenizer, lambda ids, _: [1, *ids[-1:]], **LLAMA_CPP) as server:
        kept(served(server, "llama3"), [Request("<|begin_of_text|>Hi", WARM, 0)])
    assert sampled(server) == ["Hi"]


@pytest.mark.parametrize(
    "misreads",
    [lambda ids, _: [1] * 9 + ids, lambda ids, _: [1, *ids[:20]], lambda ids, _: [1, *ids]],
    ids=["a template", "another vocabulary", "a BOS before ids too"],
)
def test_a_server_that_adds_what_ids_cannot_cure_stops_the_job(tokenizer, misreads):
    with scripted(tokenizer, misreads) as server, pytest.raises(InfrastructureError, match="api: chat"):
        kept(served(server), [Request("one", WARM, 0)], tokenizer)


@pytest.mark.parametrize("left", [1500, 752], ids=["to the context", "to half of it"])
@pytest.mark.parametrize("make", [lambda size: "x" * size, lambda size: [91] * size], ids=["text", "ids"])
def test_each_cut_prompt_is_refused_and_the_others_go_on(tokenizer, make, left):
    sizes = [1400, 1501, 900, 3000, 1500, 1502, 1499, 1600]
    with scripted(tokenizer, lambda ids, _: ids[-left:] if len(ids) > 1500 else ids) as server:
        found = kept(served(server), [Request(make(size), WARM, 0, 2) for size in sizes], tokenizer)
    assert found == [size <= 1500 for size in sizes]


def test_a_server_that_counts_only_what_it_had_not_cached_raises_no_alarm(tokenizer):
    before = [91] * 2000

    def uncached(ids, _):
        return ids[2000:] if ids[:2000] == before else ids

    with scripted(tokenizer, uncached) as server:
        assert all(
            kept(served(server), [Request("x" * 2000 + f"q{n}", WARM, 0) for n in range(20)], tokenizer)
        )
    assert len(server.requests) < 24


def test_few_prompts_of_a_sound_server_are_tokenised_and_none_is_sent_twice(tokenizer, monkeypatch):
    encoded, encode = [], Renderer.encode
    monkeypatch.setattr(Renderer, "encode", lambda self, text: encoded.append(text) or encode(self, text))
    sizes = random.Random(0).sample(range(500, 2500), 200)
    with scripted(tokenizer) as server:
        assert all(kept(served(server), [Request("x" * size, WARM, 0) for size in sizes], tokenizer))
    assert len(server.requests) == 200 and 0 < len(encoded) < 15


def chat(*sizes):
    """Its turns, in tokens."""
    roles = ["user", "assistant"] * len(sizes)
    return Request(
        "", WARM, 0, 1, [{"role": r, "content": "abc " * n} for r, n in zip(roles, sizes, strict=False)]
    )


def as_ollama(context, is_named=True):
    """It drops the earliest messages, and cuts the last one to half the context."""

    def usage(body):
        counts = [len(message["content"]) // 4 for message in body["messages"]]
        while sum(counts) > context and len(counts) > 1:
            del counts[0]
        read = sum(counts) if sum(counts) <= context else context // 2 + 2
        name = "fp_ollama" if is_named else None
        return {"usage": {"prompt_tokens": read, "completion_tokens": 3}, "system_fingerprint": name}

    return usage


@pytest.mark.parametrize(("context", "is_named"), [(4096, True), (4096, False), (4000, True)])
def test_a_chat_reply_to_a_cut_prompt_is_never_kept(tmp_path, context, is_named):
    sizes, storage = [3000, 4200, 2050, 9000, 3900, 4100], Storage(tmp_path, tmp_path)
    with ChatServer(lambda *_: "ok", usage=as_ollama(context, is_named)) as server:
        for _ in range(2):
            assert kept(server.model(), map(chat, sizes), storage=storage) == [n <= context for n in sizes]


def test_a_conversation_that_lost_its_first_message_is_refused():
    turns = [chat(200, *[250] * (2 * turn)) for turn in range(6)]
    with ChatServer(lambda *_: "ok", usage=as_ollama(2100)) as server:
        assert kept(server.model(), turns) == [True] * 4 + [False] * 2


@pytest.mark.parametrize("count", [-1, 1, 10])
def test_a_placeholder_for_the_count_is_no_cut(count):
    usage = {"usage": {"prompt_tokens": count, "completion_tokens": 3}}
    with ChatServer(lambda *_: "ok", usage=lambda _: usage) as server:
        assert all(kept(server.model(), [chat(400), chat(900)]))
    assert len(server.requests) == 2


def test_a_hosted_model_is_not_probed_over_its_cached_tokens_or_its_choices():
    def usage(body):
        tokens = len(body["messages"][0]["content"]) // 4
        return {"usage": {"prompt_tokens": 5, "cache_read_input_tokens": tokens - 5, "completion_tokens": 3}}

    with ChatServer(lambda *_: "ok", usage=usage) as server:
        assert all(kept(server.model(), [replace(chat(size), n=2) for size in range(300, 9000, 900)]))
    assert len(server.requests) == 10
