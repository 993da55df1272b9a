"""One training run with TRL and peft. Importing this module imports torch."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

from rollmill.core.errors import ConfigError, InfrastructureError, suggest
from rollmill.core.progress import REPORT_EVERY_S, Position, log, say, share_position
from rollmill.core.task import Task
from rollmill.prompts.renderer import Renderer
from rollmill.reward import TaskRewarder
from rollmill.reward.cut_off import finish_reasons
from rollmill.training.episodes import EpisodeDPOTrainer
from rollmill.training.examples import Example
from rollmill.training.settings import Settings
from rollmill.training.weights import (
    TrainingFolder,
    add_tokenizer,
    latest_checkpoint,
    load_model,
    merge_adapter,
    prepare_for_engines,
    save_model,
    stop_ids,
)

with warnings.catch_warnings(action="ignore"):  # TRL calls ORPO experimental
    from rollmill.training.trainers import CONFIG_CLASSES, Dpo, Grpo, Orpo, Sft

Reward = Callable[..., list[float]]


def cuda_works() -> bool:
    return bool(torch.cuda.is_available())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit:
    key: str  # of the recipe in the configuration
    settings: Settings
    examples: Sequence[Example]
    base: Path
    renderer: Renderer
    workspace: TrainingFolder
    checkpoint_steps: int
    use_gpu: bool
    threads: int
    reward: Reward | None = None

    def run(self) -> dict[str, Any]:
        """Writes a complete model folder to the workspace's output. Returns an account of the run."""
        torch.set_num_threads(self.threads)
        datasets.disable_progress_bars()
        checkpoint = latest_checkpoint(self.workspace.checkpoints)
        if checkpoint:
            say(f"{self.key}: resuming from {checkpoint.name}.")
        try:
            trainer = self.trainer()
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except torch.OutOfMemoryError:
            raise InfrastructureError(
                f"{self.key}: the GPU ran out of memory. Lower `batch_size` and raise `accumulation`, "
                "or leave out the longest rows with `max_length` and `overlong: drop`."
            ) from None
        self._require_learning(trainer)
        if self.settings.lora:
            trainer.model.save_pretrained(adapter := self.workspace.scratch / "adapter")
            merge_adapter(self.base, adapter, self.workspace.output)
        else:
            save_model(trainer.model, self.base, self.workspace.output)
        add_tokenizer(self.workspace.output, self.renderer)
        prepare_for_engines(self.workspace.output, self.renderer)
        return {
            "steps": trainer.state.global_step,
            "resumed_from": checkpoint and checkpoint.name,
            "device": "gpu" if self.use_gpu else "cpu",
            "history": trainer.state.log_history,
        }

    def trainer(self) -> Any:
        arguments, lora = self._arguments(), self.settings.lora
        tokenizer = self.renderer.files.reference
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        # Weights that the optimizer updates stay in float32: bfloat16 would round small steps to nothing.
        model = load_model(self.base, "bfloat16" if lora and arguments.bf16 else "float32")
        torch.manual_seed(arguments.seed)  # the adapter starts at random
        trainer = self._trainer_of_method(
            model=model,
            args=arguments,
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", **lora) if lora else None,
            callbacks=[_StepLines(self.key)],
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def _trainer_of_method(self, **shared: Any) -> Any:
        if self.settings.sampling:
            self._require_a_whole_step(shared["args"])
            prompts = [
                {"prompt": self.renderer.render(example.row["prompt"]), "task_id": example.row["task_id"]}
                for example in self.examples
            ]
            generation = shared["model"].generation_config
            generation.eos_token_id = stop_ids(generation.eos_token_id, self.renderer) or None
            return Grpo(
                train_dataset=datasets.Dataset.from_list(prompts),
                reward_funcs=self.reward,
                renderer=self.renderer,
                stop=self.settings.sampling.stop,
                **shared,
            )
        dataset = datasets.Dataset.from_list(
            [{name: np.asarray(ids) for name, ids in example.ids.items()} for example in self.examples]
        )
        if self.settings.method == "orpo":
            return Orpo(train_dataset=dataset, completion_only=self.settings.completion_only, **shared)
        if self.settings.method == "sft":
            return Sft(train_dataset=dataset, **shared)
        return (Dpo if "prompt_ids" in dataset.column_names else EpisodeDPOTrainer)(
            train_dataset=dataset, **shared
        )

    def _arguments(self) -> Any:
        config_class = CONFIG_CLASSES[self.settings.method]
        known = [field.name for field in dataclasses.fields(config_class) if field.init]
        for name in self.settings.arguments:
            if name not in known:
                raise ConfigError(f"{self.key}.trl.{name}: TRL has no such argument. {suggest(name, known)}")
        defaults = {
            "output_dir": str(self.workspace.checkpoints),
            "save_steps": self.checkpoint_steps,
            "save_total_limit": 1,
            "use_cpu": not self.use_gpu,
            # On a CPU, bfloat16 is many times slower, and memory is not what runs out.
            "bf16": self.use_gpu
            and torch.cuda.is_bf16_supported()
            and not self.settings.arguments.get("fp16"),
            "activation_checkpointing": self.use_gpu,
            "dataloader_pin_memory": self.use_gpu,
            "remove_unused_columns": False,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
            "report_to": "none",
        }
        if "max_length" in known:
            defaults["max_length"] = max(example.length for example in self.examples)
        if self.settings.method == "dpo" and not self.settings.lora:
            # One pass before training replaces a second copy of the weights during it.
            defaults["precompute_ref_log_probs"] = not self.settings.arguments.get("sync_ref_model")
        try:
            return config_class(**defaults | self.settings.arguments)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{self.key}.trl: {config_class.__name__} refuses these settings: {error}"
            ) from None

    def _require_a_whole_step(self, arguments: Any) -> None:
        """TRL leaves out the prompts that do not fill a step, even if those are all."""
        needed = arguments.generation_batch_size // arguments.num_generations
        if len(self.examples) < needed:
            raise ConfigError(
                f"{self.key}.accumulation: a step takes {needed} prompts, and the data has "
                f"{len(self.examples)}. Lower `accumulation` or `batch_size`, or add tasks."
            )

    def _require_learning(self, trainer: Any) -> None:
        trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
        if not all(weight.isfinite().all() for weight in trained):
            raise ConfigError(
                f"{self.key}: training diverged, and no weights were kept. Lower `learning_rate`."
            )
        spreads = [
            entry["frac_reward_zero_std"]
            for entry in trainer.state.log_history
            if "frac_reward_zero_std" in entry
        ]
        if spreads and min(spreads) == 1:
            say(f"{self.key}: in every group all samples scored the same, so GRPO had nothing to learn from.")


