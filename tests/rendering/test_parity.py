import asyncio
import json

import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError, InputError
from rollmill.prompts.parity.comparison import check_server
from support.chats import (
    DIALOGUE,
    FLAT_TOOL,
    NESTED_TOOL,
    QUESTION,
    TEMPLATES,
    renderer_of,
    said,
    tool_use,
    with_template,
)
from support.project import Project, served
from support.scripted_server import ScriptedServer
from support.tiny_model import CHATML, make_tokenizer

QWEN_TEMPLATES = ["qwen2_5", "qwen3", "qwen3_instruct_2507"]


@pytest.fixture
def parity(tmp_path):
    def run(template, row, *flags):
        trace = tmp_path / "my trace.jsonl"
        trace.write_text(json.dumps(row) + "\n")
        folder = with_template(tmp_path / "model", template)
        arguments = ["parity", "--model", folder, "--trace", trace, *flags]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run


@pytest.mark.parametrize("template", QWEN_TEMPLATES)
@pytest.mark.parametrize("arguments", ['{"command":"ls"}', {"command": "ls"}], ids=["text", "object"])
def test_nested_tools_pass(parity, template, arguments):
    messages = [*tool_use(arguments), said("assistant", [{"type": "text", "text": "One."}])]
    result = parity(template, {"messages": messages, "tools": [NESTED_TOOL]})
    assert result.exit_code == 0, result.output
    assert "same     turn-by-turn extension" in result.output


@pytest.mark.parametrize("template", QWEN_TEMPLATES)
def test_flat_tools_fail_by_34_characters_each(parity, template):
    result = parity(template, {"messages": QUESTION, "tools": [FLAT_TOOL, FLAT_TOOL | {"name": "sh"}]})
    assert result.exit_code == 1
    for expected in ("First differing token", "-68 characters", "Likely cause: flat tools", "Fix: wrap"):
        assert expected in result.output


@pytest.mark.parametrize(
    ("function", "cause"),
    [(dict(reversed(FLAT_TOOL.items())), "key order"), ({"name": "stop", "parameters": {}}, "tool fields")],
)
def test_nested_tools_that_a_server_would_rewrite_fail(parity, function, cause):
    result = parity("qwen2_5", {"messages": QUESTION, "tools": [{"type": "function", "function": function}]})
    assert (result.exit_code, f"Likely cause: {cause}" in result.output) == (1, True)


def test_a_template_that_hides_tools_is_pointed_out_and_can_be_overridden(parity):
    row = {"messages": QUESTION, "tools": [FLAT_TOOL]}
    result = parity("smollm2", row)
    assert (result.exit_code, "never shows tools" in result.output) == (0, True)
    assert parity("smollm2", row, "--chat-template", TEMPLATES / "qwen2_5.jinja").exit_code == 1


@pytest.mark.parametrize(
    ("template", "reply", "cause"),
    [
        ("qwen3", said("assistant", "<think>\nCount.\n</think>\n\nFive."), "stripped reasoning"),
        ("qwen3", said("assistant", "Five.", reasoning_content="Count."), "stripped reasoning"),
        ("llama3", said("assistant", "Five.\n"), "whitespace"),
    ],
)
def test_turns_that_are_rewritten_fail_extension(parity, template, reply, cause):
    row = {"messages": [*QUESTION, reply, said("user", "Sure?")]}
    result = parity(template, row)
    assert result.exit_code == 1
    assert "DIFFERS  turn-by-turn extension" in result.output
    assert f"Likely cause: {cause}" in result.output


def test_a_template_that_prints_parts_differently_fails_as_a_server_applies_it(parity):
    result = parity("gemma4", {"messages": DIALOGUE[:2]})
    assert (result.exit_code, "Likely cause: content format" in result.output) == (1, True)


def test_reasoning_that_the_template_keeps_passes(parity):
    messages = tool_use({"command": "ls"})
    messages[1]["reasoning_content"] = "Look first."
    assert parity("qwen3", {"messages": messages, "tools": [NESTED_TOOL]}).exit_code == 0


@pytest.mark.parametrize(
    ("own", "servers", "cause"),
    [
        ("qwen2_5", None, None),
        ("llama3_2", None, None),
        ("qwen2_5", CHATML, "a default system prompt"),
        ("llama3", "{{ bos_token }}" + (TEMPLATES / "llama3.jinja").read_text(), "a doubled BOS"),
        ("qwen2_5", "Q: {{ messages[0].content }} A:", "another chat template"),
    ],
    ids=["same", "dated", "system", "bos", "other"],
)
def test_a_live_server_is_compared(parity, tmp_path, own, servers, cause):
    with ScriptedServer(None, tokenizer=with_template(tmp_path, own), chat_template=servers) as server:
        result = parity(own, {"messages": QUESTION}, "--url", server.url)
    assert result.exit_code == (1 if cause else 0)
    assert (f"Likely cause: {cause}" if cause else "same     the server") in result.output


def test_a_server_that_cannot_be_compared_is_neither_a_pass_nor_a_mismatch(parity):
    with ScriptedServer(None, minimal=True) as server, pytest.raises(InputError, match="no /tokenize"):
        parity("qwen2_5", {"messages": QUESTION}, "--url", server.url)
    with pytest.raises(InputError, match="--url: expected an address"):
        parity("qwen2_5", {"messages": QUESTION}, "--url", "nowhere")
    with pytest.raises(InputError, match="Give its address with --url"):
        parity("qwen2_5", {"messages": QUESTION}, "--served-name", "m")


def test_the_workflow_samples_nothing_from_a_mismatched_server_unless_told_to(tmp_path):
    folder = with_template(tmp_path / "model", "qwen2_5")
    with ScriptedServer(lambda *_: "SELECT 1", tokenizer=folder, chat_template=CHATML) as server:
        model = served(server, model=folder, chat_format=None)
        stages = [{"name": "planner", "model": "coder", "prompt": "planner"}]
        project = Project(tmp_path, models={"coder": model}, stages=stages)
        with pytest.raises(ConfigError, match=r"(?s)models\.coder: parity failed.*coder\.chat_template"):
            project.grow()
        assert server.generations == 0
        model["chat_template"] = folder / "chat_template.jinja"
        project.grow()
        assert server.generations == 2


def test_other_token_ids_are_blamed_on_the_tokenizer(tmp_path, capsys):
    renderer = renderer_of(make_tokenizer(tmp_path))

    async def shifted(body):
        return [token + 1 for token in renderer.encode(renderer.render(DIALOGUE))]

    with pytest.raises(ConfigError, match="another tokenizer"):
        asyncio.run(check_server("models.m", Model(model="m"), renderer, [DIALOGUE], shifted))
    asyncio.run(check_server("models.m", Model(model="m", chat_format="qwen"), renderer, [DIALOGUE], shifted))
    assert "Warning: models.m: the server tokenises the same text differently" in capsys.readouterr().err
