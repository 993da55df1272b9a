"""Episodes with both tools and a user, who is scripted here. tests/workflow has one that a model plays."""

import asyncio
import itertools
import json
import re

import pytest

from rollmill.core.errors import ConfigError, RollmillError
from rollmill.core.generation import pack_answer, unpack_answer
from rollmill.environments.asking import asking
from support.actor import Actor, calling, tokenizer_for
from support.chat_server import ChatServer
from support.chats import said
from support.manual import blocks
from support.project import Project, served
from support.scripted_server import ScriptedServer

TILL = '''
import asyncio
from contextlib import asynccontextmanager

from rollmill import Environment, Session, Step


class Visit(Session):
    def __init__(self, wishes):
        self.wishes, self.basket = iter(wishes), []
        self.tools = [self.add]

    def add(self, item: str) -> str:
        """Puts an item in the basket."""
        self.basket.append(item)
        return f"holds {len(self.basket)}"

    async def step(self, reply):
        return Step(observation=next(self.wishes, None))

    async def answer(self):
        return {"basket": self.basket}


class Till(Environment):
    @asynccontextmanager
    async def session(self, task):
        yield Visit(task.target["wishes"])

    def score(self, task, answer):
        return float(answer == {"basket": ["gear", "nut"]})


def add(item: str) -> str:
    """Puts an item in the basket."""
    return "no room"


class Shown(Till):
    def tools(self, task):
        return [add]


class Apart(Shown):
    @asynccontextmanager
    async def session(self, task):
        visit = Visit(task.target["wishes"])
        visit.tools = ()
        yield visit


class Unlike(Till):
    def tools(self, task):
        return Visit([]).tools

    @asynccontextmanager
    async def session(self, task):
        visit = Visit([])
        visit.tools = [*visit.tools, len]
        yield visit


class Asking(Till):
    models = ("guest",)

    @asynccontextmanager
    async def session(self, task):
        visit = Visit([await self.ask("guest", "What else do you want?")])

        async def add(item: str) -> str:
            """Puts an item in the basket."""
            await asyncio.gather(*(self.ask("guest", f"{item}, in size {size}?") for size in (1, 2)))
            return visit.add(item)

        visit.tools = [add]
        yield visit


class Typed(Till):
    @asynccontextmanager
    async def session(self, task):
        visit = Visit(task.target["wishes"])
        visit.tools = {"ADD": visit.add}
        yield visit
'''
WISH = "Also one small piece, please."
SERVING = [
    calling(("add", {"item": "gear"})),
    said("assistant", "Anything else?"),
    calling(("add", {"item": "nut"})),
    said("assistant", "Goodbye."),
]


def till(folder, model, kind="Till", **stage):
    (folder / "till.py").write_text(TILL)
    (folder / "clerk.jinja").write_text("{{ question }}")
    stage = {"name": "clerk", "model": "m", "prompt": "clerk.jinja", "max_turns": 5, "k": 1} | stage
    project = Project(folder, train=0, models={"m": model}, stages=[stage | {"environment": "till"}])
    project.write_questions("train", [{"question": "A gear.", "wishes": [WISH]}])
    project.settings |= {
        "environments": {"till": {"class": f"till.py:{kind}"}},
        "data": [{"split": "train", "path": "train.jsonl", "environment": "till"}],
    }
    return project


def clerk(body, seed):
    if "tools" not in body or body["messages"][-1]["role"] == "tool":
        return "Anything else?"
    item = "nut" if body["messages"][-1]["content"] == WISH else "gear"
    call = {"id": "x", "function": {"name": "add", "arguments": json.dumps({"item": item})}}
    return {"tool_calls": [call], "finish_reason": "tool_calls"}


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gptoss"])
def test_the_users_turns_are_user_messages_and_are_never_learnt(tmp_path, template):
    tokenizer = tokenizer_for(tmp_path / "tokenizer", template)
    actors = [
        Actor(tokenizer, [each], sometimes_wrong=False) for each in (*SERVING, said("assistant", "No."))
    ]
    actor, prompts = actors[0], []

    def reply(model, prompt, seed):
        turn = prompt.count("holds") + prompt.count(WISH)
        prompts.append(prompt)
        refuses = "No." in prompt or (turn == 0 and seed % 2)
        return actors[-1 if refuses else turn](model, "", seed)

    with ScriptedServer(reply, tokenizer=tokenizer) as server:
        project = till(tmp_path, served(server, model=tokenizer, chat_format=None), k=2)
        project.settings |= {"pairs": [{"name": "clerk", "stage": "clerk"}], "exports": {"sft": ["clerk"]}}
        project.grow()
    (pair,) = project.lines("export/round0/pairs/clerk.jsonl")
    told = [(each["role"], each["content"]) for each in pair["chosen_turns"][1::2]]
    assert told == [("tool", "holds 1"), ("user", WISH), ("tool", "holds 2")]
    assert max(prompts, key=lambda prompt: prompt.count("holds")) == actor.renderer.render(
        pair["prompt"] + pair["chosen_turns"][:-1], pair["tools"]
    )

    (twin,) = project.lines("export/round0/pairs/rendered/clerk.jsonl")
    rows = [each for each in project.lines("export/round0/groups/clerk.jsonl") if each["reward"]]
    for sequences in (
        [(twin["chosen_input_ids"], twin["chosen_loss_mask"])],
        [(row["token_ids"], row["loss_mask"]) for row in rows],
    ):
        learnt = actor.renderer.decode([token for each in sequences for token in itertools.compress(*each)])
        assert re.findall("gear|else|nut|Goodbye|holds|please", learnt) == ["gear", "else", "nut", "Goodbye"]
        assert WISH in actor.renderer.decode(sequences[-1][0])

    taught = project.lines("export/round0/sft/clerk.jsonl")
    assert [message["role"] for row in taught for message in row["completion"]] == ["assistant"] * 4
    assert taught[2]["prompt"][-1] == said("user", WISH)


