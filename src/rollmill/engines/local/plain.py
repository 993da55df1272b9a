"""For any other architecture: one group at a time, through the model's own attention and cache."""

import inspect
from typing import Any

import torch

from rollmill.core.errors import InputError
from rollmill.engines.local.group import Decoding


class PlainRunner:
    def __init__(self, network: Any) -> None:
        parameters = inspect.signature(network.forward).parameters
        if "cache" not in parameters:
            kind = network.config.model_type
            raise InputError(f"The `transformers` engine cannot run '{kind}' models. Use `engine: vllm`.")
        self._network = network
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._group: Decoding | None = None
        self._cache: Any = None

    def has_room(self) -> bool:
        return self._group is None

    def add(self, group: Decoding) -> None:
        self._group = group

    def remove(self, group: Decoding) -> None:
        self._group = self._cache = None

    def step(self) -> None:
        assert self._group is not None
        device, tokens = self._network.device, [self._group.prompt]
        if branches := self._group.branches:
            self._cache.reorder_cache(torch.tensor([parent for parent, _ in branches], device=device))
            tokens = [[token] for _, token in branches]
        output = self._network(
            input_ids=torch.tensor(tokens, device=device), cache=self._cache, use_cache=True, **self._options
        )
        self._cache = output.cache
        self._group.advance(output.logits[:, -1])
