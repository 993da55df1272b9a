"""A few steps of each training method, and a trained model under an engine."""

import asyncio
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.config.training import Recipe
from rollmill.core.generation import ModelFiles, Sampling
from rollmill.engines.checkpoints import model_config
from rollmill.gpu_check.sampling import (
    ROPE_THETA,
    Reference,
    compare,
    make_base_model,
    require,
    require_close,
    sample,
    sample_roles,
)
from rollmill.prompts.renderer import Renderer
from rollmill.training.adapters import cached_adapter
from rollmill.training.examples import Encoder, Example
from rollmill.training.fit import Fit
from rollmill.training.grpo import trl_arguments
from rollmill.training.policy import Policy
from rollmill.training.settings import resolve
from rollmill.training.weights import TrainingFolder, cached_weights

GOOD, BAD = "SELECT name FROM orders", "ls && cat main.py"
QUESTIONS = ("How many rows are there?", "Which name has the highest price? Read the schema.")
LEARNING_RATES = {"lora": 2e-3, "full": 5e-4}
RECIPES: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {"data": "pairs"},
    "orpo": {"data": "pairs"},
    "grpo": {"batch_size": 32, "group_size": 16, "temperature": 1},
}
LEAST_GAIN = 0.5  # in the log-probability of the better reply


class _Lesson:
    """Teaches a base model the good reply. GRPO, which would never sample that, teaches it capitals."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device = folder, device
        self.base = make_base_model(folder / "base")
        self.renderer = Renderer(Model(model=str(self.base)), str(self.base))
        self._rows: list[dict[str, Any]] = [
            {"task_id": each, "prompt": [{"role": "user", "content": each}]} for each in QUESTIONS
        ]
        self.pairs = [example.ids for example in self._examples("dpo")]
        self._prompts = {row["task_id"]: self.renderer.render(row["prompt"]) for row in self._rows}
        self._first_step: list[tuple[list[int], list[int]]] = []  # GRPO's prompts and replies

    def train(self, method: str, weights: str, steps: int) -> tuple[Path, dict[str, Any]]:
        """The trained folder, and the first step's metrics."""
        recipe = {"method": method, "weights": weights, "learning_rate": LEARNING_RATES[weights]}
        stage = Stage.model_validate({"name": "check", "model": "base", "prompt": "planner", "max_tokens": 2})
        settings = resolve(
            Recipe.model_validate(recipe | RECIPES[method] | {"epochs": steps, "accumulation": 1}),
            stage,
            seed=0,
            format_stops=(),
        )
        account: dict[str, Any] = {}

        def fit(workspace: TrainingFolder) -> None:
            run = Fit(
                key=method,
                settings=settings,
                examples=self._examples(method),
                base=self.base,
                renderer=self.renderer,
                workspace=workspace,
                checkpoint_steps=steps,
                use_gpu=self._device == "cuda",
                threads=1,
                online=trl_arguments(QUESTIONS, self._group, lambda _: None) if method == "grpo" else None,
            )
            account.update(run.run())

        return cached_weights(self._folder, "trained", fit, label=method), account["history"][0]

    def merit(self, folder: Path, method: str) -> float:
        """What the method should raise."""
        reference = Reference(folder)
        if method != "grpo":
            return sum(self._logprobs(reference, "chosen")) - sum(self._logprobs(reference, "rejected"))
        texts = [self.renderer.decode([token]) for token in range(model_config(folder)["vocab_size"])]
        rewarded = torch.tensor([_is_capital(text) for text in texts])
        firsts = (reference.distributions(pair["prompt_ids"])[-1] for pair in self.pairs)
        return fmean(float(first[rewarded].logsumexp(0)) for first in firsts)

    def first_step(self, method: str, metrics: dict[str, Any]) -> tuple[float, float]:
        """A mean log-probability of the untrained model: as the trainer logged it, and on the CPU."""
        reference = Reference(self.base)
        if method == "grpo":  # it logs their expectation alone, as the entropy
            rows = torch.cat(
                [
                    reference.distributions(prompt + reply)[-len(reply) - 1 : -1]
                    for prompt, reply in self._first_step
                ]
            )
            return -metrics["entropy"], float((rows.exp() * rows).sum(-1).mean())
        chosen = self._logprobs(reference, "chosen")
        if method == "dpo":  # it logs each reply's sum
            return metrics["logps/chosen"] * len(self.pairs) / len(chosen), fmean(chosen)
        return -metrics["loss"] if method == "sft" else metrics["logps/chosen"], fmean(chosen)

    async def _group(self, task_id: str, policy: Policy, n: int, *, visit: int) -> list[dict[str, Any]]:
        """A random model never ends a reply, so a real environment would give it nothing."""
        prompt, sampling = self.renderer.encode(self._prompts[task_id]), Sampling(temperature=1, max_tokens=2)
        replies = [
            list(ids) for ids, _ in await asyncio.gather(*(policy(prompt, sampling) for _ in range(n)))
        ]
        self._first_step += [(prompt, reply) for reply in replies if not visit]
        return [
            {
                "sample_id": index,
                "reward": float(_is_capital(self.renderer.decode(reply))),
                "sound": True,
                "token_ids": prompt + reply,
                "loss_mask": [0] * len(prompt) + [1] * len(reply),
                "logprobs": None,
            }
            for index, reply in enumerate(replies)
        ]

    def _logprobs(self, reference: Reference, side: str) -> list[float]:
        return [
            each
            for pair in self.pairs
            for each in reference.logprobs(pair["prompt_ids"], pair[f"{side}_ids"])
        ]

    def _examples(self, method: str) -> list[Example]:
        sides = {"sft": {"completion": GOOD}, "grpo": {}}.get(method, {"chosen": GOOD, "rejected": BAD})
        replies = {side: [{"role": "assistant", "content": text}] for side, text in sides.items()}
        return [Encoder(self.renderer).example(row | replies) for row in self._rows]


