"""The client against real HTTP servers on loopback, counting what they receive."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import Completion, ModelFiles, Request, Sampling
from rollmill.engines.pool import open_engine
from rollmill.engines.server import client
from rollmill.engines.server.answers import read_answer
from rollmill.engines.server.dispatch import Router
from rollmill.engines.server.refusals import Refusal
from rollmill.engines.server.transport import Busy, Fault, proxy_for
from support.scripted_server import LOGPROB, Reply, ScriptedServer
from support.tiny_model import make_tokenizer

WARM = Sampling(temperature=0.7, max_tokens=50)
HELLO = Request("hello", WARM, 10, 2)


def echo(model, prompt, seed):
    return f"{prompt} {seed}"


def with_client(url, use, folder=None, **settings):
    model = Model(engine="server", url=url, served_name="coder", revision="1", chat_format="qwen", **settings)
    files = ModelFiles(folder=folder, fingerprint="")

    async def main():
        async with open_engine(model, files, log=Path("unused"), threads=1) as engine:
            return await use(engine)

    return asyncio.run(main())


def complete(url, *requests, **settings):
    groups = with_client(url, lambda engine: asyncio.gather(*map(engine.complete, requests)), **settings)
    return [completion for group in groups for completion in group]


def texts(completions):
    return [completion.text for completion in completions]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_every_sampling_field_is_sent(suffix):
    with ScriptedServer(echo) as server:
        assert texts(complete(server.url + suffix, HELLO)) == ["hello 10", "hello 11"]
    expected = {"model": "coder", "prompt": "hello", "n": 2, "seed": 10, "max_tokens": 50, "stop": []}
    expected |= {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    expected |= {"presence_penalty": 0, "frequency_penalty": 0, "add_special_tokens": False}
    assert expected.items() <= server.requests[0].items()


def test_ids_and_logprobs_come_back_for_text_and_token_prompts(tokenizer):
    with ScriptedServer(lambda *_: Reply("ab", token_ids=[68, 69, 2]), tokenizer=tokenizer) as server:
        by_text, by_ids = complete(server.url, Request("x", WARM, 0), Request([91], WARM, 0))
        [bare] = complete(server.url, Request("x", WARM, 0), logprobs=False)
    expected = Completion(text="ab", finish_reason="stop", token_ids=[68, 69, 2], prompt_tokens=1)
    assert by_text == by_ids == replace(expected, logprobs=[LOGPROB] * 3)
    assert bare == expected


def test_a_server_may_give_nothing_but_text(tokenizer):
    with ScriptedServer(echo, tokenizer=tokenizer, minimal=True) as server:
        assert complete(server.url, HELLO)[0] == Completion(text="hello 10", finish_reason="stop")
        assert with_client(server.url, lambda engine: engine.tokenize({"prompt": "x"})) is None


def test_tokenize_names_the_model_and_reports_a_refusal(tokenizer):
    with ScriptedServer(echo, tokenizer=tokenizer, models=["coder"]) as server:
        assert with_client(server.url, lambda engine: engine.tokenize({"prompt": "x"})) == [3, 91]
        with pytest.raises(InfrastructureError, match=r"400: .*function"):
            with_client(
                server.url, lambda engine: engine.tokenize({"messages": [], "tools": [{"name": "a"}]})
            )


def test_a_greedy_group_is_generated_once():
    with ScriptedServer(echo) as server:
        greedy = Request("a", replace(WARM, temperature=0), 1, 3)
        assert (texts(complete(server.url, greedy)), server.generations) == (["a 1"] * 3, 1)


@pytest.mark.parametrize(
    "fault", [408, 429, 500, 503, "reset", "stall", "garbage", "too_few", "abort", "empty"]
)
def test_a_fault_is_retried_with_the_same_request(fault):
    with ScriptedServer(echo, faults=[fault]) as server:
        completions = complete(server.url, HELLO, timeout_s=2 if fault == "stall" else 60)
    assert texts(completions) == ["hello 10", "hello 11"]
    assert server.requests == [server.requests[0]] * 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "503: An injected fault"),
        ("too_few", "1 choices for a request of 2"),
        ("abort", "'abort'"),
        ("empty", "no text and no tokens"),
        ({"error": {"message": "The provider is down", "code": 502}}, "502: The provider is down"),
        ({"id": "a", "choices": [], "error": "No model is loaded"}, "200: No model is loaded"),
    ],
)
def test_a_lasting_fault_fails_and_is_never_a_smaller_group(fault, message):
    with (
        ScriptedServer(echo, faults=[fault] * 9) as server,
        pytest.raises(InfrastructureError, match=message),
    ):
        complete(server.url, HELLO, retries=1)
    assert len(server.requests) == 2


def test_an_error_sent_with_status_200_is_handled_by_its_own_code():
    quota = {"error": {"message": "Slow down", "code": 429}}
    overflow = {"error": {"message": "The maximum context length is 4 tokens", "code": 400}}
    unknown = {"object": "error", "message": "No such model", "code": 404}
    with ScriptedServer(echo, faults=[None, quota, None, overflow, unknown]) as server:

        async def ask_four_times(engine):
            await engine.complete(HELLO)
            assert texts(await engine.complete(HELLO)) == ["hello 10", "hello 11"]
            assert [each.finish_reason for each in await engine.complete(HELLO)] == ["context"] * 2
            await engine.complete(HELLO)

        with pytest.raises(InfrastructureError, match="404: No such model"):
            with_client(server.url, ask_four_times, retries=0)


def test_a_reply_that_says_error_is_a_reply():
    with ScriptedServer(lambda model, prompt, seed: "error") as server:
        assert texts(complete(server.url, HELLO, retries=0)) == ["error"] * 2


@pytest.mark.parametrize("status", [307, 400, 403, 404, 422])
def test_a_refusal_is_not_retried(status):
    with (
        ScriptedServer(echo, faults=[status]) as server,
        pytest.raises(InfrastructureError, match=str(status)),
    ):
        complete(server.url, replace(HELLO, n=1))
    assert len(server.requests) == 1


def test_a_wrong_served_name_gets_a_suggestion():
    with (
        ScriptedServer(echo, models=["coder2"]) as server,
        pytest.raises(InfrastructureError, match="Did you mean 'coder2'"),
    ):
        complete(server.url, HELLO)


@pytest.mark.parametrize("tokens", [20, 21])
def test_a_prompt_that_fills_the_context_is_an_outcome(tokens):
    with ScriptedServer(echo, context_length=20) as server:
        completions = complete(server.url, Request("four" * tokens, WARM, 0, 2), HELLO)
    assert [completion.finish_reason for completion in completions] == ["context", "context", "stop", "stop"]
    assert len(server.requests) == 2


def test_a_server_that_wants_room_for_max_tokens_still_gives_a_short_reply():
    with ScriptedServer(lambda *_: "word " * 99, context_length=20, reserves_reply=True) as server:
        fits, overflows = complete(server.url, Request("four", WARM, 0), Request("long " * 99, WARM, 0))
    assert (fits.finish_reason, len(fits.text), overflows.finish_reason) == ("length", 19 * 4, "context")
    assert all(request["max_tokens"] for request in server.requests)


@pytest.mark.parametrize(
    ("message", "may_fit", "limit"),
    [
        (
            "This model's maximum context length is 256 tokens. However, your prompt contains at least "
            "257 input tokens, which exceeds this limit even without any output tokens.",
            False,
            256,
        ),
        (
            "This model's maximum context length is 256 tokens. However, you requested 300 tokens (200 "
            "in the messages, 100 in the completion).",
            True,
            256,
        ),
        ("The decoder prompt (length 300) is longer than the maximum model length of 256.", False, None),
        ("The input (300 tokens) is longer than the model's context length (256 tokens).", False, None),
        (
            "Requested token count exceeds the model's maximum context length of 256 tokens. You "
            "requested a total of 300 tokens: 200 tokens from the input messages and 100 tokens for the"
            " completion.",
            True,
            256,
        ),
        ("Input length (300 tokens) exceeds the maximum allowed length (256 tokens).", False, None),
        (
            "request (640 tokens) exceeds the available context size (256 tokens), try increasing it",
            False,
            None,
        ),
        ("input (640 tokens) is larger than the max context size (256 tokens). skipping", False, None),
        ("Prompt too long", False, None),
        ("Input is too long for requested model.", False, None),
        ("input length and `max_tokens` exceed context limit: 200 + 100 > 256", True, 256),
        ("`inputs` tokens + `max_new_tokens` must be <= 256. Given: 200 `inputs` tokens and 100", True, 256),
    ],
    ids=[
        "vllm",
        "vllm-reply",
        "vllm-engine",
        "sglang",
        "sglang-reply",
        "sglang-scheduler",
        "llama",
        "llama-whole",
        "short",
        "bedrock",
        "anthropic",
        "tgi",
    ],
)
def test_each_servers_wording_of_an_overflow_is_known(message, may_fit, limit):
    refusal = Refusal.read(400, json.dumps({"object": "error", "message": message}).encode())
    assert (refusal.overflows, refusal.prompt_may_fit, refusal.context_length) == (True, may_fit, limit)
    assert not may_fit or refusal.room_left(100) == 56


def test_an_unexplained_refusal_of_a_group_is_tried_without_n():
    with ScriptedServer(echo, faults=lambda _, body: 400 if body["n"] > 1 else None) as server:
        completions = complete(server.url, HELLO, replace(HELLO, seed=12), concurrency=1)
    assert texts(completions) == [f"hello {seed}" for seed in range(10, 14)]
    assert [request["n"] for request in server.requests] == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("number", ["NaN", "-Infinity"])
def test_half_a_character_or_a_log_probability_that_is_no_number_spoils_no_reply(number):
    logprobs = f'{{"token_logprobs": [-1, {number}]}}'
    choice = f'{{"text": "a\\ud83d", "finish_reason": "stop", "token_ids": [5, 6], "logprobs": {logprobs}}}'
    answer = read_answer(f'{{"choices": [{choice}]}}'.encode(), replace(HELLO, n=1), is_chat=False)
    assert answer.completions == [Completion(text="a\ufffd", finish_reason="stop", token_ids=[5, 6])]


def test_a_server_that_cannot_write_a_log_probability_is_asked_for_none():
    error = {"error": {"message": "Out of range float values are not JSON compliant: nan", "code": 500}}
    with ScriptedServer(echo, faults=lambda _, body: None if body["logprobs"] is None else error) as server:
        assert (len(complete(server.url, HELLO)), len(server.requests)) == (2, 2)


def test_a_context_that_other_requests_filled_is_no_outcome():
    refusal = Refusal(500, "Context size has been exceeded.")
    assert refusal.crowded and not refusal.overflows


def test_stop_strings_past_the_fourth_cut_as_the_server_would(tokenizer):
    stops = ("<a>", "<b>", "<c>", "<d>", "later", "END")
    with ScriptedServer(lambda *_: "SELECT 'é' END and later " * 9, tokenizer=tokenizer) as server:
        ours, theirs = complete(
            server.url,
            *(Request("x", replace(WARM, stop=each), 0) for each in (stops, stops[4:])),
            folder=str(tokenizer),
        )
        [bare] = complete(server.url, Request("x", replace(WARM, stop=stops), 0))
    assert (ours.text, ours.finish_reason) == ("SELECT 'é' ", "stop")
    assert ours == theirs
    assert bare == replace(ours, token_ids=None, logprobs=None)


@pytest.mark.parametrize("most_n", [1, 3, 4])
def test_a_group_that_the_server_refuses_is_split(most_n):
    with ScriptedServer(echo, most_n=most_n) as server:
        completions = complete(server.url, *(Request("a", WARM, seed, 8) for seed in (0, 8)), concurrency=1)
    assert texts(completions) == [f"a {seed}" for seed in range(16)]
    assert sum(request["n"] > most_n for request in server.requests) <= 3


def test_a_server_that_declares_its_slots_is_sent_what_it_takes():
    async def use(engine):
        return engine.concurrency, engine.context_length, len(await engine.complete(replace(HELLO, n=8)))

    props = {"total_slots": 4, "default_generation_settings": {"n_ctx": 256}}
    with ScriptedServer(echo, models=["coder"], props=props, most_n=4) as server:
        assert with_client(server.url, use) == (6, 256, 8)
    assert [request["n"] for request in server.requests] == [1] * 8


def test_an_empty_reply_counts_only_when_the_model_wrote_it(tokenizer):
    one = replace(HELLO, n=1)
    with ScriptedServer(lambda *_: "", tokenizer=tokenizer) as server:  # it sampled the end of its turn
        assert (texts(complete(server.url, one)), len(server.requests)) == ([""], 1)
    replies = iter(["", "second", "", "", ""])
    with ScriptedServer(lambda *_: next(replies), minimal=True) as server:
        assert texts(complete(server.url, one, one, concurrency=1)) == ["second", ""]


def test_a_reply_that_takes_longer_than_the_timeout_is_waited_for():
    with ScriptedServer(echo, latency_s=0.7) as server:
        assert len(complete(server.url, *[HELLO] * 4, timeout_s=0.5, retries=0)) == 8


def test_a_server_that_crawls_under_load_is_sent_less():
    with ScriptedServer(echo, latency_s=0.05, faults=["stall"] * 16) as server:
        complete(server.url, *[HELLO] * 16, timeout_s=1, retries=0)
    assert server.generations == 32
    assert server.peak_requests <= 9


def test_refusals_for_a_quota_use_up_no_retries():
    with ScriptedServer(echo, faults=lambda number, body: 429 if number % 2 else None) as server:
        assert len(complete(server.url, *[HELLO] * 6, retries=1)) == 12


@pytest.mark.parametrize(
    ("header", "seconds"), [("3", 3), ("0.5", 0.5), ("soon", 0), ("Fri, 31 Dec 2100 23:59:59 GMT", 120)]
)
def test_retry_after_is_read_in_each_form(header, seconds):
    assert Busy(Refusal(429, ""), header).wait_s == seconds


def test_waiting_in_a_moving_queue_is_not_a_stall():
    with ScriptedServer(echo, slots=1, latency_s=0.1) as server:
        complete(server.url, *[Request("a", WARM, seed) for seed in range(30)], timeout_s=2, retries=0)
    assert len(server.requests) == 30


@pytest.mark.parametrize(("settings", "peak"), [({"concurrency": 3}, 3), ({}, 384)])
def test_concurrency_is_used_and_bounded(settings, peak):
    async def flood(engine):
        requests = [asyncio.create_task(engine.complete(HELLO)) for _ in range(peak + 20)]
        async with asyncio.timeout(60):
            while server.peak_requests < peak:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        for request in requests:
            request.cancel()

    with ScriptedServer(echo, latency_s=600) as server:
        with_client(server.url, flood, **settings)
    assert server.peak_requests == peak


def test_a_server_that_never_answered_fails_on_opening():
    with ScriptedServer(echo) as server:
        pass
    with pytest.raises(InfrastructureError, match=f"{server.url} cannot be reached.*Start the server"):
        complete(server.url, retries=1)


def test_a_restart_is_survived_and_staying_down_is_not():
    async def use(engine):
        server.stop()
        asyncio.get_running_loop().call_later(0.1, server.__enter__)
        assert len(await engine.complete(HELLO)) == 2
        server.stop()
        with pytest.raises(InfrastructureError, match="Gave up after 3 attempt"):
            await engine.complete(HELLO)

    with ScriptedServer(echo) as server:
        with_client(server.url, use, retries=2)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_the_others_take_over_from_a_server_that_is_down_or_failing(status):
    with ExitStack() as stack:
        down, failing, good = (stack.enter_context(ScriptedServer(echo)) for _ in range(3))
        down.stop()
        failing.faults = lambda *_: status
        requests = [Request(f"{i}", WARM, 0) for i in range(40)]
        completions = complete([down.url, failing.url, good.url], *requests, concurrency=4, retries=2)
    assert texts(completions) == [f"{i} 0" for i in range(40)]
    assert good.generations == 40
    assert 0 < len(failing.requests) < 20


def test_shared_prefixes_stay_together_and_no_server_starves():
    router, in_flight, homes = Router(["http://a", "http://b", "http://c"]), [], {}
    for database in range(300):
        for question in range(20):
            server = router.choose(f"schema {database} " * 40 + f"question {question}")
            homes.setdefault(database, set()).add(server)
            server.in_flight += 1
            in_flight.append(server)
            if len(in_flight) > 3 * 384:
                in_flight.pop(0).in_flight -= 1
                assert min(server.in_flight for server in router.servers) >= 256
    assert Counter(map(len, homes.values()))[1] > 0.7 * len(homes)


def test_waiting_requests_go_out_sorted_and_none_is_overtaken_for_ever():
    async def use(engine):
        asked = {name: asyncio.create_task(engine.complete(Request(name, WARM, 0))) for name in "zdbxc"}
        await asyncio.sleep(0)
        asked.pop("x").cancel()
        await asked["b"]
        await asyncio.gather(engine.complete(Request("a", WARM, 0)), *asked.values())

    with ScriptedServer(echo) as server:
        with_client(server.url, use, concurrency=1)
    assert "".join(body["prompt"] for body in server.requests) == "zbcda"


def test_a_short_schema_keeps_its_server_between_the_requests_of_another():
    router, opening = Router(["http://a", "http://b"]), "You are a helpful assistant. " * 3
    homes = set()
    for question in range(40):
        for database in ("ab", "ba")[question % 2]:
            server = router.choose(opening + database * 400 + f"question {question} " * 99)
            server.in_flight += 1
            homes.add((database, server.url))
    assert homes == {("a", "http://a"), ("b", "http://b")}


def test_a_later_turn_returns_to_its_server():
    router = Router(["http://a", "http://b"])
    first, second = router.servers
    first.in_flight = 9
    assert router.choose([1] * 600) is second
    first.in_flight, second.in_flight = 0, 9
    assert router.choose([2] * 600) is first
    second.in_flight = 0
    assert router.choose([1] * 600 + [3] * 50) is second


def test_the_api_key_is_sent_and_never_shown(monkeypatch):
    with ScriptedServer(echo, api_key="right") as server:
        monkeypatch.setenv("KEY", "right\n")
        assert len(complete(server.url, HELLO, api_key_env="KEY")) == 2
        monkeypatch.setenv("KEY", "sk-mistyped")
        with pytest.raises(InfrastructureError, match=r"401.*Check the key in KEY") as caught:
            complete(server.url, HELLO, api_key_env="KEY")
    assert "mistyped" not in str(caught.value)


def test_only_distant_hosts_use_the_proxy(monkeypatch):
    with ScriptedServer(echo) as server, ScriptedServer(echo) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "exempt.example")
        complete(server.url, HELLO)
    assert (len(server.requests), len(proxy.requests)) == (1, 0)
    hosts = ["localhost", "[::1]", "0.0.0.0", "10.1.2.3", "gpu-node-7", "exempt.example", "far.example"]
    assert [proxy_for(f"http://{host}:8000") for host in hosts] == [None] * 6 + [proxy.url]


FIELDS = ["choices", "text", "finish_reason", "token_ids", "logprobs", "usage", "error", "message", "data"]
JSON = st.recursive(
    st.none() | st.integers() | st.text() | st.just("stop"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=8,
)


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()) | st.just(b'{"x":' * 100_000))
def test_any_bytes_are_completions_or_a_fault(content):
    with suppress(Fault):
        assert len(read_answer(content, replace(HELLO, n=1), is_chat=False).completions) == 1
    assert isinstance(client.read_cards(content), list)
    assert isinstance(client.read_capacity(content), client.Capacity)
    assert str(Refusal.read(400, content)).isprintable()
