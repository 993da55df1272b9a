"""The chat engine against real HTTP servers on loopback."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ValidationError

from rollmill.core.config.models import Model, Price
from rollmill.core.errors import InfrastructureError, TaskFault
from rollmill.core.generation import Request, Sampling
from rollmill.core.ids import digest
from rollmill.engines.fetching import fetch_model
from rollmill.engines.pool import open_engine
from rollmill.engines.protocol import Storage
from rollmill.engines.server.meter import CostLimitError, editing, read_account
from rollmill.engines.server.refusals import Refusal
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import parse_reply
from support.chat_server import PROMPT_TOKENS, REPLY_TOKENS, ChatServer

ASK = Request("", Sampling(temperature=0.7, max_tokens=50), 10, 1, [{"role": "user", "content": "Hi"}])
TEACHER = {
    "engine": "server",
    "api": "chat",
    "url": "http://localhost:1",
    "served_name": "big",
    "revision": "1",
}
ONE_A_REPLY = {"input": 0, "output": 1e6 / REPLY_TOKENS}


def echo(body, seed):
    return f"reply {seed}"


async def job(settings, requests, folder=None):
    model, storage = Model(**settings), folder and Storage(folder / "cache", folder / "spending")
    files = fetch_model(model, Path("unused"))
    opening = open_engine(model, files, log=Path("unused"), threads=1, storage=storage)
    async with opening as engine, asyncio.TaskGroup() as group:
        groups = [group.create_task(engine.complete(request)) for request in requests]
    return [reply for each in groups for reply in each.result()]


def complete(settings, *requests, folder=None):
    try:
        return asyncio.run(job(settings, requests, folder))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def many(count, n=1, start=0):
    return [replace(ASK, seed=start + n * at, n=n) for at in range(count)]


def account(folder):
    return next((folder / "spending").glob("*.json"))


@pytest.mark.parametrize(
    ("prefix", "given"),
    [
        ("/v1", ""),
        ("/v1", "/v1/"),
        ("/api/v1", "/api/v1/chat/completions"),
        ("/v1beta/openai", "/v1beta/openai/"),
        ("", "/chat/completions"),
    ],
)
def test_a_request_holds_the_messages_the_sampling_and_the_extra_body(prefix, given):
    with ChatServer(echo, prefix=prefix) as server:
        model = server.model(url=server.url + given, extra_body={"reasoning_effort": "low", "top_p": None})
        replies = complete(model, replace(ASK, n=2))
    assert [(each.text, each.prompt_tokens, each.length, each.token_ids) for each in replies] == [
        (f"reply {seed}", PROMPT_TOKENS, REPLY_TOKENS, None) for seed in (10, 11)
    ]
    sampling = {"n": 2, "seed": 10, "temperature": 0.7, "max_tokens": 50}
    assert server.requests == [
        {"model": "big", "messages": ASK.messages, **sampling, "reasoning_effort": "low"}
    ]


def test_a_message_becomes_one_text_that_ends_at_any_stop_string():
    with ChatServer(lambda *_: {"content": "4 E 5", "reasoning": "E", "finish_reason": "length"}) as server:
        (reply,) = complete(server.model(), replace(ASK, sampling=replace(ASK.sampling, stop=(*"ABCDE",))))
    assert (reply.text, reply.finish_reason) == ("<think>\nE\n</think>\n\n4 ", "stop")


@pytest.mark.parametrize("wanted", [False, True])
def test_history_is_sent_in_openai_form_with_reasoning_only_on_demand(wanted):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    result = {"role": "tool", "tool_call_id": "c1", "name": "add", "content": "1"}
    history = [
        *ASK.messages,
        {"role": "assistant", "content": "", "reasoning_content": "Add.", "tool_calls": [call]},
        result,
        {"role": "assistant", "content": "<think>\nSo.\n</think>\n\nOne."},
        *ASK.messages[-1:],
        {"role": "assistant", "content": "<think>\nCut o"},
    ]
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

    def refuse(body):
        if wanted and "reasoning_content" not in body["messages"][1]:
            return 400, {"message": "The `reasoning_content` in the thinking mode must be passed back."}
        return None

    with ChatServer(echo, refuse=refuse) as server:
        complete(server.model(), replace(ASK, messages=history, tools=tools))
    (body,) = server.served
    thoughts = [message.pop("reasoning_content", None) for message in body["messages"][1::2]]
    assert thoughts == (["Add.", "So.", "Cut o"] if wanted else [None] * 3)
    sent = call | {"function": {"name": "add", "arguments": '{"a": 1}'}}
    assert body["messages"][1:] == [
        {"role": "assistant", "content": None, "tool_calls": [sent]},
        result,
        {"role": "assistant", "content": "One."},
        *ASK.messages[-1:],
        {"role": "assistant", "content": ""},
    ]
    assert body["tools"] == tools


@pytest.mark.parametrize(
    ("field", "error"),
    [
        ("n", {"message": "'n' : number must be at most 1"}),
        ("n", {"message": "Multiple candidates is not enabled for this model", "status": "INVALID_ARGUMENT"}),
        ("seed", {"message": 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'}),
        ("temperature", {"message": "Unsupported value.", "param": "temperature"}),
        ("top_p", {"message": "`temperature` and `top_p` cannot both be specified for this model."}),
    ],
)
def test_a_refused_field_is_dropped_and_named_once(field, error, capsys):
    with ChatServer(echo, refuse=lambda body: (400, error) if field in body else None) as server:
        assert len({reply.text for reply in complete(server.model(), *many(3, n=2))}) > 1
    assert server.generations == 6
    assert {"n", "seed", "temperature", "top_p"} - set(server.served[-1]) == {field}
    assert capsys.readouterr().err.count(f"dropped `{field}` from") == 1


def test_a_server_that_ignores_n_is_asked_for_the_rest():
    with ChatServer(echo, ignores_n=True) as server:
        replies = complete(server.model(), replace(ASK, n=3))
    assert ([each.text for each in replies], server.generations) == (["reply 10", "reply 11", "reply 12"], 3)


def test_the_limit_on_tokens_is_respelt_and_never_dropped():
    error = {"message": "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."}
    with ChatServer(echo, refuse=lambda body: (400, error) if "max_tokens" in body else None) as server:
        complete(server.model(), ASK)
        assert server.served[0]["max_completion_tokens"] == 50
        server.refuse = lambda body: (400, {"message": "max_tokens is too large: 50", "param": "max_tokens"})
        with pytest.raises(InfrastructureError, match="too large"):
            complete(server.model(), ASK)


def test_a_field_of_the_extra_body_is_never_dropped():
    server = ChatServer(echo, refuse=lambda body: (400, {"message": "Unknown field: top_k"}))
    with server, pytest.raises(InfrastructureError, match="Unknown field: top_k"):
        complete(server.model(extra_body={"top_k": 5}), ASK)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ({"message": "The response was filtered.", "code": "content_filter"}, "content_filter"),
        ({"message": "blocked", "code": "cyber_policy"}, "content_filter"),
        (
            {"message": "Provider returned error", "metadata": {"raw": '{"error": "Prompt too long"}'}},
            "context",
        ),
        ({"message": "Too much.", "code": "context_length_exceeded"}, "context"),
        ({"message": "prompt is too long: 300000 tokens > 200000 maximum"}, "context"),
    ],
)
def test_a_refused_prompt_is_an_outcome(error, reason):
    with ChatServer(echo, refuse=lambda body: (400, error)) as server:
        assert [each.finish_reason for each in complete(server.model(), replace(ASK, n=2))] == [reason] * 2


@pytest.mark.parametrize(
    ("status", "error", "reason"),
    [
        (400, {"message": "Could not finish: max_tokens or model output limit was reached."}, "length"),
        (400, {"message": "Failed to call a function.", "code": "tool_use_failed"}, "stop"),
        (500, {"message": "error parsing tool call: raw='{'"}, "stop"),
    ],
)
def test_an_error_about_what_the_model_wrote_is_one_samples_outcome(tmp_path, status, error, reason):
    with ChatServer(echo, refuse=lambda body: (status, error) if body["seed"] == 10 else None) as server:
        for _ in range(2):
            odd, sound = complete(server.model(), replace(ASK, n=2), folder=tmp_path)
    assert (odd.finish_reason, sound.text) == (reason, "reply 11")
    assert parse_reply(odd.text).tries_a_call == (reason == "stop") and not parse_reply(odd.text).tool_calls
    bill = read_account(account(tmp_path))
    assert (bill.requests, len(server.requests), bill.dropped) == (3, 3, set())


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ({"content": None, "finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}, "stop"),
        ({"content": "SELECT na", "finish_reason": "model_context_window_exceeded"}, "length"),
        ({"content": "SELECT na", "finish_reason": "OTHER"}, "length"),
        ({"content": "\ud83d"}, "stop"),
    ],
)
def test_an_odd_reply_is_bought_once(tmp_path, capsys, said, reason):
    with ChatServer(lambda *_: said | {"tokens": 0}) as server:
        (reply,) = complete(server.model(), ASK, folder=tmp_path)
    assert (reply.finish_reason, len(server.requests), read_account(account(tmp_path)).requests) == (
        reason,
        1,
        1,
    )
    assert ("'OTHER' count as cut off" in capsys.readouterr().err) == ("OTHER" in said.values())


@pytest.mark.parametrize(
    ("message", "asked"),
    [
        ("maximum context length is 8192 tokens. (700 of text input, 8192 in the output)", [8192, 7492]),
        ("Please reduce the length of the messages or completion.", [8192, 16, 4096]),
    ],
)
def test_an_overflow_that_blames_the_reply_is_asked_again_with_what_fits(message, asked):
    with ChatServer(
        echo, refuse=lambda b: (400, {"message": message}) if b["max_tokens"] > 7492 else None
    ) as server:
        (reply,) = complete(server.model(), replace(ASK, sampling=replace(ASK.sampling, max_tokens=8192)))
    assert (reply.text, [body["max_tokens"] for body in server.requests]) == ("reply 10", asked)


@pytest.mark.parametrize(
    "error",
    [
        (429, {"message": "quota exceeded", "code": "insufficient_quota"}),
        (400, {"message": "Your credit balance is too low."}),
        (402, {"message": "Pay."}),
    ],
)
def test_an_empty_account_stops_the_job_at_once(error):
    server = ChatServer(echo, refuse=lambda _: error)
    with server, pytest.raises(InfrastructureError, match="no credit") as caught:
        complete(server.model(), replace(ASK, n=2))
    assert len(server.requests) == 1 and not isinstance(caught.value, TaskFault)


@pytest.mark.parametrize(
    "link", ["https://ai.example/rate-limits", "https://ai.example/error-code#token-limit"]
)
def test_a_limit_by_the_minute_is_no_empty_account(link):
    message = f"You exceeded your current quota, please check your plan and billing details. See {link}"
    assert Refusal(429, message, code="insufficient_quota" if "#" in link else 429).may_pass


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300}},
        {"prompt_tokens": 1000, "cache_read_input_tokens": 600, "cache_creation_input_tokens": 300},
        {"prompt_tokens": 100, "cache_read_input_tokens": 600, "cache_creation_input_tokens": 300},
    ],
    ids=["openai", "within", "beside"],
)
def test_cached_and_cache_written_tokens_have_their_own_prices(tmp_path, usage):
    counted = {"usage": usage | {"completion_tokens": 10, "total_tokens": 1010}}
    with ChatServer(echo, usage=lambda _: counted) as server:
        complete(server.model(), ASK, folder=tmp_path)
    bill, rates = read_account(account(tmp_path)), {"input": 1e6, "output": 2e6}
    assert bill.cost(Price(**rates)) == 100 + 600 + 375 + 20
    assert bill.cost(Price(**rates, cached_input=1e5, cache_write=2e6)) == 100 + 60 + 600 + 20


def test_a_wrong_key_is_not_quoted(monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "sk-wrong")
    with ChatServer(echo, api_key="sk-right") as server, pytest.raises(InfrastructureError) as caught:
        complete(server.model(api_key_env="TEACHER_KEY"), ASK)
    assert "sk-wrong" not in str(caught.value) and "TEACHER_KEY" in str(caught.value)


def test_two_jobs_share_one_schedule_of_requests(tmp_path, monkeypatch):
    waits, sleep = [], asyncio.sleep

    async def note(seconds):
        waits.append(seconds)
        await sleep(0)

    async def both(model):
        await asyncio.gather(job(model, many(3), tmp_path), job(model, many(3, start=3), tmp_path))

    monkeypatch.setattr("rollmill.engines.server.meter.time", type("Clock", (), {"time": lambda: 1000.0}))
    monkeypatch.setattr(asyncio, "sleep", note)
    with ChatServer(echo) as server:
        asyncio.run(both(server.model(requests_per_minute=30)))
    assert [wait for wait in waits if wait] == [2, 4, 6, 8, 10]


def test_max_cost_holds_across_jobs_and_no_reply_is_bought_twice(tmp_path):
    async def both(model):
        jobs = (job(model, many(3, n=4, start=start), tmp_path) for start in (0, 12))
        return await asyncio.gather(*jobs, return_exceptions=True)

    with ChatServer(echo, ignores_n=True, latency_s=0.01) as server:
        endings = asyncio.run(both(server.model(price=ONE_A_REPLY, max_cost=10.5)))
        assert all(each.subgroup(CostLimitError) for each in endings)
        assert server.generations == read_account(account(tmp_path)).requests == 10
        model = server.model(price=ONE_A_REPLY, max_cost=24.5)
        replies = complete(model, *many(6, n=4), folder=tmp_path)
    assert [reply.text for reply in replies] == [f"reply {seed}" for seed in range(24)]
    assert server.generations == 24


def test_reasoning_that_max_tokens_does_not_bound_stays_within_max_cost(tmp_path):
    def ponder(body, seed):
        tokens = 30 if seed == 0 else 2500 + 2500 * (seed % 3)  # the first reply hides the habit
        return {"content": "4", "tokens": tokens, "latency_s": 0.05}

    with ChatServer(ponder) as server, pytest.raises(CostLimitError):
        complete(server.model(price={"input": 0, "output": 10}, max_cost=1), *many(200), folder=tmp_path)
    assert 90_000 < server.billed == read_account(account(tmp_path)).output_tokens <= 100_000


def test_a_provider_that_keeps_to_max_tokens_soon_gets_every_request_at_once(tmp_path):
    open_at_once = []

    def count(body, seed):
        open_at_once.append(len(server.requests) - len(server.served))
        return "4"

    with ChatServer(count, latency_s=1) as server:
        complete(
            server.model(price={"input": 0, "output": 10}, max_cost=1, concurrency=40),
            *many(60),
            folder=tmp_path,
        )
    assert max(open_at_once) == 40


def test_an_answer_of_no_use_is_counted_if_it_is_billed(tmp_path):
    endings = iter(["error", "stop"])
    with ChatServer(lambda *_: {"content": "4", "finish_reason": next(endings)}) as server:
        complete(server.model(), ASK, folder=tmp_path)
    assert read_account(account(tmp_path)).output_tokens == server.billed == 2 * REPLY_TOKENS


def test_what_a_killed_job_held_is_let_go(tmp_path):
    with ChatServer(echo) as server:
        model = server.model(price=ONE_A_REPLY, max_cost=5)
        complete(model, ASK, folder=tmp_path)
        with editing(account(tmp_path)) as kept:
            kept.held["killed.job"] = 4
        assert len(complete(model, *many(2), folder=tmp_path)) == 2


def test_a_server_that_counts_nothing_still_meets_max_cost(tmp_path):
    with ChatServer(echo, usage=False) as server, pytest.raises(CostLimitError, match="Raise `max_cost`"):
        complete(server.model(price={"input": 1e6, "output": 1e6}, max_cost=200), *many(20), folder=tmp_path)
    assert 0 < read_account(account(tmp_path)).uncounted == server.generations < 20


def test_a_price_is_for_a_million_tokens():
    model = Model(**TEACHER, price={"input": 2.5, "output": 10})
    assert model.price.of(2_000_000, 100_000) == 6
    assert Model(**model.model_dump(mode="json")) == model


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_cost": 1}, "needs a `price`"),
        ({"price": {"input": 1}}, "output"),
        ({"price": {"input_per_1k": 1, "output": 1}}, "unknown key"),
        ({"price": [2.5, 10]}, "valid dictionary"),
        ({"extra_body": {"stream": True}}, "decides `stream`"),
        ({"chat_format": "qwen"}, "the server renders"),
        ({"api": "completions", "chat_format": "qwen", "price": ONE_A_REPLY}, "api: chat"),
        ({"engine": "vllm", "url": None, "served_name": None}, "does not use this key"),
    ],
)
def test_a_wrong_config_is_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        Model(**TEACHER | settings)


def test_a_model_that_would_be_ignored_beside_the_served_name_is_refused():
    assert Model(**TEACHER | {"model": "big"}).served_name == "big"
    with pytest.raises(ValidationError, match="`served_name` alone names the model"):
        Model(**TEACHER | {"model": "Qwen/Qwen3-8B"})


def test_cache_keys_hold_the_extra_body_and_no_money():
    def fingerprint(**settings):
        return fetch_model(Model(**TEACHER | settings), Path("unused")).fingerprint

    assert fingerprint() == fingerprint(price=ONE_A_REPLY, max_cost=2, requests_per_minute=3, extra_body={})
    assert fingerprint() == fingerprint(served_name=None, model="big") != fingerprint(extra_body={"a": 1})
    assert fingerprint() != fingerprint(api="completions", chat_format="qwen") == digest("server", "big", "1")
    assert Renderer(Model(**TEACHER), None).render(ASK.messages, [{"name": "f"}]) == (
        '{"function": {"description": null, "name": "f", "parameters": null}, "type": "function"}\n'
        '{"content": "Hi", "role": "user"}\n'
    )
