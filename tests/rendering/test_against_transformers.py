"""The renderer reads a model's folder itself, so its tokens are compared with those of transformers."""

import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.errors import InputError
from support.chats import (
    DIALOGUE,
    NESTED_TOOL,
    QUESTION,
    TEMPLATES,
    renderer_of,
    said,
    smollm2_folder,
    tool_use,
)
from support.tiny_model import make_tokenizer

pytestmark = pytest.mark.slow

AWKWARD_TEXT = " a  12\n\n3 e\u0301 it's\t表<|im_end|> <|new|> x\r\n"
CONVERSATIONS = [
    (QUESTION, None, True),
    (DIALOGUE, None, True),
    ([*QUESTION, said("assistant", " Five. ", reasoning_content="Count.")], None, False),
    (tool_use({"command": "ls"}), [NESTED_TOOL], True),
]


def load(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def outcome(function, *arguments, refusal, **options):
    try:
        return function(*arguments, **options)
    except refusal:
        return "refused"


def test_every_template_that_trl_ships_gives_the_same_ids(tmp_path):
    reference, compared = load(make_tokenizer(tmp_path)), 0
    for template in sorted(TEMPLATES.glob("*.jinja")):
        renderer = renderer_of(tmp_path, chat_template=template).at(datetime.now())
        reference.chat_template = template.read_text(encoding="utf-8")
        for messages, tools, prompting in CONVERSATIONS:
            options = {"tools": tools, "add_generation_prompt": prompting}
            ours = outcome(renderer.render, messages, refusal=InputError, **options)
            theirs = outcome(reference.apply_chat_template, messages, refusal=Exception, **options)
            if "refused" in (ours, theirs):
                assert ours == theirs, template.name
            else:
                assert renderer.encode(ours) == theirs["input_ids"], template.name
                compared += 1
    assert compared > 500


def test_smollm2_is_read_directly_and_split_as_transformers_splits_it():
    folder = smollm2_folder()
    renderer, reference = renderer_of(folder), load(folder)

    @given(st.text() | st.text(" \n12a.'é"))
    def same_ids(text):
        messages = [said("user", text)]
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert renderer.encode(renderer.render(messages)) == expected

    same_ids()
    assert "reference" not in vars(renderer.files)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen2", {}),
        ("qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("llama", {"additional_special_tokens": ["<|new|>"]}),
        (
            "llama",
            {"added_tokens_decoder": {"2": {"content": "<|im_end|>", "rstrip": True, "special": True}}},
        ),
        ("llama", {"split_special_tokens": True}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "chat_template": "{{ unk_token }}"}),
    ],
)
def test_settings_that_change_the_ids_are_honoured(tmp_path, model_type, settings):
    path = make_tokenizer(tmp_path) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    renderer, messages = renderer_of(tmp_path), [said("user", AWKWARD_TEXT)]
    expected = load(tmp_path).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert renderer.encode(renderer.render(messages)) == expected


def test_a_qwen_tokenizer_is_read_directly(tmp_path):
    (make_tokenizer(tmp_path) / "config.json").write_text('{"model_type": "qwen2"}')
    load(tmp_path).save_pretrained(tmp_path)
    renderer = renderer_of(tmp_path)
    assert renderer.encode(AWKWARD_TEXT) == load(tmp_path).encode(AWKWARD_TEXT, add_special_tokens=False)
    assert "reference" not in vars(renderer.files)
