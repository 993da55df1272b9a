import importlib.util
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rollmill import TaskRewarder, load_tasks
from rollmill.core.config.environments import Grading
from rollmill.core.errors import InputError
from rollmill.core.task import pack
from rollmill.reward import verl
from support.shop import ENDLESS, make_database

RIGHT, SWAPPED = "```sql\nSELECT id, kind FROM item ORDER BY 2\n```", "SELECT kind, id FROM item"


def score(reward, *completions, task="results"):
    return reward(prompts=[""] * len(completions), completions=completions, task_id=[task] * len(completions))


def test_text_and_chat_completions(prepared):
    reward = TaskRewarder(load_tasks(prepared(rule="bird"), "train"))
    chats = [
        [{"role": "assistant", "content": RIGHT}],
        [{"role": "assistant", "content": [{"type": "text", "text": RIGHT}]}],
        [{"role": "assistant", "content": SWAPPED}, {"role": "tool", "content": RIGHT}],
        [{"role": "assistant", "content": None, "tool_calls": []}],
        [],
    ]
    assert score(reward, RIGHT, SWAPPED, "No idea.", *chats) == [1.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0]
    assert reward(completions=[], task_id=[], trainer_state=None, family=[]) == []
    assert reward.__name__


def test_a_right_reply_that_did_not_end_earns_nothing(prepared):
    tasks = load_tasks(prepared())
    reward, unfinished = TaskRewarder(tasks), f"{RIGHT}\n<think>But wait"
    batch = {"completions": [RIGHT, RIGHT, unfinished], "task_id": ["results"] * 3}
    assert reward(**batch, finish_reason=["stop", "length", "stop"]) == [1, 0, 0]
    assert verl.compute_score("any", unfinished, pack(tasks[0])) == {"score": 0, "acc": 1, "executed": 1}
    with pytest.raises(InputError, match="one reason for each of 3"):
        reward(**batch, finish_reason="stop")


def test_each_task_keeps_its_runs_rule_and_limits(prepared):
    tasks = load_tasks(prepared("a", rule="spider", timeout_s=0.1)) + load_tasks(prepared("b", rule="bird"))
    batch = {"completions": [SWAPPED, SWAPPED, ENDLESS], "task_id": ["a", "b", "a"]}
    assert TaskRewarder(tasks)(**batch) == [1, 0, 0]
    assert TaskRewarder(tasks, grading={"rule": "soft_f1"})(**batch) == [1, 1, 0]


def test_threads_forks_and_pickles_after_first_use(prepared):
    reward = TaskRewarder(load_tasks(prepared()), jobs=2)
    fresh = [(f"SELECT id + {n} - {n}, kind FROM item", f"SELECT {n}") for n in range(18)]
    assert score(reward, RIGHT) == score(pickle.loads(pickle.dumps(reward)), RIGHT) == [1]
    with multiprocessing.get_context("fork").Pool(2) as forks, ThreadPoolExecutor(4) as threads:
        forked = forks.starmap_async(reward, [(None, pair, ["results"] * 2) for pair in fresh[:8]])
        assert list(threads.map(lambda pair: score(reward, *pair), fresh[8:16])) == [[1, 0]] * 8
        assert forked.get(60) == [[1, 0]] * 8
    assert score(reward, *fresh[17]) == [1, 0]


def test_whatever_is_not_the_models_fault_raises(prepared):
    output = prepared()
    reward = TaskRewarder(load_tasks(output))
    for task in ("held-out", "broken"):
        with pytest.raises(InputError, match=f"Unknown task '{task}'"):
            score(reward, RIGHT, task=task)
    with pytest.raises(InputError, match="task_id column"):
        reward(prompts=[""], completions=[RIGHT])
    with pytest.raises(InputError, match="2 completions but 1 task ids"):
        reward(completions=[RIGHT, RIGHT], task_id=["results"])
    with pytest.raises(InputError, match="text or a list of messages"):
        score(reward, [101, 102])
    make_database(output / "shop.sqlite", "DROP TABLE item; VACUUM")
    with pytest.raises(InputError, match=r"gold query .* no such table: item"):
        score(reward, RIGHT)
    (output / "shop.sqlite").unlink()
    with pytest.raises(InputError, match="does not exist"):
        score(reward, "No idea.")


def test_loading_names_what_is_wrong(prepared, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'train'"):
        load_tasks(prepared(), "trian")
    with pytest.raises(InputError, match="Run the workflow first"):
        load_tasks(tmp_path / "elsewhere", "train")
    (task,) = load_tasks(tmp_path / "results")
    with pytest.raises(InputError, match="graded differently"):
        TaskRewarder([task, replace(task, gold_sql="SELECT 2")])


def test_the_reward_loads_without_the_heavy_libraries(prepared):
    script = (
        "import sys, rollmill\n"
        f"reward = rollmill.TaskRewarder(rollmill.load_tasks({str(prepared())!r}, 'train'))\n"
        f"print(reward(completions=[{RIGHT!r}], task_id=['results']))\n"
        "print({'snakemake', 'torch', 'transformers'} & set(sys.modules))"
    )
    ran = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("[1.0]\nset()\n", "")


def test_compute_score_needs_only_its_file_and_the_ground_truth(prepared):
    output = prepared()
    truth = pack(replace(load_tasks(output)[0], grading=Grading(rule="spider").model_dump_json()))
    (output / "tasks.parquet").unlink()
    specification = importlib.util.spec_from_file_location("custom_module", verl.__file__)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)

    def call(reply):
        return module.compute_score(data_source="any", solution_str=reply, ground_truth=truth, extra_info={})

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(call, [SWAPPED, "SELECT 1", ""])) == [
            {"score": 1, "acc": 1, "executed": 1},
            {"score": 0, "acc": 0, "executed": 1},
            {"score": 0, "acc": 0, "executed": 0},
        ]
    with pytest.raises(InputError, match="not from rollmill"):
        module.compute_score("gsm8k", "42", "42")
