"""Each example in examples/modes, checked by the exact prompts that the servers receive."""

import json
import re

import pytest
import yaml

from support.cast import fenced, in_turn, pipeline, spent
from support.project import CHECKOUT, Project, question, served
from support.scripted_server import ScriptedServer

RIGHT, WRONG, BROKEN = "SELECT price FROM item WHERE id = 1", "SELECT name FROM item", "SELECT nope"
QUESTION = "Question: What does item 1 cost?\nExternal knowledge: None"


@pytest.fixture
def example(tmp_path, server):
    def load(name):
        settings = yaml.safe_load((CHECKOUT / f"examples/modes/{name}.yaml").read_text())
        for model in settings["models"].values():
            model["url"] = server.url
        project = Project(tmp_path, train=0, **settings)
        row = question(1) | {
            "db_path": "databases/shop/shop.sqlite",
            "evidence": "",
            "schema_sequence": "SCHEMA",
        }
        (tmp_path / "data").mkdir()
        (tmp_path / "data/questions.json").write_text(json.dumps([row]))
        return project

    return load


def sent(server, model):
    """The user's part of each prompt in the bare qwen format."""
    shape = re.compile(r"<\|im_start\|>user\n(.*)<\|im_end\|>\n<\|im_start\|>assistant\n", re.DOTALL)
    return [shape.fullmatch(request["prompt"])[1] for request in server.requests if request["model"] == model]


def test_unified_validator_and_the_mats_layouts(example, server):
    critique = "<select>Conclude: correct.</select><condition>Conclude: incorrect.</condition>"
    critique += "<join>None</join><order>None</order>"
    server.reply = lambda model, *_: critique if model == "validator" else fenced(RIGHT, "Final SQL query:")
    project = example("unified-validator")
    project.grow()
    feedback = "Execution response:\nOK. Result rows (preview):    price\n0    2.5"
    assert sent(server, "planner") == [f"SCHEMA\n\n{QUESTION}\n\nPlanning:"]
    (validator,), (fixer,) = sent(server, "validator"), sent(server, "fixer")
    assert validator.endswith(
        f"\nDatabase Schema:\nSCHEMA\n\n{QUESTION}\n\nSQL query: {RIGHT}\n\n{feedback}\n\nFeedback:"
    )
    assert fixer.endswith(
        f"\n\ndatabase schema:\nSCHEMA\n\n{QUESTION}\n\nGenerated SQL query: {RIGHT}\n\n{feedback}"
        f"\n\n\n\nValidator critique:\n{critique}\n\nFinal SQL:"
    )
    grade = project.table("round0/train/stages/validator/grades/*").row(0, named=True)
    assert grade["verdict"] == "incorrect"
    assert [section["name"] for section in grade["sections"]] == ["select", "condition", "join", "order"]


@pytest.mark.parametrize(
    ("name", "combinations"),
    [("specialists-paired", ["00", "11"]), ("specialists-crossed", ["00", "01", "10", "11"])],
)
def test_specialists(example, server, name, combinations):
    replies = {
        "validator_sel": ["SELECT. 0", "SELECT. 1"],
        "validator_cond": ["CONDITION. 0", "CONDITION. 1"],
    }
    server.reply = in_turn(lambda model, prompt: replies.get(model, [fenced(RIGHT)]))
    project = example(name)
    project.grow()
    assert sent(server, "validator_sel") == sent(server, "validator_cond")
    wrapped = (
        r"critique:\n<select>\nSELECT. (\d)\n</select>\n\n<condition>\nCONDITION. (\d)\n</condition>\n\nFinal"
    )
    assert (
        sorted("".join(re.search(wrapped, prompt).groups()) for prompt in sent(server, "fixer"))
        == combinations
    )
    assert project.table("round0/train/leaves/*").height == 4 * len(combinations) * 2


def test_no_validator(example, server):
    example("no-validator").grow()
    assert [prompt.partition("critique:\n")[2] for prompt in sent(server, "fixer")] == [
        "No problems were found.\n\nFinal SQL:"
    ] * 4


def test_fixers_are_routed_by_status_and_verdict_never_by_the_gold(example, server):
    def script(model, prompt):
        if model == "validator":  # wrong both ways
            return [f"Conclude: {'correct' if WRONG in prompt else 'incorrect'}."]
        return [fenced(sql) for sql in ((RIGHT, WRONG, BROKEN, BROKEN) if model == "planner" else [RIGHT])]

    server.reply = in_turn(script)
    project = example("routed-fixers")
    project.grow()
    error_fixer, semantic_fixer = sent(server, "fixer")
    assert error_fixer.endswith(
        f"{QUESTION}\n\nFailed SQL:\n{BROKEN}\n\nExecution error:\nno such column: nope\n"
    )
    assert semantic_fixer.endswith(f":\n{RIGHT}\n\nExecution result (incorrect):\n   price\n0    2.5\n")
    leaves = dict(project.table("round0/train/leaves/*").select("path", "reward").rows())
    assert (leaves["0.0.-.0"], leaves["1.0.-.-"], leaves["2.0.0.-"]) == (1, 0, 1)


