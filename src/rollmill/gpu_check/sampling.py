"""An engine's samples against the reference."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import torch

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, ModelFiles, Request, Sampling
from rollmill.engines.registry import open_engine
from rollmill.gpu_check.reference import Reference, make_base_model, require, require_close
from rollmill.prompts.renderer import Renderer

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
    assert model.model
    files, log = ModelFiles(folder=model.model, fingerprint=""), Path(model.model).with_suffix(".log")

    async def ask() -> list[list[Completion]]:
        async with open_engine(model, files, log=log, threads=1) as engine:
            return await asyncio.gather(*(engine.complete(Request(each, sampling, 0, n)) for each in prompts))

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
