"""Named sets of defaults. Whatever the user wrote wins."""

from collections.abc import Mapping
from typing import Any

MATS_PROMPTS = ("planner", "validator", "unified-validator", "fixer", "error-fixer", "semantic-fixer")


def apply_preset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves malformed sections as they are, for validation to describe."""
    filled = dict(settings)
    if filled.get("preset") != "mats":
        return filled
    filled["schema_text"] = _with_defaults(filled.get("schema_text", {}), style="mats")
    filled["grading"] = _with_defaults(filled.get("grading", {}), preview="pandas")
    if isinstance(models := filled.get("models"), dict):
        filled["models"] = {name: _in_bare_format(model) for name, model in models.items()}
    if isinstance(stages := filled.get("stages"), list | tuple):
        filled["stages"] = [_with_mats_prompt(stage) for stage in stages]
    return filled


def _with_defaults(section: Any, **defaults: Any) -> Any:
    return defaults | section if isinstance(section, dict) else section


def _in_bare_format(model: Any) -> Any:
    if isinstance(model, dict) and model.get("chat_template"):
        return model
    return _with_defaults(model, chat_format="qwen")


def _with_mats_prompt(stage: Any) -> Any:
    if isinstance(stage, dict) and stage.get("prompt") in MATS_PROMPTS:
        return stage | {"prompt": f"mats/{stage['prompt']}"}
    return stage
