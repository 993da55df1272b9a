"""Parity against vLLM's own render server and the renderers package, which are too large for CI."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import asynccontextmanager, suppress

import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError
from rollmill.engines.server.client import open_server
from rollmill.prompts.parity.comparison import check_server, served_tokens
from rollmill.prompts.parity.trace import Conversation
from support.chats import (
    DIALOGUE,
    FLAT_TOOL,
    NESTED_TOOL,
    QUESTION,
    TEMPLATES,
    renderer_of,
    said,
    smollm2_folder,
    tool_use,
)

pytestmark = [pytest.mark.opt_in, pytest.mark.slow]

PARTS = [said("user", [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}])]


def program(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set; see docs/limits.md")


def write_trace(folder, tool):
    (folder / "trace.jsonl").write_text(
        json.dumps({"messages": tool_use('{"command":"ls"}'), "tools": [tool]})
    )
    return str(folder / "trace.jsonl")


@asynccontextmanager
async def connected(url, folder, renderer):
    """`/tokenize`, with the server applying the renderer's template."""
    async with open_server(Model(engine="server", url=url, model=str(folder), revision="1")) as client:
        yield lambda body: client.tokenize(body | {"chat_template": renderer.template().source})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """SmolLM2's real tokenizer under Qwen's real template."""
    path = tmp_path_factory.mktemp("model")
    for file in smollm2_folder().glob("*.json"):
        shutil.copy(file, path)
    shutil.copy(TEMPLATES / "qwen2_5.jinja", path / "chat_template.jinja")
    return path


@pytest.fixture(scope="module")
def url(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        program("ROLLMILL_VLLM"),
        "launch",
        "render",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1"}
    environment = os.environ | on_cpu | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*command, "--trust-request-chat-template"], env=environment) as server:
        try:
            for _ in range(900):
                assert server.poll() is None, "vLLM exited"
                with suppress(OSError):
                    direct.open(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize(("tool", "status"), [(NESTED_TOOL, 0), (FLAT_TOOL, 1)], ids=["nested", "flat"])
def test_the_command_against_vllm(url, folder, tmp_path, tool, status):
    arguments = ["parity", "--model", str(folder), "--trace", write_trace(tmp_path, tool), "--url", url]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (result.exit_code, "same     the server" in result.output) == (status, True), result.output


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "glm4moe", "smollm2"]
)
def test_vllm_renders_what_we_render(url, folder, name):
    renderer = renderer_of(folder, chat_template=TEMPLATES / f"{name}.jinja")
    odd_tool = {"function": {"parameters": FLAT_TOOL["parameters"], "name": "bash", "note": "dropped"}}
    thought = [*QUESTION, said("assistant", "Five.", reasoning_content="Count.")]
    cases = [(DIALOGUE, None), (PARTS, None), (thought, None), (tool_use('{"command":"ls"}'), [NESTED_TOOL])]
    cases += [(tool_use("{broken"), [FLAT_TOOL]), (QUESTION, [odd_tool])]

    async def compare():
        async with connected(url, folder, renderer) as tokenize:
            for conversation in (Conversation(name, *case) for case in cases):
                served = await served_tokens(conversation, tokenize)
                assert conversation.render(renderer) == renderer.decode(served)
                assert conversation.encode(renderer) == served

    asyncio.run(compare())


def test_vllm_adds_a_space_to_gemma_4s_system_prompt_and_the_cause_is_found(url, folder):
    renderer = renderer_of(folder, chat_template=TEMPLATES / "gemma4.jinja")

    async def check():
        async with connected(url, folder, renderer) as tokenize:
            await check_server("models.m", Model(model="m"), renderer, [DIALOGUE], tokenize)

    with pytest.raises(ConfigError, match="Likely cause: content format"):
        asyncio.run(check())


@pytest.mark.parametrize(
    ("tool", "verdict"), [(NESTED_TOOL, "same    "), (FLAT_TOOL, "DIFFERS ")], ids=["nested", "flat"]
)
def test_the_renderers_package(folder, tmp_path, tool, verdict):
    python = program("ROLLMILL_RENDERERS_PYTHON")
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, unk_token="<repo_name>")
    tokenizer.add_tokens(
        [f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")]
    )
    tokenizer.chat_template = (TEMPLATES / "qwen3.jinja").read_text()
    tokenizer.save_pretrained(tmp_path)
    trace = write_trace(tmp_path, tool)
    command = [
        python,
        "-m",
        "rollmill",
        "parity",
        "--model",
        tmp_path,
        "--trace",
        trace,
        "--renderer",
        "qwen3",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert f"{verdict} the renderers package" in done.stdout, done.stdout + done.stderr
    assert ("-34 characters" in done.stdout) == (tool is FLAT_TOOL)
