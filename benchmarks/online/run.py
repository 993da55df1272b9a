"""Whether a first role learns through `value` alone, and what scoring adds to a training step.

python benchmarks/online/run.py WORK_FOLDER [--shuffled] [--seed N]
"""

import argparse
import json
import os
import random
import time
from pathlib import Path

import torch
from orders import orders
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import rollmill
from rollmill.report.statistics import compare_scores
from rollmill.rollout.grade import StageGrader

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, GROUPS, GROUP_SIZE, HELD_OUT = 40, 2, 8, 200


def config(output: str, split: str, adapter: str | None = None) -> dict:
    Path(f"{split}.jsonl").write_text(
        "".join(
            json.dumps(row) + "\n" for row in orders(split, HELD_OUT if split == "dev" else STEPS * GROUPS)
        )
    )
    shared = {"environment": "orders", "max_tokens": 24, "stop": ["\n", "."]}
    return {
        "output": output,
        "cache": "cache",
        "environments": {"orders": {"class": f"{HERE / 'orders.py'}:Orders"}},
        "data": [{"split": split, "path": f"{split}.jsonl", "environment": "orders"}],
        "models": {"reader": {"model": MODEL, "adapter": adapter}, "clerk": {"model": MODEL}},
        "stages": [
            {"name": name, "model": name, "prompt": str(HERE / f"{name}.jinja"), "temperature": heat} | shared
            for name, heat in (("reader", 1), ("clerk", 0))
        ],
        "evaluation": {"greedy": True, "sampled": False},
    }


def timed_scoring() -> list[tuple[float, float]]:
    """When each wait for grades began and ended. This task has no other environment steps."""
    spans, grade_soon = [], StageGrader.grade_soon

    async def timed(*arguments):
        start = time.perf_counter()
        grades = await grade_soon(*arguments)
        spans.append((start, time.perf_counter()))
        return grades

    StageGrader.grade_soon = timed
    return spans


def train(name: str, seed: int, *, shuffled: bool) -> None:
    settings = GRPOConfig(
        name,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=GROUPS,
        max_steps=STEPS,
        seed=42 + seed,
        learning_rate=3e-4,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        disable_tqdm=True,
        report_to="none",
    )
    spans, chance = timed_scoring(), random.Random(seed)
    with rollmill.Online(config(name, "train"), "reader", "value") as online:
        arguments = online.for_trl()
        if shuffled:
            arguments["reward_funcs"] = lambda earned, **_: chance.sample(earned, len(earned))
        torch.manual_seed(seed)
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = GRPOTrainer(MODEL, args=settings, peft_config=lora, **arguments)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    trainer.model.save_pretrained(f"{name}-adapter")
    rewards = [step["reward"] for step in trainer.state.log_history if "reward" in step]
    print("mean reward by quarter:", [round(sum(q) / len(q), 2) for q in batched(rewards, STEPS // 4)])
    scoring = sum(end - begin for begin, end in spans)  # waits that overlap count twice
    print(f"{seconds / STEPS:.1f} s a step, of which scoring is at most {scoring / seconds:.2%}")


def batched(values: list, size: int) -> list[list]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def right_answers(name: str, adapter: str | None) -> list[float]:
    results = rollmill.run(config(f"{name}-dev", "dev", adapter), cores=1)
    scores = results.sql("SELECT accuracy FROM scores WHERE is_final ORDER BY task_id")
    return list(scores["accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffled", action="store_true", help="deal each step's rewards out at random")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(given.folder)
    arm = f"{'shuffled' if given.shuffled else 'value'}{given.seed}"
    before = right_answers("untrained", None)
    print(f"untrained: {sum(before) / len(before):.1%}", flush=True)
    train(arm, given.seed, shuffled=given.shuffled)
    after = right_answers(arm, f"{arm}-adapter")
    print(
        f"{arm}: {sum(after) / len(after):.1%}",
        compare_scores(zip(range(HELD_OUT), before, after, strict=True)),
    )
