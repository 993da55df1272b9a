"""A checkpoint and its adapter, in memory and ready to run."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from rollmill.core.config.models import Model
from rollmill.core.errors import InputError, require_private
from rollmill.core.generation import ModelFiles

UNLIMITED_CONTEXT = 1 << 30

TYPICAL_ROWS = 16


@dataclass(frozen=True)
class Loaded:
    network: Any
    tokenizer: Any
    eos_ids: frozenset[int]
    context_length: int


def load(model: Model, files: ModelFiles, device: str) -> Loaded:
    assert files.folder is not None
    transformers.logging.disable_progress_bar()
    dtype = "float32" if model.dtype == "auto" and device == "cpu" else model.dtype
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            files.folder, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would fill them at random
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
        if files.adapter:
            network = _with_adapter(network, Path(files.adapter))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each file format has its own errors
        name = f"{files.folder} with the adapter {files.adapter}" if files.adapter else files.folder
        raise InputError(f"Cannot load {name}: {str(error).strip()[:500]}") from None

    config = network.config.get_text_config()
    eos_ids: set[int | None] = set()
    for owner in (network.generation_config, config, tokenizer):
        ids = getattr(owner, "eos_token_id", None)
        eos_ids.update(ids if isinstance(ids, list) else [ids])
    own_limit = getattr(config, "max_position_embeddings", None) or UNLIMITED_CONTEXT
    if (model.context_length or 0) > own_limit:
        raise InputError(
            f"`context_length` is {model.context_length}, but {model.model} holds {own_limit} tokens."
        )
    return Loaded(
        network.eval(),
        tokenizer,
        frozenset(token for token in eos_ids if token is not None),
        model.context_length or own_limit,
    )


def _with_adapter(network: Any, adapter: Path) -> Any:
    from peft import PeftModel

    with warnings.catch_warnings():
        # peft only warns, and then samples from the base model under the adapter's name.
        warnings.filterwarnings("error", message="Found missing adapter keys")
        adapted = PeftModel.from_pretrained(network, adapter)
    # Merging is faster, but in 16 bits it rounds a small update away.
    return adapted.merge_and_unload() if network.dtype == torch.float32 else adapted.get_base_model()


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