@pytest.mark.parametrize(("k", "temperatures"), [(4, [0.5, 0.7, 1.0, 0.5]), (2, [0.5, 0.7])])
def test_mixed_temperatures_draw_exactly_k(example, server, k, temperatures):
    project = example("mixed-temperatures")
    project.settings["stages"][0]["k"] = k
    project.grow()
    assert [r["temperature"] for r in sorted(server.requests, key=lambda r: r["seed"])] == temperatures
    assert project.table("round0/train/stages/planner/samples/*")["temperature"].to_list() == temperatures
    assert spent(server) == {"planner": k}


def test_llama3_gets_one_bos_and_its_own_stop_strings(example, server):
    example("llama3-planner").grow()
    planner, fixer = server.requests[0], server.requests[-1]
    assert planner["prompt"] == (
        f"<|begin_of_text|><|start_header_id|>user<|end_header_id|>\nSCHEMA\n\n{QUESTION}\n\nPlanning:<|eot_id|>\n"
        "<|start_header_id|>assistant<|end_header_id|>\n"
    )
    assert planner["add_special_tokens"] is False
    assert "<|eot_id|>" in planner["stop"] and "<|im_end|>" not in planner["stop"]
    assert fixer["stop"] == ["<|im_end|>", "<|endoftext|>"]


def test_ready_prompts_replace_the_block_and_a_miss_is_listed(example, server):
    server.reply = lambda *_: fenced(BROKEN)
    project = example("ready-prompts")
    rows = json.loads((project.folder / "data/questions.json").read_text())
    (project.folder / "data/questions.json").write_text(json.dumps([*rows, rows[0] | question(2)]))
    messages = [{"role": "system", "content": "unused"}, {"role": "user", "content": "READY {{ x }}  \n"}]
    (project.folder / "data/prompts.jsonl").write_text(json.dumps(question(1) | {"messages": messages}))
    project.grow()
    assert sent(server, "planner") == ["READY {{ x }}\n\nPlanning:"]
    assert "tagged sql.\n\nREADY {{ x }}\n\nFailed SQL:\n" in sent(server, "fixer")[0]
    found, missed = project.table("tasks")["excluded"]
    assert found is None and missed.startswith("no_ready_prompt")


@pytest.mark.parametrize("template", ["a {{ db_id }}", "a {{ db_id }}\n", " é\r\n{{ db_id }}\r\n\r\n"])
def test_a_template_file_reaches_the_model_byte_for_byte(example, server, template):
    server.reply = lambda *_: RIGHT
    project = example("mixed-temperatures")
    (project.folder / "own.jinja").write_bytes(template.encode())
    project.settings["stages"][0]["prompt"] = "own.jinja"
    project.grow()
    assert set(sent(server, "planner")) == {template.replace("{{ db_id }}", "shop")}


def test_a_section_that_the_critique_lacks_reads_as_empty(example, server):
    server.reply = lambda model, *_: "<join>Fine.</join>" if model == "validator" else RIGHT
    project = example("unified-validator")
    (project.folder / "own.jinja").write_text(
        "[{{ critique.sections.select }}][{{ validator.sections.join }}]"
    )
    project.settings["stages"][2]["prompt"] = "own.jinja"
    project.grow()
    assert sent(server, "fixer") == ["[][Fine.]"]


def test_a_retry_of_the_same_prompt_draws_new_samples_and_leaves_the_first_try_cached(tmp_path, server):
    first = {"name": "first", "model": "m", "prompt": "planner", "k": 2}
    project = Project(tmp_path, train=1, models={"m": served(server)}, stages=[first])
    project.grow()
    project.settings["stages"] += [first | {"name": "second"}, first | {"name": "third"}]
    project.grow()
    assert spent(server) == {"model": 6}
    assert project.table("round0/train/stages/*/samples/*")["text"].n_unique() == 6


@pytest.mark.parametrize(
    ("pick", "answers"), [("final", ["SELECT 3"] * 2), ("first", ["SELECT 2", "SELECT 1"])]
)
def test_the_old_drivers_choice_of_query(tmp_path, pick, answers):
    reply = (
        "```sql\nSELECT 1\n```\nFinal SQL query:\n```\nSELECT 2\n```\nFinal SQL query:\n```\nSELECT 3\n```"
    )
    with ScriptedServer(lambda *_: reply) as server:
        stages = [{"name": name, "model": "m", "prompt": name} for name in ("planner", "fixer")]
        project = Project(
            tmp_path, train=1, models={"m": served(server)}, stages=stages, grading={"pick": pick}
        )
        project.grow()
    assert [
        project.table(f"round0/train/stages/{s['name']}/grades/*")["answer"][0] for s in stages
    ] == answers


@pytest.mark.parametrize(("preset", "shown"), [("mats", "\n Bad.\n\n\nFinal SQL:"), (None, "\nBad.\n")])
def test_mats_prompts_keep_a_critiques_white_space(tmp_path, preset, shown):
    with ScriptedServer(lambda *_: " Bad.\n") as server:
        project = Project(tmp_path, train=1, preset=preset, **pipeline(server, k=(1, 1, 1)))
        project.grow()
    assert shown in project.table("round0/train/stages/fixer/prompts/*")["text"][0]
