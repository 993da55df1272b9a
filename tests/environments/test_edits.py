"""Which edits of a user's environment draw its episodes again."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rollmill.environments.base import Setup
from rollmill.environments.episode_code import episode_code
from rollmill.environments.loader import Environments
from support.chat_server import ChatServer
from support.project import Project

OWN = '''
import re
from contextlib import asynccontextmanager

from rollmill import Environment
from rollmill.environments.base import Session, Step
from marking import FULL
from stock import COUNT

PRICES = {"gear": 17}
PRICES["nut"] = 2
NUMBER = re.compile("[0-9]+")


def coins(amount):
    return f"{amount} coins"


def is_near(answer, tolerance):
    return abs(int(answer) - 17) <= tolerance


def price(item: str) -> str:
    """What an item costs."""
    from late import TAX

    return f"{coins(PRICES[item] + TAX)}, {COUNT} left"


class Haggle(Session):
    def __init__(self, greeting):
        self.greeting, self.score = greeting, 0

    async def step(self, reply):
        self.score += 1
        feedback = self.greeting + price("gear")
        return Step(action=reply, observation=feedback if self.score < 2 else None)


class Shop(Environment):
    def __init__(self, greeting="Hello. ", tolerance=0):
        self.greeting = greeting
        self.near = tolerance

    def extract(self, reply):
        return NUMBER.findall(reply)[-1]

    def score(self, task, answer):
        return FULL * is_near(answer, self.near)

    def feedback(self, task, answer):
        return "Thanks."

    def cluster(self, task):
        return "one kind"

    def installed(self):
        return "first edition"


class WithTools(Shop):
    def tools(self, task):
        return [price] if self.greeting else []


class WithSession(Shop):
    @asynccontextmanager
    async def session(self, task):
        yield Haggle(self.greeting)
'''
FILES = {"own.py": OWN, "stock.py": "COUNT = 5", "late.py": "TAX = 0", "marking.py": "FULL = 1"}
OF_EPISODES = [
    ('"gear": 17', '"gear": 18'),
    ('"nut"] = 2', '"nut"] = 3'),
    ("} coins", "} pence"),
    ("COUNT = 5", "COUNT = 6"),
    ("TAX = 0", "TAX = 1"),
    ("Hello. ", "Howdy. "),
]
OF_SCORING = [
    ("[0-9]+", "[0-9]{2}"),
    ("<= tolerance", "< tolerance + 1"),
    ("FULL = 1", "FULL = 2"),
    ("tolerance=0", "tolerance=1"),
    ("Thanks.", "Cheers."),
    ("one kind", "another kind"),
    ("first edition", "second edition"),
    ("return FULL *", "import math\n        return math.e * FULL *"),
    ("import re\n", "import re  # a comment\nimport math\ndef unused(): ...\n"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not Path(each, "own.py").exists()])
    write()
    yield
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def write(old="", new=""):
    assert any(old in text for text in FILES.values())
    for name, text in FILES.items():
        Path(name).write_text(text.replace(old, new))


def key(place, **options):
    environment = Environments({"own": {"class": place, **options}}, Setup())["own"]
    return episode_code(environment, environment.setup.code)


@pytest.mark.parametrize("place", ["own.py:WithTools", "own.py:WithSession", "own:WithSession"])
def test_the_key_follows_all_but_the_scoring(place):
    before = key(place)
    assert key(place, tolerance=3) == before != key(place, greeting="Hi.")
    for edit in OF_EPISODES + OF_SCORING:
        write(*edit)
        assert (key(place) == before) == (edit in OF_SCORING), edit


@pytest.mark.parametrize(
    "use", ["self.score(task, '1')", "globals()['is_' + 'near']", "getattr(self, 'ne' + 'ar') and is_near"]
)
def test_scoring_that_an_episode_may_use_counts(use):
    keys = set()
    for comparison in ("<=", "<"):
        Path("own.py").write_text(OWN.replace("if self.greeting", f"if {use}").replace("<=", comparison))
        keys.add(key("own.py:WithTools"))
    assert len(keys) == 2


def test_a_template_uses_the_attributes_that_it_names_and_none_of_its_words():
    Path("own.py").write_text(OWN.replace("if self.greeting", "if 'Your score {0.greeting:>9}'.format(self)"))
    before = key("own.py:WithTools")
    assert key("own.py:WithTools", tolerance=3) == before != key("own.py:WithTools", greeting="Hi.")


def test_a_class_from_a_script_has_the_same_key_in_each_process():
    def key_after(*edit):
        write(*edit)
        pickling = "\nfrom rollmill.environments.loader import place_of\nprint(place_of(WithSession()))"
        script = [
            sys.executable,
            "-B",
            "-c",
            Path("own.py").read_text().replace(".score", ".turn") + pickling,
        ]
        place = subprocess.check_output(script, text=True, env=os.environ | {"PYTHONHASHSEED": "random"})
        return key(place.strip())

    before = key_after()
    assert key_after(*OF_SCORING[1]) == before
    assert before not in (key_after(*OF_EPISODES[0]), key_after(*OF_EPISODES[4]))


@pytest.mark.parametrize("kind", ["WithTools", "WithSession"])
def test_an_edit_during_a_run_counts_from_the_next_run(tmp_path, kind):
    def teacher(body, seed):
        while pending:
            write(*pending.pop())
        if len(body["messages"]) > 1 or kind == "WithSession":
            return "17"
        call = {"id": "x", "function": {"name": "price", "arguments": '{"item": "gear"}'}}
        return {"tool_calls": [call], "finish_reason": "tool_calls"}

    def seen():
        asked = len(server.served)
        project.grow()
        (turns,) = project.table("round0/train/stages/clerk/samples/*")["turns"].to_list()
        return turns[1]["content"].removeprefix("Hello. "), len(server.served) > asked

    Path("clerk.jinja").write_text("{{ question }}")
    stage = {"name": "clerk", "model": "m", "prompt": "clerk.jinja", "environment": "own", "max_turns": 3}
    with ChatServer(teacher) as server:
        project = Project(tmp_path, train=1, models={"m": server.model()}, stages=[stage])
        project.settings["environments"] = {"own": {"class": f"own.py:{kind}"}}
        pending = [("TAX = 0", "TAX = 1")]  # in a module that is yet to be imported
        assert seen() == ("17 coins, 5 left", True)
        assert seen() == ("18 coins, 5 left", True)
        write(*OF_SCORING[2])
        assert seen() == ("17 coins, 5 left", False)
        assert project.table("round0/train/stages/clerk/grades/*")["reward"].item() == 2
