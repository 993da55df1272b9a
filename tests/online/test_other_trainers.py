"""The adapters inside verl's and the Tinker cookbook's classes, run by the Python that a variable names."""

import json
import os

import pytest

from support.manual import blocks
from support.project import CHECKOUT
from support.roles import SCRIPTS, Scripted

pytestmark = [pytest.mark.opt_in, pytest.mark.slow]

OPENING = f"""
import asyncio, json, pickle, sys
from pathlib import Path
sys.path.insert(0, {str(CHECKOUT / "tests")!r})
from rollmill import Online
from support.roles import SCRIPTS, Scripted

role = sys.argv[1]
scripted = Scripted(Path("tiny"), *SCRIPTS[role])
"""
VERL = """
import numpy as np, verl
from hydra import compose, initialize_config_dir
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.protocol import DataProto
from verl.utils import hf_tokenizer
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput

class Server:
    async def generate(self, request_id, *, prompt_ids, sampling_params, **_):
        assert sampling_params["max_tokens"] == 90
        ids, logprobs = await scripted(prompt_ids, None)
        return TokenOutput(token_ids=ids, log_probs=logprobs)

async def main():
    Online("config.yaml", role).write_for_verl("tasks.parquet")
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        own = ["actor_rollout_ref.model.path=tiny", "actor_rollout_ref.rollout.name=vllm"]
        own += ["+actor_rollout_ref.model.override_config.attn_implementation=sdpa"]
        config = compose("ppo_trainer", [*sys.argv[2:], *own])
    rows = RLHFDataset(config.data.train_files, hf_tokenizer("tiny"), config.data)
    batch = DataProto.from_single_dict(collate_fn([rows[0]]))
    batch.non_tensor_batch["uid"] = np.array(["one"], dtype=object)
    made = (whole := await AgentLoopWorker(config, Server()).generate_sequences(batch.repeat(2))).batch
    assert made["prompts"][0].tolist() == made["prompts"][1].tolist()
    for name in ("min_global_steps", "max_global_steps"):  # which this server, like a skipped task, omits
        np.array(whole.non_tensor_batch[name], dtype=int)
    print(json.dumps(sorted(
        (float(row["rm_scores"].sum()), row["responses"][row["response_mask"] > 0].tolist()) for row in made
    )))

asyncio.run(main())
"""
TINKER = """
from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
from tinker_cookbook.rl.data_processing import assemble_training_data, compute_advantages
from tinker_cookbook.rl.rollouts import do_group_rollout
from rollmill.online.tinker import DatasetBuilder

class Policy(TokenCompleter):
    async def __call__(self, model_input, stop, *, max_tokens=None):
        assert (stop, max_tokens) == (scripted.spell(""), 90)
        return TokensWithLogprobs(*await scripted(model_input.to_ints(), None))

async def main():
    dataset, _ = await DatasetBuilder(experiment="config.yaml", stage=role, group_size=2)()
    (loop,) = dataset.get_batch(0)
    groups = [await do_group_rollout(pickle.loads(pickle.dumps(loop)), Policy())]
    learnt = []
    for datum in assemble_training_data(groups, compute_advantages(groups))[0]:
        ids, advantages = (datum.loss_fn_inputs[name].to_torch() for name in ("target_tokens", "advantages"))
        learnt.append((0.5 + float(advantages[-1]), ids[advantages != 0].tolist()))
    print(json.dumps(sorted(learnt)))

asyncio.run(main())
"""


@pytest.mark.parametrize("role", ["explorer", "validator"])
@pytest.mark.parametrize("trainer", ["VERL", "TINKER"])
def test_the_trainers_batch_holds_the_sampled_ids_and_their_rewards(project, trainer, role):
    variable = f"ROLLMILL_{trainer}_PYTHON"
    python = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
    (made := project(role)).write_config().rename("config.yaml")
    (loop,) = (block for block in blocks("docs/online.md", "yaml") if "_target_" in block)
    (made.folder / "loop.yaml").write_text(loop.replace("validator", role))
    script, (settings,) = VERL if trainer == "VERL" else TINKER, blocks("docs/online.md", "text")
    printed = made.execute([python, "-c", OPENING + script, role, *settings.split()]).stdout
    spell = Scripted(made.folder / "tiny", []).spell
    good, bad = ([token for reply in replies for token in spell(reply)] for replies in SCRIPTS[role])
    assert json.dumps([(0.0, bad), (1.0, good)]) in printed.splitlines()
