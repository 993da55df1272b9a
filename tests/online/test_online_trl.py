"""Real GRPO steps in TRL, on a tiny model that knows a good and a bad way to play each role."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest

from rollmill import Online
from rollmill.core.errors import InfrastructureError, InputError
from support.chats import renderer_of
from support.project import question
from support.repositories import needs_bubblewrap
from support.roles import HELPFUL, OBSERVED, SCRIPTS, Scripted, teach_both_ways

pytestmark = pytest.mark.slow

ROLES = [pytest.param(role, marks=[needs_bubblewrap] * (role == "agent")) for role in SCRIPTS]
KILLED_RUN = """
import os, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook
from rollmill.core.config import load_config
from rollmill.core.plan import Round
from rollmill.training.job import train_stage

steps = iter(range(3))
register_optimizer_step_pre_hook(
    lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps, None) is None else None
)
train_stage(load_config("experiment.yaml"), Round(1), "validator", threads=1)
"""


def trainer_for(made, online, **more):
    from trl import GRPOConfig, GRPOTrainer

    settings = {
        "num_generations": 8,
        "per_device_train_batch_size": 8,
        "max_steps": 2,
        "learning_rate": 1e-3,
        "temperature": 0.5,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return GRPOTrainer(
        str(made.folder / "tiny"), args=GRPOConfig("trained", **settings | more), **online.for_trl()
    )


def watch(trainer):
    """What the model generated, and for each row of the loss its ids, advantage and places with a slope."""
    generated, learnt = [], []
    generate, score, loss = (
        trainer.model.generate,
        trainer._get_per_token_logps_and_entropies,
        trainer.compute_loss,
    )

    def noting_generate(**given):
        whole = generate(**given)
        generated.extend(whole[:, given["input_ids"].shape[1] :].tolist())
        return whole

    def noting_loss(model, inputs, **more):
        def noting_score(model, ids, attended, kept, **more):
            logps, *others = score(model, ids, attended, kept, **more)
            rows = ids[:, -kept:].tolist(), inputs["advantages"].tolist()
            logps.register_hook(lambda slope: learnt.extend(zip(*rows, (slope != 0).tolist(), strict=True)))
            return logps, *others

        trainer._get_per_token_logps_and_entropies = noting_score
        return loss(model, inputs, **more)

    trainer.model.generate, trainer.compute_loss = noting_generate, noting_loss
    return generated, learnt


@pytest.mark.parametrize("role", ROLES)
def test_only_sampled_ids_reach_the_loss(project, role):
    teach_both_ways(made := project(role), role)
    with Online(made.settings, role) as online:
        generated, learnt = watch(trainer := trainer_for(made, online))
        trainer.train()
    renderer = renderer_of(made.folder / "tiny")
    (end,), masked = renderer.encode("<|im_end|>"), ""
    replies = [ids[: ids.index(end) + 1] if end in ids else ids for ids in generated]
    assert len(learnt) == 16 and {advantage > 0 for _, advantage, _ in learnt if advantage} == {True, False}
    for ids, advantage, has_slope in (row for row in learnt if row[1]):
        for is_learnt, run in itertools.groupby(zip(ids, has_slope, strict=True), lambda each: each[1]):
            tokens = [token for token, _ in run]
            assert (tokens in replies) == is_learnt
            masked += renderer.decode(tokens) * (not is_learnt)
        assert (SCRIPTS[role][0][0][-8:] in renderer.decode(ids)) >= (advantage > 0)
    assert OBSERVED[role] in masked


def test_with_vllm_the_trainers_server_is_the_policy(project):
    """vLLM needs a GPU, so this stands in for TRL's client of it, below TRL's own call."""
    made = project("explorer")
    scripted, synced = Scripted(made.folder / "tiny", *SCRIPTS["explorer"]), []

    def generate(prompts, images, num_generations, profiler):
        assert (num_generations, vllm.max_completion_length) == (1, 90)
        replies = []
        for prompt in prompts:
            with pytest.raises(StopIteration) as done:
                scripted(prompt, None).send(None)
            replies.append(done.value.value[0])
        return prompts, replies, [[[-0.5]] * len(ids) for ids in replies], None, None

    vllm = SimpleNamespace(generate=generate, sync_weights=lambda: synced.append(trainer.state.global_step))
    with Online(made.settings, "explorer") as online:
        trainer = trainer_for(made, online)
        trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, vllm, -1
        trainer.train()
    first = trainer.state.log_history[0]
    assert (synced, first["reward"]) == ([0, 1], 0.5)
    assert first["sampling/sampling_logp_difference/mean"] > 0


def test_a_cut_off_review_is_not_raised_though_it_helped(project, monkeypatch):
    made = project("validator")
    made.settings["stages"][1]["max_tokens"] = 14
    replies = list(map(Scripted(made.folder / "tiny", []).spell, (HELPFUL, HELPFUL * 2)))
    with Online(made.settings, "validator") as online:
        trainer = trainer_for(made, online, num_generations=2, per_device_train_batch_size=2, max_steps=1)
        monkeypatch.setattr(
            trainer, "_generate_single_turn", lambda prompts, *_: ([replies.pop(0) for _ in prompts], None)
        )
        trainer.train()
    ended, cut_off = trainer._logs["advantages"]
    assert cut_off < 0 < ended


def test_a_trainer_with_another_tokenizer_is_refused(project):
    made = project("explorer")
    with Online(made.settings, "explorer") as online, pytest.raises(InputError, match="same checkpoint"):
        (trainer := trainer_for(made, online)).processing_class.get_vocab = lambda: {"a": 0}
        trainer.train()


def test_no_batch_asks_for_more_than_the_context_holds(project):
    made = project("explorer")
    made.write_questions("train", [question(1), question(2) | {"question": "What does item 2 cost? " * 3}])
    made.settings["models"]["tiny"]["context_length"] = 126
    with Online(made.settings, "explorer") as online:
        trainer, asked = trainer_for(made, online, num_generations=4, max_steps=1), []
        generate = trainer.model.generate

        def noting(**given):
            asked.append(given["input_ids"].shape[1] + given["generation_config"].max_new_tokens)
            return generate(**given)

        trainer.model.generate = noting
        trainer.train()
    assert max(asked) == 126


def test_a_skipped_task_trains_nothing_and_a_fault_stops_the_trainer(project, server):
    made = project("validator")
    made.settings["stages"][1]["when"] = "false"
    with Online(made.settings, "validator") as online:
        (trainer := trainer_for(made, online)).train()
    assert [step["grad_norm"] for step in trainer.state.log_history[:2]] == [0, 0]

    def failing(**_):
        raise InfrastructureError("The GPU fell off.")

    del made.settings["stages"][1]["when"]
    with Online(made.settings, "validator") as online, pytest.raises(InfrastructureError, match="fell off"):
        (trainer := trainer_for(made, online)).model.generate = failing
        trainer.train()


def test_a_recipe_trains_a_validator_by_value_and_resumes_after_a_kill(project, server):
    teach_both_ways(made := project("validator"), "validator")
    made.write_questions("dev", [question(1) | {"question": "What does item 1 cost? ", "sql": "SELECT 2.5"}])
    made.settings["data"].append({"split": "dev", "path": "dev.jsonl", "databases": "databases"})
    made.settings["audit"] = {"untrainable": []}
    recipe = {"method": "grpo", "weights": "full", "learning_rate": 3e-3, "temperature": 0.7, "epochs": 8}
    recipe |= {"batch_size": 8, "accumulation": 1, "checkpoint_steps": 2}
    made.settings |= {"rounds": 2, "train": {"validator": recipe}, "evaluation": {"greedy": False}}
    made.settings["stages"][1] |= {"k": 16, "max_tokens": 12}
    made.run("results/export/round0/prompts/validator.jsonl")
    assert made.execute([sys.executable, "-c", KILLED_RUN], check=False).returncode == -9
    made.run()

    def record():
        return json.loads((made.results / "models/round1/validator/training.json").read_bytes())

    assert (record()["resumed_from"], record()["steps"]) == ("checkpoint-2", 8)
    before, after = (
        made.table(f"{name}/dev/stages/validator/samples/*")["text"].eq(HELPFUL).mean()
        for name in ("round0", "round1")
    )
    assert before < 0.8 < after

    made.settings["stages"][2]["top_p"] = 0.5  # the fixer decides the rewards
    made.run("results/models/round1/validator.json")
    assert record()["resumed_from"] is None


def test_rounds_train_two_roles_against_each_others_latest_weights(project):
    made = project("validator")
    made.write_questions("dev", [question(5)])
    made.settings["data"].append({"split": "dev", "path": "dev.jsonl", "databases": "databases"})
    for stage in made.settings["stages"][1:]:
        stage |= {"model": "tiny", "prompt": "ask.jinja", "max_tokens": 4}
    recipe = {"method": "grpo", "group_size": 2, "accumulation": 1}
    made.settings |= {"rounds": 3, "train": {"validator": recipe, "fixer": recipe}}
    made.run()
    records = [
        json.loads((made.results / f"models/{name}/{stage}/training.json").read_bytes())
        for name in ("round1", "round2")
        for stage in ("validator", "fixer")
    ]
    assert [each["steps"] for each in records] == [1] * 4
    planned = made.run("results/models/round2/validator.json", "--dry-run", "--forceall").stdout
    assert "results/models/round1/fixer.json" in planned.rpartition("rule train")[2]
