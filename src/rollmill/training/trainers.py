"""TRL's trainers, made to take ready token ids."""

import bisect
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer
from trl.trainer import add_fused_lm_head
from trl.trainer.utils import pad

from rollmill.core.errors import require_private
from rollmill.exports.tokens import IGNORED_LABEL, SIDES
from rollmill.prompts.renderer import Renderer
from rollmill.training.episodes import sequences_apart

CONFIG_CLASSES = {"sft": SFTConfig, "orpo": ORPOConfig, "dpo": DPOConfig, "grpo": GRPOConfig}

require_private("trl", SFTTrainer, "_prepare_dataset")
require_private("trl", DPOTrainer, "_prepare_dataset")
require_private("trl", ORPOTrainer, "tokenize_row", "concatenated_forward", "concatenated_inputs")
require_private("trl", GRPOTrainer, "_tokenize_prompts", "_generate_single_turn")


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


class Grpo(GRPOTrainer):  # type: ignore[misc]
    """Its prompts are rendered text."""

    def __init__(self, *, renderer: Renderer, stop: tuple[str, ...], **arguments: Any) -> None:
        self._renderer, self._stop = renderer, stop
        super().__init__(**arguments)

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[Any, ...]:
        return self._renderer.encode_batch(prompts), None, {}

    def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """TRL knows no stop strings, and what follows one must earn neither credit nor blame."""
        per_token = super()._generate_single_turn(*arguments, **keywords)
        lengths = [self._length_through_stop(ids) for ids in per_token[0]]
        return tuple(
            rows if rows is None else [row[:length] for row, length in zip(rows, lengths, strict=True)]
            for rows in per_token
        )

    def _length_through_stop(self, ids: list[int]) -> int:
        def has_stopped(length: int) -> bool:
            text = self._renderer.decode(ids[:length])
            return any(stop in text for stop in self._stop)

        return bisect.bisect_left(range(len(ids)), True, key=has_stopped)
