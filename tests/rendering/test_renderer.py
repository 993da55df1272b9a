import json
import subprocess
import sys
from datetime import datetime

import pytest

from rollmill.core.config.models import Model
from rollmill.core.errors import InputError
from rollmill.prompts.renderer import Renderer
from support.chats import (
    DIALOGUE,
    FLAT_TOOL,
    NESTED_TOOL,
    QUESTION,
    renderer_of,
    said,
    tool_use,
    with_template,
)
from support.tiny_model import make_tokenizer


def edit_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "text", "stop"),
    [
        ("qwen", "<|im_start|>user\n {{p}}\n<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"),
        (
            "llama3",
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n {{p}}\n<|eot_id|>\n"
            "<|start_header_id|>assistant<|end_header_id|>\n",
            "<|eot_id|>",
        ),
    ],
)
def test_bare_formats_are_exact_and_need_no_tokenizer(name, text, stop):
    renderer = Renderer(Model(model="m", chat_format=name), None)
    assert renderer.render([said("user", " {{p}}\n")]) == text
    assert renderer.stop[0] == renderer.reply_ending == stop
    with pytest.raises(InputError, match="need a tokenizer"):
        renderer.encode(text)


def test_rendering_and_encoding_import_neither_transformers_nor_torch(tmp_path):
    program = (
        "import sys; from rollmill.prompts.renderer import *\n"
        "renderer = Renderer(Model(model='m'), sys.argv[1])\n"
        "assert renderer.encode(renderer.render([{'role': 'user', 'content': 'hi'}]))\n"
        "print({'transformers', 'torch'} & set(sys.modules))"
    )
    folder = with_template(tmp_path / "modèle 1", "llama3")
    assert subprocess.check_output([sys.executable, "-c", program, folder], text=True) == "set()\n"


def test_bos_is_written_once_and_survives_decoding(tmp_path):
    renderer = renderer_of(with_template(tmp_path, "llama3"))
    text = renderer.render(QUESTION)
    assert renderer.encode(text).count(renderer.files.special_id("bos_token")) == 1
    assert renderer.decode(renderer.encode(text)) == text


def test_a_date_in_the_template_does_not_follow_the_clock(tmp_path):
    renderer = renderer_of(with_template(tmp_path, "llama3_2"))
    assert renderer.prints_date
    assert "Today Date: 01 Feb 2031" in renderer.at(datetime(2031, 2, 1)).render(QUESTION)
    assert "Today Date: 26 Jul 2024" in renderer.render(QUESTION)


def test_every_spelling_of_tools_calls_and_content_renders_alike(tmp_path):
    renderer = renderer_of(with_template(tmp_path, "qwen2_5"))
    expected = renderer.render(tool_use({"command": "ls"}), [NESTED_TOOL])
    shuffled = {"function": dict(reversed(FLAT_TOOL.items())), "type": "function"}
    messages = tool_use('{"command":"ls"}')
    messages[0] = said("user", [{"type": "text", "text": QUESTION[0]["content"]}])
    messages[1]["content"] = None
    for tool in (FLAT_TOOL, shuffled):
        assert renderer.render(messages, [tool]) == expected
    assert '"description": null' in renderer.render(QUESTION, [{"name": "stop"}])


def test_named_templates_choose_by_tools(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "armed"}]
    edit_settings(make_tokenizer(tmp_path), chat_template=named)
    renderer = renderer_of(tmp_path)
    assert (renderer.render(QUESTION), renderer.render(QUESTION, [FLAT_TOOL])) == ("plain", "armed")


def test_a_model_without_a_template_is_told_its_options(tmp_path):
    edit_settings(make_tokenizer(tmp_path), chat_template=None)
    with pytest.raises(InputError, match=r"no chat template.*chat_format"):
        renderer_of(tmp_path)
    assert renderer_of(tmp_path, chat_format="qwen").render(QUESTION).startswith("<|im_start|>user")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% for %}", "line 2: not a Jinja template"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ " + "(" * 5000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_broken_template_is_named(tmp_path, source, message):
    (tmp_path / "own.jinja").write_text(source)
    with pytest.raises(InputError, match=rf"own\.jinja.*{message}"):
        renderer_of(make_tokenizer(tmp_path), chat_template=tmp_path / "own.jinja").render(QUESTION)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_torn_tokenizer_file_is_named(tmp_path, name):
    (make_tokenizer(tmp_path) / name).write_text('{"version')
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        renderer_of(tmp_path).encode("a")


@pytest.mark.parametrize("ending", ["<|im_end|>", ""], ids=["closed", "cut off"])
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "smollm2"])
def test_a_bridge_leads_to_the_tokens_of_the_next_prompt(tmp_path, template, ending):
    renderer = renderer_of(with_template(tmp_path, template))
    reply_ids = renderer.encode(DIALOGUE[2]["content"] + ending)
    bridge = renderer.bridge(DIALOGUE[:3], reply_ids, DIALOGUE[3:])
    extended = renderer.encode(renderer.render(DIALOGUE[:2])) + reply_ids + bridge
    assert extended == renderer.encode(renderer.render(DIALOGUE))


def test_a_stop_string_of_several_tokens_is_not_closed_twice(tmp_path):
    renderer = renderer_of(make_tokenizer(tmp_path), chat_format="llama3")
    bridge = renderer.bridge(DIALOGUE[:3], renderer.encode("SELECT 1<|eot_id|>"), DIALOGUE[3:])
    assert renderer.decode(bridge).startswith("\n<|start_header_id|>user")


def test_a_trimmed_reply_can_be_extended_but_stripped_reasoning_cannot(tmp_path):
    def bridge(template, text):
        renderer = renderer_of(with_template(tmp_path, template))
        return renderer.bridge([*QUESTION, said("assistant", text)], renderer.encode(text), DIALOGUE[3:])

    assert bridge("llama3", "SELECT 1\n")
    assert bridge("qwen3", "<think>\nCount them.\n</think>\n\nSELECT 1") is None
    assert bridge("qwen3_5_think", "Count them.\n</think>\n\nSELECT 1") is None
