"""Real training with TRL on a tiny model."""

import json
import sys
from pathlib import Path

import pytest

from rollmill.core.errors import ConfigError
from rollmill.core.plan import Round
from rollmill.exports.paths import training_file
from rollmill.prompts.renderer import Renderer
from rollmill.store.atomic import write_jsonl
from rollmill.training.job import train_stage
from rollmill.training.weights import latest_checkpoint
from support.project import question
from support.tiny_model import BOS, CHATML

pytestmark = pytest.mark.slow

QUICK = {"learning_rate": 5e-3, "epochs": 4, "batch_size": 4, "accumulation": 1}
ORPO, DPO = ({"method": method, "data": "indep"} for method in ("orpo", "dpo"))
PROMPT = f"<|im_start|>user\n{question(1)['question']}<|im_end|>\n<|im_start|>assistant\n"
KILLED_JOB = """
import os, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook
from rollmill.core.config import load_config
from rollmill.core.plan import Round
from rollmill.training.job import train_stage

steps = iter(range(5))
register_optimizer_step_pre_hook(
    lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps, None) is None else None
)
train_stage(load_config("experiment.yaml"), Round(1), "planner", threads=1)
"""


def log_probabilities(folder, reply, prompt=PROMPT):
    """Of each token of the prompt but its first, and of the reply, by transformers alone."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    start, end = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply + "<|im_end|>"))
    ids = torch.tensor(start + end)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, :-1]
    scores = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()
    return scores[: len(start) - 1], scores[len(start) - 1 :]


def preference(folder, good="SELECT name", bad="ls && cat"):
    return sum(log_probabilities(folder, good)[1]) - sum(log_probabilities(folder, bad)[1])


@pytest.fixture
def fed():
    """Every row of ids that reaches an embedding table."""
    import torch

    rows = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            rows.extend(inputs[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield rows


@pytest.mark.parametrize("weights", ["lora", "full"])
@pytest.mark.parametrize("recipe", [{"method": "sft"}, ORPO, DPO], ids=lambda recipe: recipe["method"])
def test_each_method_learns_to_prefer_the_good_reply(bench, recipe, weights):
    folder = bench.train(recipe | QUICK | {"weights": weights})
    assert preference(folder) > preference(bench.base) + 3
    assert not (folder / "adapter_config.json").exists()
    assert bench.record(folder)["steps"] == 4


@pytest.mark.parametrize("opening", ["", BOS], ids=["no-bos", "bos"])
@pytest.mark.parametrize(
    "recipe", [{"method": "sft"}, ORPO, DPO, {"method": "grpo"}], ids=lambda recipe: recipe["method"]
)
def test_the_network_is_fed_the_whole_sampled_prompt(bench, fed, recipe, opening):
    """The tokenizer adds a BOS of its own when asked, and the prompt is over TRL's default length."""
    Path("chat.jinja").write_text(opening + "~" * 1100 + CHATML)
    bench.settings["models"]["tiny"]["chat_template"] = "chat.jinja"
    bench.replies = bench.replies[:1]
    grouping = {"group_size": 2} if recipe["method"] == "grpo" else {}
    job = bench.stage_job(recipe | grouping | {"accumulation": 1})
    train_stage(*job, threads=1)

    renderer = Renderer(job[0].models["tiny"], str(bench.base))
    prompt = renderer.encode(opening + "~" * 1100 + PROMPT)
    sequences = [ids for ids in fed if len(ids) > 1]
    assert sequences and all(ids[: len(prompt)] == prompt for ids in sequences)
    replies = {renderer.decode(ids[len(prompt) :]).replace("<|endoftext|>", "") for ids in sequences}
    if not grouping:
        assert replies == {
            f"{text}<|im_end|>" for text in bench.replies[0][: 1 if "data" not in recipe else 2]
        }


