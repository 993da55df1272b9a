"""The loop against a scripted server over HTTP, with a real tokenizer."""

import asyncio
import itertools

import pytest

from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.errors import InfrastructureError
from rollmill.engines.server.client import open_server
from rollmill.environments.base import Step
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.episode import Transcript
from rollmill.rollout.episode import play as play_turns
from support.scripted_server import LOGPROB, Reply, ScriptedServer
from support.tiny_model import CHATML, EOS, make_tokenizer

OPENING = [{"role": "user", "content": "Begin."}]
FORGETFUL = CHATML.replace("{{ message.content }}", "{{ message.content.split('</think>')[-1] }}")


class Echo:
    """Ends at "done". Each step claims to have taken `seconds`."""

    def __init__(self, seconds):
        self.replies, self._seconds = [], seconds

    async def step(self, reply):
        self.replies.append(reply)
        if reply == "break":
            raise InfrastructureError("The sandbox is gone.")
        return Step(action=reply, observation=None if reply == "done" else "seen", seconds=self._seconds)

    async def answer(self):
        return " ".join(self.replies)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def renderer(tokenizer):
    return Renderer(Model(model=str(tokenizer)), str(tokenizer))


@pytest.fixture
def play(tokenizer, renderer):
    def play(replies, *, samples=1, seconds=0, server=None, renderer=renderer, **limits):
        stage = Stage(name="agent", model="m", prompt="p", **{"max_turns": 3} | limits)

        async def episode(engine, index):
            transcript, session = Transcript(renderer, OPENING), Echo(seconds)
            ending = await play_turns(transcript, stage, stage.sampling(index), 7 + index, engine, session)
            return transcript.episode(ending, await session.answer())

        async def group(url):
            model = Model(engine="server", url=url, model=str(tokenizer), served_name="m", revision="1")
            async with open_server(model) as engine:
                return await asyncio.gather(*(episode(engine, index) for index in range(samples)))

        def reply(model, prompt, seed):
            return replies[prompt.count("seen") % len(replies)]

        with ScriptedServer(reply, tokenizer=tokenizer, **server or {}) as scripted:
            return asyncio.run(group(scripted.url))[0], scripted

    return play


def sampled(segment):
    return list(itertools.compress(segment.token_ids, segment.loss_mask))


def test_sampled_ids_are_kept_as_they_are_and_alone_carry_the_mask(play, renderer):
    spelled = [token for letter in "SELECT" for token in renderer.encode(letter)] + renderer.encode(EOS)
    assert spelled != renderer.encode(f"SELECT{EOS}")
    episode, server = play([Reply("SELECT", token_ids=spelled), "done"])
    (segment,) = episode.segments
    assert sampled(segment) == spelled + renderer.encode(f"done{EOS}")
    assert segment.logprobs == [LOGPROB * bit for bit in segment.loss_mask]
    assert segment.token_ids == server.requests[-1]["prompt"] + renderer.encode(f"done{EOS}")
    messages = [*OPENING, *({"role": turn.role, "content": turn.content} for turn in episode.turns)]
    assert renderer.decode(segment.token_ids) + "\n" == renderer.render(messages, add_generation_prompt=False)
    assert [turn.action for turn in episode.turns] == ["SELECT", None, "done"]
    assert (episode.stop_reason, episode.answer) == ("submitted", "SELECT done")


def test_a_cut_reply_is_closed_with_tokens_outside_the_mask(play, renderer):
    episode, _ = play(["z" * 50], max_tokens=4, max_turns=2)
    (segment,) = episode.segments
    assert renderer.decode(sampled(segment)) == "z" * 8
    assert f"zzzz{EOS}\n" in renderer.decode(segment.token_ids)
    assert episode.stop_reason == "max_turns"


def test_a_template_that_rewrites_history_splits_the_sequence(play, tokenizer, tmp_path):
    (tmp_path / "forgetful.jinja").write_text(FORGETFUL)
    renderer = Renderer(
        Model(model=str(tokenizer), chat_template=tmp_path / "forgetful.jinja"), str(tokenizer)
    )
    episode, server = play(["<think>hm</think>look", "again", "done"], renderer=renderer)
    first, second = episode.segments
    assert renderer.decode(sampled(first)) == f"<think>hm</think>look{EOS}"
    assert renderer.decode(sampled(second)) == f"again{EOS}done{EOS}"
    assert second.token_ids[: second.loss_mask.index(1)] == server.requests[1]["prompt"]
    assert "hm" not in renderer.decode(second.token_ids)


def test_a_server_without_token_ids_gives_no_logprobs(play, renderer):
    episode, _ = play(["look", "done"], server={"minimal": True})
    (segment,) = episode.segments
    assert (renderer.decode(sampled(segment)), segment.logprobs) == ("lookdone", None)


def test_the_token_limit_is_exact(play):
    episode, _ = play(["z" * 5], max_episode_tokens=8)
    assert (episode.stop_reason, len(sampled(episode.segments[0]))) == ("max_tokens", 8)


def test_the_time_limit_counts_commands_and_no_waiting(play):
    assert play(["look"], seconds=6, max_episode_s=10)[0].stop_reason == "time_limit"
    assert play(["look"], max_episode_s=0.01, server={"latency_s": 0.05})[0].stop_reason == "max_turns"


@pytest.mark.parametrize(("room", "answer", "replies"), [(-1, "", 0), (3, "", 1), (8, "zzzzz", 1)])
def test_running_out_of_context_is_a_stop_reason(play, renderer, room, answer, replies):
    """The prompt overflows; the reply is cut, and so not run; the observation overflows."""
    context = len(renderer.encode(renderer.render(OPENING))) + room
    episode, _ = play(["zzzzz"], server={"context_length": context})
    assert (episode.stop_reason, episode.answer, len(episode.segments)) == ("context", answer, replies)
    assert all(len(segment.token_ids) <= context for segment in episode.segments)


def test_episodes_run_at_once_and_never_share_a_seed(play):
    _, server = play(["look"], samples=8, server={"latency_s": 0.05})
    assert len({request["seed"] for request in server.requests}) == 8 * 3
    assert server.peak_requests > 1


def test_a_failing_environment_is_no_episode(play):
    with pytest.raises(InfrastructureError):
        play(["break"])
