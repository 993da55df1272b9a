"""The report of episodes that call tools."""

import json
import shutil

import pytest
import yaml
from playwright.sync_api import expect

from rollmill.report import Results
from support.actor import Actor, calling, tokenizer_for
from support.browsing import in_a_browser, open_all
from support.chat_server import ChatServer
from support.chats import said
from support.project import CHECKOUT, Project, served
from support.scripted_server import ScriptedServer

pytestmark = in_a_browser("shop", "chatted")


def grown(folder, model):
    project = Project(shutil.copytree(CHECKOUT / "examples/tools", folder), train=0)
    project.settings = yaml.safe_load((folder / "config.yaml").read_text())
    project.settings["data"][0]["limit"] = 1
    project.settings["models"]["small"] = model
    project.settings["stages"][0]["k"] = 2
    return project.grow("all")


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """One episode mistakes a tool's name and ends right. The other guesses at once."""
    folder = tmp_path_factory.mktemp("tools")
    tokenizer = tokenizer_for(folder / "tokenizer", "qwen2_5")
    script = [calling(("prize", {}), ("price", {"item": "gear"})), said("assistant", "204")]
    with ScriptedServer(Actor(tokenizer, script), tokenizer=tokenizer) as server:
        return grown(folder / "shop", served(server, model=tokenizer, chat_format=None))


@pytest.fixture(scope="session")
def chatted(tmp_path_factory):
    with ChatServer(lambda *_: "204") as server:
        return grown(tmp_path_factory.mktemp("chatted") / "shop", server.model())


def test_a_chat_apis_prompt_is_its_tools_and_messages(chatted, visit):
    page = visit(chatted)
    open_all(page)
    prompt = page.locator(".prompt").first
    expect(prompt.locator("h5")).to_have_text(["tools", "user"])
    tools = prompt.locator("pre").first.text_content().splitlines()
    assert [json.loads(line)["function"]["name"] for line in tools] == ["price", "multiply"]


def test_the_page_and_the_terminal_show_the_whole_prompt_and_mark_the_mistake(shop, visit):
    page = visit(shop)
    page.fill("#search", "unknown_tool")
    open_all(page)
    episode = page.locator(".rollout", has_text="unknown tool")
    expect(episode.locator(".block:has-text('Tool prize') + .finding")).to_contain_text("does not exist")
    results = Results(shop.output)
    text = repr(results.show(results.sql("SELECT sample_id FROM grades WHERE correct").item()))
    assert "Environment: unknown tool" in text
    for phrase in ("You are Qwen", "<tools>"):
        expect(episode.locator(".prompt")).to_contain_text(phrase)
        assert phrase in text


def test_a_pair_of_episodes_shows_its_observations(shop, visit):
    page = visit(shop)
    open_all(page, (".task", ".pair"))
    chosen, rejected = page.locator(".side").all()
    expect(chosen.locator("h5")).to_have_text(["Model", "Tool prize", "Tool price", "Model", "Answer"])
    expect(chosen.locator(".observed").last).to_have_text("17 coins")
    expect(rejected.locator("h5")).to_have_text(["Model", "Answer"])