@pytest.mark.parametrize("told", [{}, {"completion_only": False}], ids=["default", "with-prompt"])
def test_orpo_likelihood_term_leaves_out_the_prompt_unless_told_not_to(bench, told):
    bench.replies = [("SELECT name", "ls"), ("SELECT name, count(*) FROM orders", "ls")]
    folder = bench.train(ORPO | QUICK | {"epochs": 1} | told)
    scores = []
    for number, (good, _) in enumerate(bench.replies, 1):
        of_prompt, of_reply = log_probabilities(bench.base, good, PROMPT.replace("1", str(number)))
        scores += of_prompt + of_reply if told else of_reply
    assert bench.record(folder)["history"][0]["nll_loss"] == pytest.approx(
        -sum(scores) / len(scores), rel=1e-4
    )


def test_orpo_has_the_loss_and_the_update_of_trls_own_forward_pass(bench, monkeypatch):
    from trl.experimental.orpo import ORPOTrainer

    from rollmill.training.fit import Orpo

    bench.replies = [("SELECT name", "ls && cat main.py"), ("SELECT name, count(*) FROM orders", "ls")]
    recipe = ORPO | QUICK | {"epochs": 3, "completion_only": False}
    ours = bench.record(bench.train(recipe))["history"]
    monkeypatch.setattr(Orpo, "concatenated_forward", ORPOTrainer.concatenated_forward)
    bench.settings["cache"] = "elsewhere"
    theirs = bench.record(bench.train(recipe))["history"]
    for name in ("loss", "grad_norm", "nll_loss", "logps/chosen", "logps/rejected", "log_odds_ratio"):
        assert [step[name] for step in ours[:3]] == pytest.approx(
            [step[name] for step in theirs[:3]], rel=1e-3
        )


@pytest.mark.parametrize("weights", ["lora", "full"])
@pytest.mark.parametrize("recipe", [ORPO, DPO], ids=lambda recipe: recipe["method"])
def test_pair_methods_hold_one_model_and_never_all_logits(bench, recipe, weights):
    import torch

    tables, widths = set(), set()

    def note(module, _, output):
        if isinstance(module, torch.nn.Embedding):
            tables.add(module)
        elif isinstance(module, torch.nn.Linear):
            widths.add(output.shape[-1])

    with torch.nn.modules.module.register_module_forward_hook(note):
        bench.train(recipe | {"weights": weights})
    (table,) = tables
    assert table.embedding_dim in widths and table.num_embeddings not in widths