def _is_capital(reply: str) -> bool:
    return reply.lstrip()[:1].isupper()


def check_method(folder: Path, device: str, method: str, weights: str) -> str:
    lesson, updated = _Lesson(folder, device), set[str]()

    def note(optimizer: Any, *_: Any) -> None:
        stepped = (weight for group in optimizer.param_groups for weight in group["params"])
        updated.update(f"{weight.dtype} on {weight.device.type}" for weight in stepped)

    with register_optimizer_step_pre_hook(note):
        trained, first = lesson.train(method, weights, steps=8)
    require(updated == {f"{torch.float32} on {device}"}, f"the optimizer's weights are {sorted(updated)}")
    gain = lesson.merit(trained, method) - lesson.merit(lesson.base, method)
    require(gain > LEAST_GAIN, f"it did not learn: the better reply gained {gain:.2f}")
    found, expected = lesson.first_step(method, first)
    return f"learnt in float32 weights, {require_close([found], [expected], _arithmetic(device))}"


def _arithmetic(device: str) -> str:
    has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if has_bf16 else "float32"


def check_trained_model(folder: Path, device: str, vllm: str | None = None) -> str:
    """A base model that has learnt a reply by heart gives it, and stops at the end of its turn."""
    lesson = _Lesson(folder, device)
    trained, _ = lesson.train("sft", "full", steps=24)
    require(model_config(trained).get("rope_theta") == ROPE_THETA, "config.json has lost `rope_theta`")
    # The last prompt is new to the model, so its log-probabilities are far from zero.
    prompts = [*(list(pair["prompt_ids"]) for pair in lesson.pairs), lesson.renderer.encode(BAD * 20)]
    groups = sample(_model(trained, device, vllm), prompts, Sampling(temperature=0, max_tokens=24), 1)
    for (reply,) in groups[:-1]:
        require(
            (reply.text, reply.finish_reason) == (GOOD, "stop"),
            f"the model wrote {reply.text!r} and ended by `{reply.finish_reason}`; it was taught {GOOD!r}",
        )
    return f"stops at the end of its turn, {compare(trained, prompts, groups, _arithmetic(device))}"


def check_adapters(folder: Path, device: str, vllm: str | None = None) -> str:
    """A trained adapter and its base share one copy of the weights, and each gives its own samples."""
    lesson = _Lesson(folder, device)
    trained, _ = lesson.train("sft", "lora", steps=8)
    adapter = cached_adapter(trained, lesson.base, "base", Recipe(method="sft").lora_rank)
    require(adapter, "the trained weights are no adapter on their base")
    roles = [
        ModelFiles(folder=str(lesson.base), fingerprint=""),
        ModelFiles(folder=str(trained), fingerprint="", factored=(str(lesson.base), str(adapter))),
    ]
    prompts, sampling = (
        [list(pair["prompt_ids"]) for pair in lesson.pairs],
        Sampling(temperature=1, max_tokens=8),
    )
    plain, adapted = sample_roles(_model(lesson.base, device, vllm), roles, prompts, sampling, 2)
    compare(lesson.base, prompts, plain, _arithmetic(device))
    return f"each role has its own samples, {compare(trained, prompts, adapted, _arithmetic(device))}"


def _model(folder: Path, device: str, vllm: str | None) -> Model:
    settings: dict[str, Any] = {
        "model": str(folder),
        "dtype": _arithmetic(device),
        "gpus": int(device == "cuda"),
    }
    if vllm:
        settings |= {"engine": "vllm", "command": vllm, "args": ["--enforce-eager"], "context_length": 512}
        settings |= {"gpu_memory_share": 0.3, "startup_timeout_s": 200}
    return Model.model_validate(settings)
