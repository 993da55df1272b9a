"""Adapters on a loaded network: one of any kind, or several plain LoRAs of which one is active at a time."""

import warnings
from typing import Any

import torch


def with_adapter(network: Any, adapter: str) -> Any:
    adapted = _adapted(network, adapter)
    # Merging is faster, but in 16 bits it rounds a small update away.
    return adapted.merge_and_unload() if network.dtype == torch.float32 else adapted.get_base_model()


class Adapters:
    """peft reads each one. Its own switch visits every layer, which is too slow to do before every pass."""

    def __init__(self) -> None:
        self._factors: dict[Any, dict[str | None, tuple[torch.Tensor, torch.Tensor]]] = {}  # by layer
        self._active: str | None = None

    def add(self, network: Any, adapter: str) -> Any:
        from peft.tuners.lora import LoraLayer

        adapted = _adapted(network, adapter)
        name = adapted.active_adapter
        for lora in adapted.modules():
            if isinstance(lora, LoraLayer):
                if (layer := lora.get_base_layer()) not in self._factors:
                    layer.register_forward_hook(self._adapt)
                down, up = (side[name].weight.detach() for side in (lora.lora_A, lora.lora_B))
                self._factors.setdefault(layer, {})[adapter] = down.T, up.T * lora.scaling[name]
        return adapted.unload()

    def activate(self, adapter: str | None) -> None:
        self._active = adapter

    def _adapt(self, layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if (factors := self._factors[layer].get(self._active)) is None:
            return output
        down, up = factors
        return (output + inputs[0].to(down.dtype) @ down @ up).to(output.dtype)


def _adapted(network: Any, adapter: str) -> Any:
    from peft import PeftModel

    with warnings.catch_warnings():
        # peft only warns, and then samples from the base model under the adapter's name.
        warnings.filterwarnings("error", message="Found missing adapter keys")
        return PeftModel.from_pretrained(network, adapter)