@pytest.mark.parametrize(
    "recipe", [{"method": "sft"}, ORPO, DPO, {"method": "grpo", "group_size": 2}], ids=lambda r: r["method"]
)
def test_mixed_precision_updates_float32_weights(bench, recipe):
    """With the settings that a GPU gets, on a base that is stored in bfloat16."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(bench.base, dtype="bfloat16").save_pretrained(bench.base)
    as_on_a_gpu = {"bf16": True, "activation_checkpointing": True}
    updated, computed = set(), set()

    def note_step(optimizer, *_):
        updated.update(weight.dtype for group in optimizer.param_groups for weight in group["params"])

    def note_product(module, _, output):
        if isinstance(module, torch.nn.Linear):
            computed.add(output.dtype)

    with (
        register_optimizer_step_pre_hook(note_step),
        torch.nn.modules.module.register_module_forward_hook(note_product),
    ):
        bench.train(recipe | {"weights": "full", "accumulation": 1, "trl": as_on_a_gpu})
    assert (updated, computed) == ({torch.float32}, {torch.bfloat16})


def test_grpo_raises_the_reply_that_executes_correctly(bench):
    """After SFT the model is right about half the time, and always writes on past the stop string."""
    right, wrong = "SELECT 1", "SELECT 2"
    bench.write_questions("train", [question(number) | {"sql": right} for number in range(1, 5)])
    bench.settings["warm_start"] = {
        "planner": QUICK
        | {"method": "sft", "weights": "full", "epochs": 40, "learning_rate": 1e-2, "batch_size": 8}
    }
    bench.settings["stages"][0]["stop"] = ["+"]
    config, *_ = job = bench.stage_job({"method": "sft"}, Round(0))
    rows = [
        row | {"completion": [{"role": "assistant", "content": f"{sql}+5"}]}
        for row in bench.rows("grpo")
        for sql in (right, wrong)
    ]
    write_jsonl(training_file(*job), rows)
    train_stage(*job, threads=1)
    warm = config.output / "models/round0/planner"

    folder = bench.train(
        {"method": "grpo", "learning_rate": 2e-3, "epochs": 2, "batch_size": 16, "accumulation": 1}
    )
    steps = [entry for entry in bench.record(folder)["history"] if "reward" in entry]
    assert 0 < steps[0]["reward"] < 1
    through_stop = len(Renderer(config.models["tiny"], str(folder)).encode(f"{right}+"))
    assert steps[0]["completions/min_length"] == through_stop
    assert preference(folder, f"{right}+5", f"{wrong}+5") > preference(warm, f"{right}+5", f"{wrong}+5") + 0.5


def test_a_killed_job_resumes_and_ends_with_the_same_weights(bench, fed):
    recipe = QUICK | {"method": "sft", "epochs": 2, "batch_size": 1, "checkpoint_steps": 2}
    bench.stage_job(recipe)
    assert bench.execute([sys.executable, "-c", KILLED_JOB], check=False).returncode == -9
    (checkpoints,) = bench.results.glob("cache/models/*.training/checkpoints")
    (torn := checkpoints / "checkpoint-6").mkdir()
    (torn / "trainer_state.json").write_text('{"global_st')
    assert latest_checkpoint(checkpoints).name == "checkpoint-4"

    resumed = bench.train(recipe)
    assert len(fed) == 4
    assert bench.train(recipe) == resumed
    assert len(fed) == 4

    bench.settings["cache"] = "elsewhere"
    straight = bench.train(recipe)
    assert len(fed) == 4 + 8
    assert (straight / "model.safetensors").read_bytes() == (resumed / "model.safetensors").read_bytes()


def test_adapters_are_merged_whether_configured_or_left_by_a_command(bench):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(bench.base), lora)
    adapted.save_pretrained("adapter")
    by_command = bench.train(ORPO | {"command": "cp -r adapter/. {output}"})
    assert abs(preference(by_command) - preference(bench.base)) > 0.01

    bench.settings["models"]["tiny"]["adapter"] = str(bench.folder / "adapter")
    folder = bench.train(DPO | {"weights": "full", "learning_rate": 1e-12})
    assert preference(folder) == pytest.approx(preference(by_command), abs=1e-3)
    # Where the reference model has the adapter too, DPO starts at log 2.
    assert bench.record(folder)["history"][0]["loss"] == pytest.approx(0.6931, abs=1e-3)


def test_a_small_update_survives_on_a_half_precision_base(bench):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(bench.base, dtype="bfloat16").save_pretrained(bench.base)
    folder = bench.train({"method": "sft", "learning_rate": 1e-5})
    before, after = (
        load_file(each / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
        for each in (bench.base, folder)
    )
    assert (before.float() != after).float().mean() > 0.9
    assert json.loads((folder / "config.json").read_bytes())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"trl": {"warmup_step": 1}}, r"trl\.warmup_step: .*Did you mean 'warmup_steps'"),
        ({"trl": {"lr_scheduler_type": "wavy"}}, r"trl: SFTConfig refuses .*wavy"),
        ({"learning_rate": 1e30, "epochs": 3}, "diverged"),
        ({"method": "grpo", "group_size": 2}, "a step takes 8 tasks, and the data has 4"),
    ],
)
def test_bad_settings_are_named_and_publish_nothing(bench, more, message):
    with pytest.raises(ConfigError, match=message):
        bench.train({"method": "sft"} | more)
    assert not list(bench.results.glob("cache/models/*/model.safetensors"))
