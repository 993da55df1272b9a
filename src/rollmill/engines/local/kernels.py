"""Faster matrix products for the few rows of a decoding pass on a CPU."""

from functools import partial
from typing import Any

import torch

from rollmill.core.errors import require_private

TYPICAL_ROWS = 16


def prepack_linear_layers(network: Any) -> None:
    """Lays each weight out once as oneDNN wants it, where a plain product rearranges it on every call.

    These are the operators that `torch.compile` emits.
    """
    usable = network.device.type == "cpu" and network.dtype == torch.float32
    if not usable or not torch.backends.mkldnn.is_available():
        return
    require_private("torch", torch.ops.mkldnn, "_reorder_linear_weight", "_linear_pointwise")
    if not _operators_work():
        return
    for layer in network.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = _packed(layer)
            layer.weight = None


def _packed(layer: Any) -> Any:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), TYPICAL_ROWS)
    return partial(_multiply, weight, layer.bias)


def _multiply(weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _operators_work() -> bool:
    layer, rows = torch.nn.Linear(8, 4), torch.ones(1, 2, 8)
    try:
        with torch.inference_mode():
            return bool(torch.allclose(_packed(layer)(rows), layer(rows), atol=1e-5))
    except RuntimeError:  # oneDNN does not serve every processor
        return False
