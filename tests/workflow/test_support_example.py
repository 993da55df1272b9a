"""examples/support, with an agent and a customer behind two scripted servers."""

import json
import runpy
import shutil

import pytest
import yaml

from rollmill.core.errors import RollmillError
from support.chat_server import ChatServer
from support.project import CHECKOUT, Project

EXAMPLE = CHECKOUT / "examples/support"
EMAIL, CONSENT = "It is ines@example.com.", "Yes, the fig tree."


def calling(name, **arguments):
    call = {"id": "x", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"tool_calls": [call], "finish_reason": "tool_calls"}


def agent(body, seed):
    """On odd seeds it ends up cancelling the wrong plant."""
    messages = body["messages"]
    script = [
        "Your email, please?" if seed % 2 else "What is your email?",
        calling("find_orders", email="ines@example.com"),
        "Shall I cancel it?",
        calling("cancel", order_id="N102" if "please" in str(messages[2:3]) else "N101"),
        "It is cancelled.",
    ]
    return script[sum(message["role"] == "assistant" for message in messages)]


def customer(body, seed):
    return EMAIL if "email" in body["messages"][-1]["content"] else f"{CONSENT} [END]"


def example(folder, agents, customers, **stage):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    project = Project(folder, train=0)
    project.settings = yaml.safe_load((folder / "config.yaml").read_text())
    project.settings["data"][0]["limit"] = 1
    project.settings["models"] = {"agent": agents.model(), "customer": customers.model(served_name="other")}
    project.settings["stages"][0] |= stage
    return project


def test_the_customer_is_heard_stays_private_and_is_asked_again_only_when_its_model_changes(tmp_path):
    with ChatServer(agent) as agents, ChatServer(customer, latency_s=0.3) as customers:
        # The customer alone takes longer than an episode may.
        (project := example(tmp_path, agents, customers, k=2, max_episode_s=0.5)).run()
        heard = json.dumps(customers.served)
        assert "balcony" in heard and "N101" not in heard and "policy" not in heard

        (pair,) = project.lines("export/round0/pairs/agent.jsonl")
        told = pair["chosen_turns"][1::2]
        assert [each["role"] for each in told] == ["user", "tool", "user", "tool"]
        assert [each["content"] for each in told[::2]] == [EMAIL, CONSENT]
        grades = project.table("round0/train/stages/agent/grades/*").sort("reward")
        assert grades.select("reward", "answer").rows() == [
            (0, "{'N102': {'status': 'cancelled'}}"),
            (1, "{'N101': {'status': 'cancelled'}}"),
        ]
        assert len(project.lines("export/round0/sft/agent.jsonl")) == 5
        exported = [path.read_bytes() for path in project.results.glob("export/**/*.*")]
        assert not any(b"balcony" in each for each in [*exported, json.dumps(agents.served).encode()])

        asked = customers.generations
        project.grow()
        assert customers.generations == asked
        project.settings["models"]["customer"]["revision"] = "2"
        project.run()
        assert customers.generations == 2 * asked


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        (" ", None),
        ({"content": "It is", "finish_reason": "length"}, None),
        ({"content": "", "finish_reason": "content_filter"}, None),
        (EMAIL, (400, {"code": "context_length_exceeded", "message": "Too many tokens."})),
        (EMAIL, (400, {"message": "Invalid prompt."})),
    ],
)
def test_a_fault_of_the_customer_is_neither_scored_nor_cached(tmp_path, turn, error):
    with ChatServer(agent) as agents, ChatServer(lambda *_: turn, refuse=lambda _: error) as customers:
        project = example(tmp_path, agents, customers, k=1)
        with pytest.raises(RollmillError, match=f"models.customer|{customers.url}"):
            project.grow()
    assert not list(project.results.glob("cache/episodes/*/*.parquet"))
    assert not list(project.results.glob("cache/grades/*/*.parquet"))


def test_the_tools_can_make_each_tasks_changes():
    nursery = runpy.run_path(str(EXAMPLE / "nursery.py"))["Nursery"]
    for row in map(json.loads, (EXAMPLE / "chats.jsonl").read_text().splitlines()):
        ((order, change),) = row["changes"].items()
        shop = nursery()
        assert shop.orders[order]["email"] in row["scenario"] and shop.changes() == {}
        if "address" in change:
            shop.change_address(order, change["address"])
        else:
            {"cancelled": shop.cancel, "replaced": shop.replace}[change["status"]](order)
        assert shop.changes() == row["changes"]
