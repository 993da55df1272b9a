"""An engine's samples against the right values: those of transformers alone, on the CPU in float32."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, ModelFiles, Request, Sampling
from rollmill.engines.pool import open_roles
from rollmill.gpu_check.tiny_model import PAD, make_tiny_model
from rollmill.prompts.renderer import Renderer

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


SAMPLES = 4


def check_transformers(folder: Path, device: str, dtype: str) -> str:
    base = make_base_model(folder)
    model = Model.model_validate({"model": str(base), "dtype": dtype, "gpus": int(device == "cuda")})
    renderer = Renderer(model, str(base))
    # They share a prefix, and the longest takes a GPU more than one pass to read.
    questions = ["How many rows are there? " * count for count in (1, 20, 400)]
    prompts = [renderer.encode(renderer.render([{"role": "user", "content": each}])) for each in questions]
    devices = set[str]()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda _, inputs: devices.update(each.device.type for each in inputs if torch.is_tensor(each))
    ):
        groups = sample(model, prompts, Sampling(temperature=1, top_p=0.95, max_tokens=16), SAMPLES)
    require(device in devices, f"the model did not run on {device}")
    for group in groups:
        require(len({each.text for each in group}) > 1, "all samples of a prompt are the same")
    return f"{sum(map(len, groups))} samples, {compare(base, prompts, groups, dtype)}"


def sample(model: Model, prompts: Sequence[list[int]], sampling: Sampling, n: int) -> list[list[Completion]]:
    return sample_roles(model, [ModelFiles(folder=model.model, fingerprint="")], prompts, sampling, n)[0]


def sample_roles(
    model: Model, roles: Sequence[ModelFiles], prompts: Sequence[list[int]], sampling: Sampling, n: int
) -> list[list[list[Completion]]]:
    """All at once, so that a server puts them in one batch."""
    log = Path(str(model.model)).with_suffix(".log")

    async def ask() -> list[list[list[Completion]]]:
        async with open_roles([(model, files) for files in roles], log=log, threads=1) as engines:
            requests = [Request(each, sampling, 0, n) for each in prompts]
            return await asyncio.gather(*(asyncio.gather(*map(each.complete, requests)) for each in engines))

    return asyncio.run(ask())


def compare(
    folder: Path, prompts: Sequence[list[int]], groups: Sequence[Sequence[Completion]], dtype: str
) -> str:
    reference, found, expected = Reference(folder), [], []
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            require(completion.token_ids and completion.logprobs, "a sample has no ids or log-probabilities")
            found += completion.logprobs or []
            expected += reference.logprobs(prompt, completion.token_ids or [])
    return require_close(found, expected, dtype)
