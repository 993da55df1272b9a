"""The model under check, and the right values: those of transformers alone, on the CPU in float32."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from rollmill.gpu_check.tiny_model import PAD, make_tiny_model

WIDTH = 256  # heads of 64, a size that every attention kernel takes
ROPE_THETA = 1e6  # not the default, so that losing it changes the log-probabilities
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.2}  # of one token's log-probability


class CheckError(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def require_close(found: Sequence[float], expected: Sequence[float], dtype: str) -> str:
    gap, limit = float((torch.tensor(found) - torch.tensor(expected)).abs().max()), TOLERANCES[dtype]
    require(gap <= limit, f"log-probabilities differ from the CPU's by {gap:.2g}, more than {limit:g}")
    return f"log-probabilities differ from the CPU's by {gap:.1g}"


def make_base_model(folder: Path) -> Path:
    """Like a real one, it ends a text with another token than its chat template ends a turn with."""
    make_tiny_model(folder, width=WIDTH)
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    ending = {"eos_token_id": vocabulary[PAD]}
    for name, changes in {
        "config.json": ending | {"rope_theta": ROPE_THETA},
        "generation_config.json": ending,
        "tokenizer_config.json": {"eos_token": PAD},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | changes))
    return folder


class Reference:
    def __init__(self, folder: Path) -> None:
        self._network = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    def distributions(self, ids: Sequence[int]) -> torch.Tensor:
        """The log-probability of every token, after each of `ids`."""
        with torch.no_grad():
            return self._network(torch.tensor([list(ids)])).logits[0].log_softmax(-1)

    def logprobs(self, prompt: Sequence[int], reply: Sequence[int]) -> list[float]:
        rows = self.distributions([*prompt, *reply])[len(prompt) - 1 : -1]
        return [float(row[token]) for row, token in zip(rows, reply, strict=True)]
