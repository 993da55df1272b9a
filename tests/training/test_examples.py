import pytest

from rollmill.core.config.models import Model
from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError
from rollmill.prompts.renderer import Renderer
from rollmill.training.examples import Encoder, within_length
from support.tiny_model import BOS, CHATML, EOS, make_tokenizer

OPENING = "<|im_start|>user\nHow many?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def renderer_for(tmp_path):
    def make(template=None, **model):
        if template:
            model["chat_template"] = tmp_path / "template.jinja"
            model["chat_template"].write_text(template)
        return Renderer(Model(model="tiny", **model), str(make_tokenizer(tmp_path / "tiny")))

    return make


def row(reply, question="How many?"):
    return {
        "task_id": f"t{len(question)}",
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": reply}],
    }


@pytest.mark.parametrize(
    ("model", "prompt", "ending"),
    [
        ({}, OPENING, EOS),
        ({"template": "{{ bos_token }}" + CHATML}, BOS + OPENING, EOS),
        ({"template": CHATML.replace("assistant\n", "assistant\n<think>\n")}, OPENING + "<think>\n", EOS),
        ({"template": CHATML + "{{ '' if add_generation_prompt else pad_token }}"}, OPENING, EOS),
        ({"template": "{% for m in messages %}{{ m.content }}\n\n{% endfor %}"}, "How many?\n\n", EOS),
        (
            {"chat_format": "llama3"},
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\nHow many?<|eot_id|>\n"
            "<|start_header_id|>assistant<|end_header_id|>\n",
            "<|eot_id|>",
        ),
    ],
    ids=["own", "bos", "thinking", "closes-the-chat", "no-closer", "bare"],
)
@pytest.mark.parametrize("reply", ["SELECT 1", "\n  SELECT 'é' ", ""])
def test_the_sampled_prompt_is_followed_by_the_reply_and_one_ending(
    renderer_for, model, prompt, ending, reply
):
    renderer = renderer_for(**model)
    ids = Encoder(renderer).example(row(reply)).ids
    sampled_from = renderer.encode(prompt)
    assert ids["input_ids"].tolist()[: len(sampled_from)] == sampled_from
    assert renderer.decode(ids["input_ids"]) == prompt + reply + ending
    assert (
        ids["labels"].tolist() == [-100] * len(sampled_from) + ids["input_ids"].tolist()[len(sampled_from) :]
    )


def test_a_long_row_is_kept_whole_refused_or_counted_but_never_cut(renderer_for, capsys):
    short, long = map(Encoder(renderer_for()).example, [row("SELECT 1"), row("SELECT 1", "~" * 1500)])

    def kept(context=8192, reply_room=0, **recipe):
        recipe = Recipe(method="sft", **recipe)
        return within_length("train.p", recipe, [short, long], context=context, reply_room=reply_room)

    assert long.length > 1500
    assert kept() == kept(max_length=long.length) == [short, long]
    with pytest.raises(ConfigError, match=rf"1 of 2 rows .* task t1500.*`max_length: {long.length}`"):
        kept(max_length=1024)
    with pytest.raises(ConfigError, match="shorten them to fit the model"):
        kept(context=1024)
    with pytest.raises(ConfigError, match="with 1 for the reply"):
        kept(max_length=long.length, reply_room=1)
    with pytest.raises(ConfigError, match="2 of 2 rows"):
        kept(max_length=2, overlong="drop")
    assert kept(max_length=1024, overlong="drop") == [short]
    assert "1 of 2 rows are over 1,024 tokens" in capsys.readouterr().err
