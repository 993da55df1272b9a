"""What a LoRA adapter's files say about the ways in which it can be run. Nothing here imports torch."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rollmill.core.config.models import LORA_RANKS, Model
from rollmill.core.errors import ConfigError, InputError
from rollmill.engines.checkpoints import ADAPTER_CONFIG

# Dense models for which vLLM takes an adapter on every projection, under the checkpoint's own names.
_ADAPTABLE = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "olmo3",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)
_BEYOND_LORA = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_FACTORS = (".lora_A.weight", ".lora_B.weight")
# transformers 4 had these as linear layers. Now they are bare tensors, which peft adapts in place.
_OF_EXPERTS = re.compile(r"\.(experts|gate|router)\.")
_OF_EMBEDDINGS = (".lora_embedding_A", ".lora_embedding_B", ".base_layer.weight")


def is_adaptable(model: Path) -> bool:
    """Whether its training can be served as an adapter. Quantised weights change everywhere when merged."""
    settings = _read(model / "config.json")
    return settings.get("model_type") in _ADAPTABLE and not settings.get("quantization_config")


def rank(adapter: Path) -> int:
    """The largest of any layer."""
    settings = _settings(adapter)
    try:
        return int(max([settings["r"], *(settings.get("rank_pattern") or {}).values()]))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{adapter / ADAPTER_CONFIG} gives no LoRA rank `r`.") from None


def is_plain(adapter: Path) -> bool:
    """Whether it only adds to what linear layers put out, so that the base stays as others need it."""
    names = _tensor_names(adapter)
    is_special = _special_setting(adapter) or _settings(adapter).get("target_parameters")
    is_special = is_special or any(map(_OF_EXPERTS.search, names))
    return bool(names) and not is_special and not _first_other(names, _FACTORS)


def check_for_vllm(key: str, model: Model, adapter: Path) -> None:
    """vLLM would say the same, but only once it has a GPU and has loaded the model."""
    if not model.applies_adapters:
        raise ConfigError(f"{key}.dtype: on a GPU, vLLM applies adapters only in bfloat16 or float16.")
    problem = _special_setting(adapter) or _first_other(_tensor_names(adapter), _FACTORS + _OF_EMBEDDINGS)
    if not problem and rank(adapter) > LORA_RANKS[-1]:
        problem = f"a rank above {LORA_RANKS[-1]}"
    if problem:
        raise ConfigError(
            f"{key}.adapter: vLLM cannot serve {adapter}, which has {problem}. Merge it with peft's "
            "`merge_and_unload` and name the result as `model`, or set `engine: transformers`."
        )


def _special_setting(adapter: Path) -> str | None:
    settings = _settings(adapter)
    found = [name for name in _BEYOND_LORA if settings.get(name)]
    found += [
        name
        for name, usual in (("peft_type", "LORA"), ("bias", "none"))
        if settings.get(name, usual) != usual
    ]
    if str(settings.get("init_lora_weights", True)).lower() not in _INITS_THAT_KEEP_THE_BASE:
        found.append("init_lora_weights")
    return f"`{found[0]}: {json.dumps(settings[found[0]])}`" if found else None


def _first_other(names: Iterable[str], endings: tuple[str, ...]) -> str | None:
    return next((f"the whole tensor {name}" for name in names if not name.endswith(endings)), None)


def _settings(adapter: Path) -> dict[str, Any]:
    return _read(adapter / ADAPTER_CONFIG)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def _tensor_names(adapter: Path) -> list[str]:
    """Empty for a pickled adapter, which only torch can look into."""
    if not (path := adapter / "adapter_model.safetensors").exists():
        return []
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