class _StepLines(TrainerCallback):  # type: ignore[misc]
    """Progress as plain lines. It also ends a run whose loss is no longer a number."""

    def __init__(self, key: str) -> None:
        self._key, self._reported, self._started = key, -math.inf, time.time()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        step = f"step {state.global_step:,}/{state.max_steps:,}"
        if not math.isfinite(logs["loss"]):
            raise ConfigError(f"{self._key}: training diverged at {step}. Lower `learning_rate`.")
        share_position(Position("step", state.global_step, state.max_steps, self._started))
        if time.monotonic() - self._reported >= REPORT_EVERY_S or state.global_step == state.max_steps:
            self._reported = time.monotonic()
            figures = ", ".join(f"{name} {logs[name]:.4f}" for name in ("loss", "reward") if name in logs)
            log(f"{self._key}: {step}, {figures}")


def execution_reward(tasks: Iterable[Task], stop: tuple[str, ...], jobs: int) -> Reward:
    """GRPO's reward: `TaskRewarder`, on replies that end where an engine would have ended them."""
    rewarder = TaskRewarder(tasks, jobs=jobs)

    def execution(completions: list[str], task_id: list[str], **others: Any) -> list[float]:
        replies = [_before_stop(reply, stop) for reply in completions]
        endings = zip(completions, replies, finish_reasons(len(replies), others), strict=True)
        reasons = [reason if reply == whole else "stop" for whole, reply, reason in endings]
        return rewarder(completions=replies, task_id=task_id, finish_reason=reasons)

    return execution


def _before_stop(reply: str, stop: tuple[str, ...]) -> str:
    return reply[: min((reply.index(each) for each in stop if each in reply), default=len(reply))]
