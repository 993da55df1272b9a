"""What engines read in a trained model's folder, and trainers do not save where they look for it."""

import json
from pathlib import Path
from typing import Any

from rollmill.engines.checkpoints import model_config, text_settings
from rollmill.exports.tokens import end_of_turn
from rollmill.prompts.renderer import Renderer
from rollmill.store.atomic import write_json

# These keep `rope_parameters` by type of layer, and also read their full-attention layers' from the top.
_LAYERED_ROPE_MODELS = ("gemma3_text", "gemma3n_text", "olmo3")


def prepare_for_engines(folder: Path, renderer: Renderer) -> None:
    save_stop_ids(folder, renderer)
    config = model_config(folder)
    settings = text_settings(config)
    if absent := {key: value for key, value in _older_rope_keys(settings).items() if key not in settings}:
        settings.update(absent)
        write_json(folder / "config.json", config)


def save_stop_ids(folder: Path, renderer: Renderer) -> None:
    """vLLM stops on the ids in generation_config.json, and a base model's lack the chat template's."""
    path, config = folder / "generation_config.json", model_config(folder)
    special = {key: value for key, value in (text_settings(config) | config).items() if "_token_id" in key}
    generation = json.loads(path.read_bytes()) if path.exists() else special
    declared = generation.get("eos_token_id")
    ids = stop_ids(special.get("eos_token_id") if declared is None else declared, renderer)
    if ids != _listed(declared) or not path.exists():
        write_json(path, generation | {"eos_token_id": ids or None})


def stop_ids(declared: int | list[int] | None, renderer: Renderer) -> list[int]:
    """Adds the token that ends a turn. An ordinary token will not do, as it also occurs inside replies."""
    added = renderer.files.tokenizer.get_added_tokens_decoder()
    closers = [token for token in end_of_turn(renderer) if token in added]
    return list(dict.fromkeys(_listed(declared) + closers[:1]))


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def _older_rope_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` as transformers 4 spells them. A vLLM built on it would take defaults, silently."""
    rope, older = settings.get("rope_parameters") or {}, {}
    if settings.get("model_type") in _LAYERED_ROPE_MODELS and "full_attention" in rope:
        if settings["model_type"].startswith("gemma"):
            older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    shared = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in shared}
    return older | shared
