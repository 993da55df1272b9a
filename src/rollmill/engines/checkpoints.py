"""Which files of a model folder or hub repository matter, and whether a name means one or the other."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rollmill.core.config.models import Model

ADAPTER_CONFIG = "adapter_config.json"
_VOCABULARY = ("tokenizer.json", "tekken.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt")
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "*processor_config.json",
)
_MODEL_SETTINGS = ("config.json", "generation_config.json", "*quant*_config.json")
# In order of preference: repositories often hold the same weights in several formats.
_WEIGHT_FORMATS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")
_ADAPTER_FORMATS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Part:
    """A tokenizer, a model or an adapter. Both functions take the names of the files on offer."""

    needed: Callable[[list[str]], list[str]]
    missing: Callable[[list[str]], str | None]  # completes "holds no ..."


def local_folder(name: str) -> Path | None:
    """The folder that `name` means, whether or not it exists, or None for a hub name."""
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    could_be_on_hub = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    return None if could_be_on_hub and not Path(path.parts[0]).is_dir() else path.absolute()


def file_names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()] if folder.is_dir() else []


def model_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config about the language model, which a multimodal one nests."""
    return config.get("text_config") or config


def declared_context(folder: Path) -> int | None:
    context: int | None = text_settings(model_config(folder)).get("max_position_embeddings")
    return context


def saved_stop_ids(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    return [ids] if isinstance(ids, int) else list(ids or ())


def _tokenizer_files(names: Iterable[str]) -> list[str]:
    return _matching(names, _VOCABULARY + _TOKENIZER_SETTINGS + _MODEL_SETTINGS)


def weight_files(names: list[str]) -> list[str]:
    return _first_format([name for name in names if not name.startswith("adapter_")], _WEIGHT_FORMATS)


def _model_files(names: list[str]) -> list[str]:
    weights = weight_files(names)
    indexes = [f"*{Path(name).suffix}.index.json" for name in weights[:1]]
    return _tokenizer_files(names) + weights + _matching(names, indexes)


def output_files(names: list[str]) -> list[str]:
    """Those that decide the reply to a rendered prompt. A chat template shows in the prompt itself."""
    return _matching(names, _VOCABULARY + _MODEL_SETTINGS) + weight_files(names)


def _adapter_files(names: list[str]) -> list[str]:
    return _matching(names, [ADAPTER_CONFIG]) + _first_format(names, _ADAPTER_FORMATS)


def _missing_from_tokenizer(names: list[str]) -> str | None:
    return None if _matching(names, _VOCABULARY) else "tokenizer (tokenizer.json)"


def _missing_from_model(names: list[str]) -> str | None:
    weights = weight_files(names)
    if not weights and ADAPTER_CONFIG in names:
        return "whole model, only a LoRA adapter, which belongs under `adapter`"
    if "config.json" not in names:
        return "config.json"
    if not weights:
        return "weights (*.safetensors)"
    if shard := re.fullmatch(r"(.+-)\d{5}(-of-(\d{5})\.\w+)", weights[0]):
        # Most checkpoints count their shards from 1, and a few from 0.
        first = 0 if f"{shard[1]}00000{shard[2]}" in weights else 1
        expected = (f"{shard[1]}{first + index:05}{shard[2]}" for index in range(int(shard[3])))
        if absent := next((name for name in expected if name not in weights), None):
            return absent
    return _missing_from_tokenizer(names)


def _missing_from_adapter(names: list[str]) -> str | None:
    complete = len(_adapter_files(names)) == 2
    return None if complete else f"LoRA adapter ({ADAPTER_CONFIG} and adapter_model.safetensors)"


def _first_format(names: list[str], formats: Iterable[str]) -> list[str]:
    return next((found for pattern in formats if (found := _matching(names, [pattern]))), [])


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    top_level = [name for name in names if "/" not in name and not name.startswith(".")]
    return sorted({name for pattern in patterns for name in top_level if fnmatchcase(name, pattern)})


TOKENIZER = Part(_tokenizer_files, _missing_from_tokenizer)
MODEL = Part(_model_files, _missing_from_model)
ADAPTER = Part(_adapter_files, _missing_from_adapter)


def sources(model: Model) -> Iterator[tuple[str, str, Part]]:
    """Each config key that names files, with its value and what must be found there."""
    if model.model is not None:
        yield "model", model.model, MODEL if model.loads_weights else TOKENIZER
    if model.adapter is not None:
        yield "adapter", model.adapter, ADAPTER
