"""The reward inside verl and the Tinker cookbook, each run by the Python that its variable names."""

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
TINKER = """
import asyncio, pickle, sys
from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
from tinker_cookbook.rl.rollouts import do_single_rollout
from tinker_cookbook.tokenizer_utils import get_tokenizer

sys.path.insert(0, sys.argv[1])
from tinker_env import SqlDatasetBuilder

class OneReply(TokenCompleter):
    async def __call__(self, model_input, stop, **_):
        assert "cost?" in get_tokenizer("./model").decode(model_input.to_ints())
        tokens = get_tokenizer("./model").encode(sys.argv[2] + "<|im_end|>", add_special_tokens=False)
        return TokensWithLogprobs(tokens=tokens, maybe_logprobs=[0.0] * len(tokens))

async def main():
    build = SqlDatasetBuilder(
        output="results", model_name="./model", renderer_name="qwen3_instruct", batch_size=2, group_size=1
    )
    rewards, (dataset, _) = [], await build()
    for index in range(len(dataset)):
        for group in dataset.get_batch(index):
            for env in await pickle.loads(pickle.dumps(group)).make_envs():
                rewards += [step.reward for step in (await do_single_rollout(OneReply(), env)).transitions]
    print(sorted(rewards))

asyncio.run(main())
"""


@pytest.mark.parametrize("trainer", ["VERL", "TINKER"])
def test_one_reply_is_right_for_its_own_task_alone(tmp_path, request, trainer):
    variable = f"ROLLMILL_{trainer}_PYTHON"
    python = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
    project = exported(tmp_path, make_tokenizer(tmp_path / "model"))[0]
    script = [VERL, verl.__file__] if trainer == "VERL" else [TINKER, request.config.rootpath / "examples"]
    printed = project.execute([python, "-c", *script, right(1)]).stdout
    others = len(project.lines("export/rl/train_prompts.jsonl")) - 1
    assert others and str([0.0] * others + [1.0]) in printed.splitlines()
