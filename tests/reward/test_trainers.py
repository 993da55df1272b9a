"""The reward inside verl, run by the Python that its variable names."""

import os

import pytest

from rollmill.reward import verl
from support.exported import exported, right
from support.tiny_model import make_tokenizer

pytestmark = [pytest.mark.opt_in, pytest.mark.slow]

VERL = """
import sys
import pyarrow.parquet as pq
from omegaconf import OmegaConf
from verl.trainer.ppo.reward import get_custom_reward_fn

path, reply = sys.argv[1:]
score = get_custom_reward_fn(
    OmegaConf.create({"reward": {"custom_reward_function": {"path": path, "name": "compute_score"}}})
)
print(sorted(
    score(data_source="sql", solution_str=reply, ground_truth=row["ground_truth"], extra_info={})["score"]
    for row in pq.read_table("results/export/rl/train.parquet")["reward_model"].to_pylist()
))
"""


def test_one_reply_is_right_for_its_own_task_alone(tmp_path):
    python = os.environ.get("ROLLMILL_VERL_PYTHON") or pytest.skip("ROLLMILL_VERL_PYTHON is not set")
    project = exported(tmp_path, make_tokenizer(tmp_path / "model"))[0]
    printed = project.execute([python, "-c", VERL, verl.__file__, right(1)]).stdout
    others = len(project.lines("export/rl/train_prompts.jsonl")) - 1
    assert others and str([0.0] * others + [1.0]) in printed.splitlines()
