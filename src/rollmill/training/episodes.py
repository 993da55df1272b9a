"""TRL's DPO for pairs of episodes. It scores the model's replies, and never an observation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from trl import DPOTrainer
from trl.trainer.utils import pad

from rollmill.core.config.models import Model
from rollmill.core.errors import InputError, require_private
from rollmill.exports.tokens import (
    EPISODE_COLUMNS,
    IGNORED_LABEL,
    PACKED_COLUMNS,
    SIDES,
    longest_sequence,
    packed_pair,
)
from rollmill.prompts.renderer import Renderer

_REFERENCE_COLUMNS = [f"ref_{side}_logps" for side in SIDES]

require_private("trl", DPOTrainer, "_prepare_dataset", "_compute_loss", "_set_signature_columns_if_needed")


class EpisodeDPOTrainer(DPOTrainer):  # type: ignore[misc]
    """Takes `DPOTrainer`'s arguments, with an exported file of pairs of episodes as its data set."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, data_collator=_collate, **keywords)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *_: Any) -> Any:
        if PACKED_COLUMNS[0] in dataset.column_names:
            dataset = dataset.select_columns(PACKED_COLUMNS)
        elif EPISODE_COLUMNS[0] in dataset.column_names:
            with TemporaryDirectory() as folder:
                processing_class.save_pretrained(folder)
                renderer = Renderer(Model(model=folder), folder)
                dataset = Dataset.from_list([packed_pair(renderer, row) for row in dataset])
        else:
            raise InputError(
                "These are not pairs of episodes: they lack `chosen_turns`. Use TRL's DPOTrainer."
            )
        if args.max_length and (longest := max(map(longest_sequence, dataset))) > args.max_length:
            raise InputError(
                f"An episode has {longest:,} tokens, and none is ever cut. "
                f"Set DPOConfig(max_length={longest}), or leave out the longest pairs."
            )
        return dataset

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = [*PACKED_COLUMNS, *_REFERENCE_COLUMNS]

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Any]) -> Any:
        with sequences_apart(inputs["position_ids"], model):
            return super().compute_ref_log_probs(model, inputs)

    def _compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        with sequences_apart(inputs["position_ids"], self.model, self.ref_model):
            return super()._compute_loss(model, inputs, *arguments, **keywords)


def _collate(pairs: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    def padded(part: str, padding: int) -> Any:
        return pad([torch.tensor(pair[f"{side}_{part}"]) for side in SIDES for pair in pairs], padding)

    positions = padded("position_ids", -1)
    return {
        "input_ids": padded("input_ids", 0),
        "completion_mask": padded("loss_mask", 0),
        "attention_mask": (positions >= 0).long(),
        "position_ids": positions,
    } | {
        name: torch.tensor([pair[name] for pair in pairs]) for name in _REFERENCE_COLUMNS if name in pairs[0]
    }


@contextmanager
def sequences_apart(positions: torch.Tensor, *models: torch.nn.Module | None) -> Iterator[None]:
    """The models run each of a row's packed sequences as a row of its own, and answer as for the packed rows.

    An attention mask could not keep them apart in every kind of model. Padding has the position -1.
    """
    is_token = positions >= 0
    sequences = (positions == 0).flatten().cumsum(0).view_as(positions) - 1
    shape = int(sequences.max()) + 1, int(positions.max()) + 1

    def unpacked(packed: torch.Tensor, padding: int) -> torch.Tensor:
        places = sequences[is_token], positions[is_token]
        return packed.new_full(shape, padding).index_put(places, packed[is_token])

    def unpack(_: Any, arguments: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        paddings = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED_LABEL}
        others = {name: value for name, value in given.items() if name != "position_ids"}
        return arguments, others | {name: unpacked(given[name], value) for name, value in paddings.items()}

    def pack(_: Any, __: Any, output: Any) -> None:
        before = positions[:, 1:] - 1  # the position whose output is about each token
        for name, values in list(output.items()):
            if values.dim() == 2:
                output[name] = values[sequences[:, 1:], before.clamp(min=0)] * (before >= 0)

    with ExitStack() as hooks:
        for model in (each for each in models if each is not None):
            hooks.enter_context(model.register_forward_pre_hook(unpack, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(pack))
        yield
