"""A run under a real chat template that opens the reasoning itself."""

import pyarrow.parquet as pq
import pytest

from rollmill import TaskRewarder, load_tasks
from rollmill.reward.verl import compute_score
from support.cast import fenced
from support.chats import said, with_template
from support.exported import item_in, right
from support.project import Project, served
from support.scripted_server import Reply, ScriptedServer


def thinker(model, prompt, seed):
    """The right query is in every plan's reasoning, and only half of them get past it."""
    if model == "validator":
        return "A private doubt. Conclude: incorrect.\n</think>\n\nFine. Conclude: correct."
    query = fenced(right(item_in(prompt)))
    return Reply(f"Perhaps\n{query}\nbut", "length") if seed % 2 else f"Perhaps {seed}.\n</think>\n\n{query}"


def thinking_project(folder, server, tokenizer, stages):
    models = {
        stage["model"]: served(server, stage["model"], model=tokenizer, chat_format=None) for stage in stages
    }
    return Project(folder, train=1, dev=1, models=models, stages=stages)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    tokenizer = with_template(folder / "tokenizer", "deepseek_r1_distill")
    (folder / "curious.jinja").write_text(
        "{{ question }} Said: {{ critique }} Mused: {{ critique.reasoning }}"
    )
    stages = [
        {"name": "planner", "model": "planner", "prompt": "planner", "k": 2, "max_tokens": 900},
        {"name": "validator", "model": "validator", "prompt": "validator", "output": "critique"},
        {"name": "fixer", "model": "planner", "prompt": "fixer"},
        {"name": "again", "model": "validator", "prompt": "validator", "output": "critique"},
        {"name": "curious", "model": "planner", "prompt": "curious.jinja"},
    ]
    with ScriptedServer(thinker, tokenizer=tokenizer) as server:
        project = thinking_project(folder, server, tokenizer, stages)
        project.settings["pairs"] = [{"name": "plans", "stage": "planner"}]
        project.grow("all")
    return project


def test_a_query_in_an_unfinished_thought_earns_nothing_and_exports_keep_the_whole_reply(run):
    grades = run.table("round0/train/stages/planner/grades/*").sort("reward")
    assert grades.select("status", "flags").rows() == [("no_sql", ["unfinished_thought"]), ("ok", [])]
    (pair,) = run.lines("export/round0/pairs/plans.jsonl")
    assert pair["chosen"][0]["content"].startswith("Perhaps") and pair["rejected"][0]["content"].endswith(
        "but"
    )


def test_later_stages_see_reasoning_only_by_asking(run):
    assert set(run.table("round0/train/stages/validator/grades/*")["verdict"]) == {"correct"}
    for text in run.table("round0/train/stages/fixer/prompts/*")["text"]:
        assert "Fine." in text and "private" not in text
    for text in run.table("round0/train/stages/curious/prompts/*")["text"]:
        assert "Said: Fine. Conclude: correct. Mused: A private doubt." in text


def test_the_summary_names_max_tokens(run):
    note = run.summary()["notes"][0]
    assert note.startswith("2 of 4 replies of 'planner'") and "`max_tokens`, which is 900" in note


def test_both_trainers_rewards_know_that_the_prompt_opened_the_thought(run):
    (task,) = load_tasks(run.results)
    mused, answered = right(1), f"Hm.</think>{right(1)}"
    completions = [
        mused,
        answered,
        [said("assistant", mused)],
        [said("assistant", mused, reasoning_content="")],
    ]
    reward = TaskRewarder([task])
    assert reward(completions=completions, task_id=[task.task_id] * 4) == [0, 1, 0, 1]
    prompts = ["?", "<|im_start|>assistant\n<think>\n\n</think>\n\n"]
    assert reward(prompts, [mused] * 2, [task.task_id] * 2) == [0, 1]
    (row,) = pq.read_table(run.results / "export/rl/train.parquet").to_pylist()
    scores = [
        compute_score("", text, row["reward_model"]["ground_truth"])["score"] for text in completions[:2]
    ]
    assert scores == [0, 1]


def test_verl_validates_on_held_out_tasks(run):
    (row,) = pq.read_table(run.results / "rl_validation.parquet").to_pylist()
    assert row["extra_info"]["split"] == "dev"
    assert compute_score("", f"</think>{right(5)}", row["reward_model"]["ground_truth"])["score"] == 1


@pytest.mark.parametrize(
    ("template", "opener", "closer"),
    [
        ("qwen3_5_think", "", "</think>"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_an_agent_does_not_run_what_it_only_mused_about(tmp_path, template, opener, closer):
    tokenizer = with_template(tmp_path / "tokenizer", template)

    def agent(model, prompt, seed):
        if "No query found" not in prompt:
            return f"{opener}Perhaps\n{fenced('SELECT 0')}"
        return f"{opener}Perhaps <answer>SELECT 0</answer>.{closer}<answer>{right(item_in(prompt))}</answer>"

    with ScriptedServer(agent, tokenizer=tokenizer) as server:
        stages = [{"name": "agent", "model": "m", "prompt": "sql-agent", "max_turns": 3}]
        project = thinking_project(tmp_path, server, tokenizer, stages)
        project.grow()
    (turns,) = project.table("round0/train/stages/agent/samples/*")["turns"].to_list()
    assert [turn["action"] for turn in turns] == [None, None, right(1)]