@pytest.mark.parametrize(
    ("kind", "told", "reward"),
    [
        ("Shown", ["holds 1", WISH, "holds 2"], 1),
        ("Apart", ["no room", WISH, "no room"], 0),
        ("Typed", [WISH], 0),
    ],
)
def test_step_is_called_wherever_the_tools_come_from(tmp_path, kind, told, reward):
    with ChatServer(clerk) as server:
        (project := till(tmp_path, server.model(), kind, k=2)).grow()
    for turns in project.table("round0/train/stages/clerk/samples/*")["turns"]:
        assert [turn["content"] for turn in turns if turn["role"] != "assistant"] == told
    assert project.table("round0/train/stages/clerk/grades/*")["reward"].to_list() == [reward] * 2


def test_a_session_asks_as_it_opens_and_a_tools_wait_counts_against_no_limit(tmp_path):
    with ChatServer(clerk) as server, ChatServer(lambda *_: WISH, latency_s=1.1) as guests:
        project = till(tmp_path, server.model(), "Asking", max_episode_s=1)
        project.settings["models"]["guest"] = guests.model(served_name="guest")
        project.settings["grading"] = {"timeout_s": 1}
        project.grow()
    assert project.table("round0/train/stages/clerk/grades/*")["reward"].item() == 1
    assert guests.generations == 1 + 2 * 2


def test_the_manuals_box_office_hears_its_guest():
    manual = blocks("docs/environments.md", "python")
    exec(next(block for block in manual if "class BoxOffice" in block), names := {})
    booking, turns = names["Booking"]("You want B2."), iter(["B2, please.", "END"])

    async def guest(ask):
        return next(turns)

    with asking(guest):
        heard = [asyncio.run(booking.step(reply)).observation for reply in ("Which seat?", "Done.")]
    booking.tools[0]("B2")
    assert (heard, asyncio.run(booking.answer())) == (["B2, please.", None], ["B2"])


def test_tools_that_the_prompt_does_not_show_are_refused(tmp_path):
    with ChatServer(clerk) as server, pytest.raises(RollmillError, match=r"\['add', 'len'\], but the prompt"):
        till(tmp_path, server.model(), "Unlike").grow()


def test_a_missing_max_turns_and_a_template_without_tools_are_faults_of_the_config(tmp_path, server):
    model = served(server, model=tokenizer_for(tmp_path / "tokenizer", "smollm2"), chat_format=None)
    with pytest.raises(ConfigError, match="max_turns: Till has tools and a session"):
        (project := till(tmp_path, model, max_turns=None)).check()
    project.settings["stages"][0]["max_turns"] = 2
    with pytest.raises(ConfigError, match=r"^models\.m: this stage calls tools"):
        project.grow()


def test_a_stored_episode_that_skipped_step_is_played_again(tmp_path, monkeypatch):
    with ChatServer(clerk) as server:
        project = till(tmp_path, server.model(), "Shown")

        def reward():
            project.grow()
            return project.table("round0/train/stages/clerk/grades/*")["reward"].item()

        with monkeypatch.context() as former:
            former.setattr("rollmill.environments.base.Session.tools_replace_step", True)
            former.setattr("rollmill.environments.user_code.LoadedCode.mentions", lambda *_: False)
            assert reward() == 0
        assert reward() == 1


@pytest.mark.parametrize("answer", [None, "", "[1]", "\x1e1", 0, False, {"a": [None]}])
def test_an_answer_is_stored_whole(answer):
    assert repr(unpack_answer(pack_answer(answer))) == repr(answer)
