"""One training run with TRL's trainers, made to take ready token ids. Importing this module imports torch."""

import dataclasses
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.trainer import add_fused_lm_head
from trl.trainer.utils import pad

from rollmill.core.errors import ConfigError, InfrastructureError, require_private, suggest
from rollmill.core.progress import REPORT_EVERY_S, Position, log, say, share_position
from rollmill.exports.tokens import IGNORED_LABEL, SIDES
from rollmill.prompts.renderer import Renderer
from rollmill.training.episodes import EpisodeDPOTrainer, sequences_apart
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
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer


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
    online: Mapping[str, Any] | None = None  # what GRPO samples from, in place of `examples`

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
        if self.online:
            self._require_a_whole_step(shared["args"], len(self.online["train_dataset"]))
            generation = shared["model"].generation_config
            generation.eos_token_id = stop_ids(generation.eos_token_id, self.renderer) or None
            return GRPOTrainer(**self.online, **shared)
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
            and torch.cuda.is_bf16_supported(including_emulation=False)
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

    def _require_a_whole_step(self, arguments: Any, tasks: int) -> None:
        """TRL leaves out the tasks that do not fill a step, even if those are all."""
        needed = arguments.generation_batch_size // arguments.num_generations
        if tasks < needed:
            raise ConfigError(
                f"{self.key}.accumulation: a step takes {needed} tasks, and the data has {tasks}. "
                "Lower `accumulation` or `batch_size`, or add tasks."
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
        self._key, self._reported = key, -math.inf

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._begun = time.time(), state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        step = f"step {state.global_step:,}/{state.max_steps:,}"
        if not math.isfinite(logs["loss"]):
            raise ConfigError(f"{self._key}: training diverged at {step}. Lower `learning_rate`.")
        share_position(Position("step", state.global_step, state.max_steps, *self._begun))
        if time.monotonic() - self._reported >= REPORT_EVERY_S or state.global_step == state.max_steps:
            self._reported = time.monotonic()
            figures = ", ".join(f"{name} {logs[name]:.4f}" for name in ("loss", "reward") if name in logs)
            log(f"{self._key}: {step}, {figures}")


CONFIG_CLASSES = {"sft": SFTConfig, "orpo": ORPOConfig, "dpo": DPOConfig, "grpo": GRPOConfig}

require_private("trl", SFTTrainer, "_prepare_dataset")
require_private("trl", DPOTrainer, "_prepare_dataset")
require_private("trl", ORPOTrainer, "tokenize_row", "concatenated_forward", "concatenated_inputs")


class Sft(SFTTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


class Dpo(DPOTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


class Orpo(ORPOTrainer):  # type: ignore[misc]
    def __init__(self, *, completion_only: bool, **arguments: Any) -> None:
        self._completion_only = completion_only
        add_fused_lm_head(arguments["model"], outputs=("log_probs", "mean_logits"))
        super().__init__(**arguments)

    @staticmethod
    def tokenize_row(feature: dict[str, list[int]]) -> dict[str, list[int]]:
        columns = {}
        for side in SIDES:
            if "prompt_ids" in feature:
                prompt, reply = feature["prompt_ids"], feature[f"{side}_ids"]
                ids, mask = prompt + reply, [0] * len(prompt) + [1] * len(reply)
                columns[f"{side}_position_ids"] = list(range(len(ids)))
            else:  # an episode
                ids, mask = feature[f"{side}_input_ids"], feature[f"{side}_loss_mask"]
            columns[f"{side}_input_ids"] = ids
            columns[f"{side}_attention_mask"] = [1] * len(ids)
            columns[f"{side}_labels"] = [
                each if bit else IGNORED_LABEL for each, bit in zip(ids, mask, strict=True)
            ]
        return columns

    def concatenated_forward(self, model: Any, batch: dict[str, Any]) -> tuple[Any, ...]:
        """TRL's own builds all logits: 19 GB a copy for two pairs of 8,000 tokens and 150,000 token ids."""
        joined = self.concatenated_inputs(
            batch, padding_value=self.padding_value, device=self.accelerator.device
        )
        ids, attended = joined["concatenated_input_ids"], joined["concatenated_attention_mask"]
        pairs, in_reply = len(ids) // 2, joined["concatenated_labels"] != IGNORED_LABEL
        scored = in_reply.clone()
        if not self._completion_only:
            scored[:pairs] |= in_reply[:pairs].cumsum(-1) == 0  # the prompt, and no observation
        positions = pad([torch.tensor(row) for side in SIDES for row in batch[f"{side}_position_ids"]], -1)
        with sequences_apart(positions.to(ids.device), model):
            output = model(
                input_ids=ids,
                attention_mask=attended,
                labels=ids.masked_fill(~scored, IGNORED_LABEL),
                fused_lm_head=True,
                **({"output_router_logits": True} if self.aux_loss_enabled else {}),
            )
        in_reply, scored = in_reply[:, 1:], scored[:, 1:]  # nothing predicts the first token
        means = (output.log_probs * in_reply).sum(-1) / in_reply.sum(-1)
        logits = [output.mean_logits[side][in_reply[side]] for side in (slice(pairs), slice(pairs, None))]
        nll = -output.log_probs[:pairs].sum() / scored[:pairs].sum()
        return means[:pairs], means[pairs:], *logits, nll, output.aux_loss
