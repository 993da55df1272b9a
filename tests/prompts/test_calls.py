"""A call is read whole and by its tool's types, or it is a mistake, under every real chat template."""

import asyncio
import itertools
import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError
from rollmill.core.generation import Completion
from rollmill.environments.base import Session
from rollmill.environments.toolbox import Toolbox, specs_of
from rollmill.exports.tokens import packed_pair
from rollmill.prompts.calls import EXAMPLE, CallReader
from rollmill.prompts.conversation import check_tool_calls, messages_of, reader_for, was_misread
from rollmill.prompts.replies import open_thought, parse_reply
from rollmill.prompts.tools import tool_names
from rollmill.rollout.episode import Transcript, play
from rollmill.store.legacy import ends_a_turn_twice
from support.chats import TEMPLATES, renderer_of, said
from support.tiny_model import make_tokenizer

CASES = [json.loads(line) for line in Path(__file__).with_name("tool_calls.jsonl").read_text().splitlines()]
# What SmolLM3-3B wrote in examples/tools, with thinking on and off. The readings are model-labelled.
SAMPLED = [
    json.loads(line) for line in Path(__file__).with_name("smollm3_calls.jsonl").read_text().splitlines()
]
SOURCES = {path.stem: path.read_text() for path in TEMPLATES.glob("*.jinja") if "_training" not in path.stem}
WITH_TOOLS = sorted(name for name, source in SOURCES.items() if re.search(r"(if|in|and) tools\b", source))
WITH_TOOLS.remove("diffusion_gemma")  # which no engine here can sample
# These show tools, and neither write a call nor say how to.
UNREADABLE = ["lfm2", "lfm2_v3"]
SOURCES |= {
    # DeepSeek V3's own templates show no tools, so its users bring one that does.
    name: "{{ tools | tojson }}" + (TEMPLATES / f"{name}_training.jinja").read_text()
    for name in ("deepseekv3_v4", "deepseekv3_v5")
}
SOURCES["calls_in_text"] = (  # as in SmolLM3's
    "{{ tools }} Call one with <tool_call>\n{...}\n</tool_call>"
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ASKED = [said("user", "Tend the garden.")]


def save_note(path: str, body: str = "") -> str:
    """Saves a note."""
    return "GOT " + json.dumps({"path": path, "body": body})


def find_plants(name: str, bed: str | None = None, most: int | None = None, colours: list[str] | None = None):
    """Finds plants."""
    return "GOT " + json.dumps({"name": name, "bed": bed, "most": most, "colours": colours})


def water(beds: str | list[str] = "all") -> str:
    """Waters one bed or several."""
    return "GOT " + json.dumps({"beds": beds})


TOOLS = [save_note, find_plants, water]


@pytest.fixture(scope="module")
def specs():
    return specs_of(TOOLS)


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    """One tokenizer holds every family's marks as tokens."""
    folder = make_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    marks = r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|</?(?:tool_call|assistant|function_calls)>|\[/?[A-Z_]{4,}\]"
    tokenizer.add_special_tokens(sorted({"<|eom_id|>", *re.findall(marks, "".join(SOURCES.values()))}))
    tokenizer.save(str(folder / "tokenizer.json"))

    def renderer(name, **settings):
        (folder / f"{name}.jinja").write_text(SOURCES[name])
        return renderer_of(folder, chat_template=folder / f"{name}.jinja", **settings)

    return renderer


class Player:
    """An engine that says each text, and then its end token."""

    def __init__(self, renderer, replies):
        self._renderer, self._replies, self.prompts = renderer, iter(replies), []

    async def complete(self, request):
        self.prompts.append(self._renderer.decode(request.prompt))
        text, end = next(self._replies)
        return [Completion(text=text, finish_reason="stop", token_ids=self._renderer.encode(text + end))]


def played(renderer, specs, replies):
    stage = Stage(name="agent", model="m", prompt="p", max_turns=len(replies))
    transcript, player = Transcript(renderer, ASKED, specs), Player(renderer, replies)
    ending = asyncio.run(
        play(transcript, stage, stage.sampling(0), 0, player, Session(), Toolbox(TOOLS, "t", 10))
    )
    return transcript.episode(ending, None), player.prompts


def got(episode):
    """What each tool received, or the mistake."""
    told = (turn for turn in episode.turns if turn.role != "assistant")
    return [
        turn.mistake or json.loads(turn.content.replace("< /", "</").removeprefix("GOT ")) for turn in told
    ]


def calling(*calls, prose=""):
    made = [
        {"id": f"00000000{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    return said("assistant", prose, tool_calls=made)


def spoken(renderer, specs, message):
    """The text and the end token, as a model that follows its template writes them."""
    thought = {"reasoning_content": "Hm."} if open_thought(renderer.render(ASKED, specs)) else {}
    whole = renderer.continuation(ASKED, [message | thought], specs)
    if not renderer.reply_ending:
        return whole, "<|observation|>" if "tool_calls" in message else "<|user|>"
    return re.fullmatch(r"(?s)(.*)(<[^<>]+>)", whole).groups()


@pytest.mark.parametrize("name", [*WITH_TOOLS, "deepseekv3_v4", "deepseekv3_v5"])
def test_every_template_plays_an_episode_and_exports_it(renderers, specs, name):
    renderer = renderers(name)
    if name in UNREADABLE:
        with pytest.raises(ConfigError, match="does not show how"):
            check_tool_calls("models.m", renderer)
        return
    check_tool_calls("models.m", renderer)
    note = {"path": "1.50", "body": "  a <think>b</think> {c}, <parameter>d</parameter> e\n\n"}
    plants = {"name": "sage", "bed": None, "most": 2, "colours": ["blue", "é"]}
    script = [calling(("save_note", note)), calling(("find_plants", plants)), calling(("water", {}))]
    replies = [spoken(renderer, specs, each) for each in [*script, said("assistant", "All done.")]]
    episode, prompts = played(renderer, specs, replies)
    assert (got(episode), episode.stop_reason) == ([note, plants, {"beds": "all"}], "submitted")

    opened_by = open_thought(prompts[0])
    turns = messages_of(episode.turns, renderer, opened_by, with_tools=True)
    assert not was_misread(episode.turns, opened_by, reader_for(renderer, tool_names(specs)))
    # A model's tokens are kept, also where a template would later frame its turn otherwise.
    ends = r"<\|im_end\|>|<turn\|>|<think>\s*</think>|\s"
    assert re.sub(ends, "", prompts[-1]) == re.sub(ends, "", renderer.render([*ASKED, *turns[:-1]], specs))
    row = {"prompt": ASKED, "chosen_turns": turns, "rejected_turns": turns[-1:], "tools": specs}
    packed = packed_pair(renderer, row)
    learned = renderer.decode(
        list(itertools.compress(packed["chosen_input_ids"], packed["chosen_loss_mask"]))
    )
    assert learned == "".join(itertools.chain(*replies))


def test_a_thought_that_only_later_prompts_open(renderers, specs):
    renderer = renderers("gemma4_v10", chat_template_kwargs={"enable_thinking": True})
    call = "\n<channel|><|tool_call>call:water{}<tool_call|>"
    replies = [(f"<|channel>thought\nHm.{call}", "<|tool_response>"), (f"More.{call}", "<|tool_response>")]
    episode, _ = played(renderer, specs, [*replies, ("Enough.\n<channel|>Done.", "<turn|>")])
    turns = messages_of(episode.turns, renderer, "", with_tools=True)
    assert [turn["reasoning_content"] for turn in turns[::2]] == ["Hm.", "More.", "Enough."]
    packed = packed_pair(
        renderer, {"prompt": ASKED, "chosen_turns": turns, "rejected_turns": turns, "tools": specs}
    )
    (segment,) = episode.segments
    assert (packed["chosen_input_ids"], packed["chosen_loss_mask"]) == (segment.token_ids, segment.loss_mask)


def test_several_calls_and_what_was_said_before_them(renderers, specs):
    for name in ("qwen3_coder", "glm5", "gemma4_v5", "mistral_large_4", "deepseekv4_1_flash", "lfm2_v2"):
        renderer, asked = renderers(name), [("water", {"beds": "east"}), ("water", {"beds": ["a"]})]
        text, end = spoken(renderer, specs, calling(*asked))
        thought, closer, calls = text.rpartition("</think>")
        episode, prompts = played(renderer, specs, [(f"{thought}{closer}Both.{calls}", end), ("Done", end)])
        assert got(episode)[:2] == [given for _, given in asked], name
        again = renderer.render(
            [*ASKED, *messages_of(episode.turns[:3], renderer, "", with_tools=True)], specs
        )
        assert again.index("Both.") < again.index("east") and prompts[1].endswith(again[-20:]), name


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reported_calls(renderers, specs, case):
    (result,) = got(played(renderers(case["template"]), specs, [(case["reply"], "")])[0])
    if case["name"] in ("dropped-closer", "call-in-open-thought", "built-in-tool"):
        assert result in ("broken_call", "unknown_tool")
    else:
        assert result.items() >= case["expected_arguments"].items()


@pytest.mark.parametrize("case", SAMPLED, ids=lambda case: case["case"])
def test_calls_that_a_model_really_wrote(renderers, case):
    reply = parse_reply(case["reply"], "", reader_for(renderers("calls_in_text"), ["price", "multiply"]))
    assert reply.tries_a_call == case["tries_a_call"]
    assert [[call.name, call.arguments] for call in reply.tool_calls] == case["calls"]


EAST, BROKEN = [{"beds": "east"}], ["broken_call"]
CALL = '{"name": "water", "arguments": {"beds": "east"}}'
GLM = "<tool_call>save_note<arg_key>path</arg_key><arg_value>a</arg_value>"
XML = "<function=save_note>\n<parameter=path>\na\n</parameter>\n"


@pytest.mark.parametrize(
    ("template", "reply", "results"),
    [
        ("qwen2_5", f"I will water it.\n```json\n{CALL}\n```\nThat should do.", EAST),
        ("qwen2_5", f"```xml\n<tools>\n{CALL}\n</tools>\n```", EAST),
        ("qwen2_5", f"```json\n[{CALL}, {CALL}]\n```\n```json\n{CALL}\n```", EAST * 3),
        ("qwen2_5", f"{CALL}\n</tool_call>", EAST),
        ("qwen2_5", f"`{CALL}`", EAST),
        ("qwen2_5", f'{{"type": "function", "function": {CALL}}}', EAST),
        ("qwen2_5", "<tool_call>{'arguments': {'beds': 'east'}, 'name': 'water'}</tool_call>", EAST),
        ("qwen2_5", '```python\nwater(beds="east")\n```', EAST),
        ("qwen2_5", CALL.replace("water", "hose"), ["unknown_tool"]),
        ("qwen2_5", f"<tool_call>{CALL.replace('east', '[1]')}", [{"beds": "[1]"}]),
        ("qwen2_5", '<tool_call>{"name": "water", "beds": "east"}</tool_call>', BROKEN),
        ("qwen2_5", '<tool_call>{"name": "water", "arguments": {}}, "beds": "east"}</tool_call>', BROKEN),
        ("qwen2_5", CALL.replace('"east"', '"east", "beds": "west"'), BROKEN),
        ("qwen2_5", f"<tool_call>{CALL}</tool_call><tool_call>{CALL[:-1]}</tool_call>", BROKEN),
        ("qwen2_5", f"So:\n```json\n{CALL[:-1]}\n```", BROKEN),
        ("qwen2_5", f"<think>{CALL}</think>", BROKEN),
        ("qwen2_5", "<|tool_call_start|>[hose(east)]", BROKEN),
        ("qwen2_5", CALL.replace('"east"', "[" * 990 + "]" * 990), BROKEN),
        ("qwen2_5", CALL.replace("east", "\\ud800"), BROKEN),
        ("qwen2_5", f"<think>{CALL}</think>Done.", []),
        ("qwen2_5", f"<tool_call>{CALL}</tool_call></think><tool_call>{CALL}</tool_call>", EAST),
        ("qwen2_5", f"I sent `{CALL}` in a `<tool_call>`, and it is done.", []),
        ("qwen2_5", '```json\n{"name": "Ada", "uses": "water"}\n```', []),
        ("qwen2_5", '{"arguments": ["cheap", "fast"], "verdict": "yes"}', []),
        ("qwen2_5", '```json\n{"name": "web", "image": "nginx", "args": {"port": 80}}\n```', []),
        ("qwen2_5", '{"name": "Llama", "parameters": "8B"}', []),
        ("qwen2_5", '{"op": "water", "args": [1, 2]}', []),
        ("qwen2_5", f"```python\ncalls = [{CALL}]\nsend({CALL})\nre.sub(r'<tool_call>', '', s)\n```", []),
        ("qwen2_5", "water() found the beds wet.", []),
        ("qwen2_5", '`water(beds="east")` says so.\nAnswer: wet', []),
        ("qwen2_5", 'water(beds="east") water(beds="east")', EAST * 2),
        ("qwen2_5", f"I will send:\n```json\n{CALL}\n```\n<tool_call>{CALL}</tool_call>", EAST),
        ("qwen2_5", f"{CALL}</tool_call><tool_call>{CALL}</tool_call>", BROKEN),
        ("qwen2_5", '{"tool": "water", "args": {"beds": "east"}}', BROKEN),
        ("qwen2_5", '{"type": "function", "name": "hose", "parameters": {}}', ["unknown_tool"]),
        ("qwen2_5", '<tool_call>{"name": "water", "arguments": null}</tool_call>', [{"beds": "all"}]),
        ("qwen3_coder", f"{XML}<parameter=body>\nb\n</function><function=water>\n</function>", BROKEN),
        ("qwen3_coder", f"{XML}<parameter body>\nb\n</parameter>\n</function>", BROKEN),
        ("qwen3_coder", f"{XML}</function>\n<parameter=body>\nb\n</parameter>", BROKEN),
        ("qwen3_coder", "<function=save_note></function>", ["bad_arguments"]),
        ("glm4moe", f"{GLM}<arg_key>body</arg_key>b</arg_value></tool_call>", BROKEN),
        ("glm4moe", f"{GLM}<arg_value>b</arg_value></tool_call>", BROKEN),
        ("gemma4_v5", '<|tool_call>call:water{beds:<|"|>east}<tool_call|>', BROKEN),
        ("mistral_large_4", '[TOOL_CALLS]water{"beds": "east"}', BROKEN),
        ("mistral_large_4", "[THINK][TOOL_CALLS]water[ARGS]{}", BROKEN),
        ("olmo3_instruct", '<function_calls>water("east")</function_calls>', BROKEN),
        ("calls_in_text", f"<think>Hm.</think>\n<tool_call>\n{CALL}\n</tool_call>", EAST),
    ],
)  # fmt: skip
def test_unusual_and_damaged_calls(renderers, specs, template, reply, results):
    assert got(played(renderers(template), specs, [(reply, "")])[0]) == results


def test_a_list_of_objects_after_one_mark():
    """As Mistral's models wrote before they had [ARGS]."""
    reader = CallReader(f"[TOOL_CALLS] [{json.dumps(asdict(EXAMPLE) | {'id': 'abcdefghi'})}]</s>", ("water",))
    reply = parse_reply(f"Both.[TOOL_CALLS][{CALL}, {CALL.replace('water', 'hose')}]", "", reader)
    assert (reply.prose, [call.name for call in reply.tool_calls]) == ("Both.", ["water", "hose"])


def test_a_template_that_prints_only_text_keeps_the_call_in_it(renderers, specs):
    check_tool_calls("models.m", renderer := renderers("calls_in_text"))
    text = f"<think>Hm.</think>\n<tool_call>\n{CALL}\n</tool_call>"
    episode, prompts = played(renderer, specs, [(text, "<|im_end|>"), ("Done", "<|im_end|>")])
    turns = messages_of(episode.turns, renderer, "", with_tools=True)
    assert turns[0] == said("assistant", text) and len(episode.segments) == 1
    assert prompts[1] == renderer.render([*ASKED, *turns[:2]], specs)


@pytest.mark.parametrize(
    ("template", "text", "end", "seen"),
    [
        ("llama3_1", f"<|python_tag|>{CALL}", "<|eom_id|>", "}}<|eom_id|><|start_header_id|>ipython"),
        ("llama3_1", "<|python_tag|>what", "<|eom_id|>", "what<|eom_id|><|start_header_id|>user"),
        ("llama3_1", CALL, "", "}}<|eot_id|><|start_header_id|>ipython"),
        ("glm5_1", "</think><tool_call>water</tool_call>", "<|user|>", "</tool_call><|observation|><tool_"),
    ],
)
def test_a_turn_has_one_end_token(renderers, specs, template, text, end, seen):
    assert seen in played(renderers(template), specs, [(text, end), ("</think>Done", "")])[1][1]


def test_a_stored_episode_with_two_end_tokens_is_known(renderers, specs):
    renderer = renderers("llama3_1")
    episode, _ = played(renderer, specs, [(f"<|python_tag|>{CALL}", "<|eom_id|>"), ("Done", "<|eot_id|>")])
    assert not ends_a_turn_twice(episode, renderer.decode)
    (segment,) = episode.segments
    segment.token_ids[segment.loss_mask.index(0, segment.loss_mask.index(1))] = renderer.encode("<|eot_id|>")[
        0
    ]
    assert ends_a_turn_twice(episode, renderer.decode)


@pytest.mark.parametrize(
    "unit", ['{"name": "water", ', "[", "```", "<a> ", "to=a", f"{XML}</think>", f"<tool_call>{CALL}", "'"]
)
def test_a_long_degenerate_reply_is_read(renderers, unit):
    reader = reader_for(renderers("glm5"), ["water"])
    assert len(parse_reply(unit * 3_000, "", reader).tool_calls) == 3_000 * (CALL in unit)
