"""From YAML or a mapping to a `Config`, or to one message that names the key."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollmill.core.config.environments import MATS_SECTIONS
from rollmill.core.config.references import check_references
from rollmill.core.config.root import Config
from rollmill.core.errors import ConfigError, InputError
from rollmill.core.text import read_text

DEFAULT_CONFIG = Path("config.yaml")

MATS_PROMPTS = (
    "planner",
    "validator",
    "unified-validator",
    "fixer",
    "error-fixer",
    "semantic-fixer",
    "selector",
)


class _Loader(yaml.SafeLoader):
    """YAML keeps only the last of a repeated key, which would drop a setting without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for position, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:position]):
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


def load_config(path: str | Path) -> Config:
    return parse_config(read_settings(Path(path)))


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = parse_yaml(read_text(path), str(path))
    except InputError as error:
        raise ConfigError(str(error)) from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected a mapping with the keys data, models and stages.")
    return settings


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{source}, line {line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{source}: not valid YAML: {error}") from None


def parse_config(settings: Mapping[str, Any]) -> Config:
    """Checks keys, values and the names they refer to. Opens no file."""
    try:
        config = Config.model_validate(apply_preset(settings))
    except ValidationError as error:
        raise ConfigError(_describe(_most_telling(error.errors()))) from None
    check_references(config)
    return config


def _most_telling(errors: list[ErrorDetails]) -> ErrorDetails:
    """The first error or, where a value may be one item or a list, the error inside the list."""
    first = errors[0]
    inside = (e for e in errors if isinstance(first["input"], list) and e["loc"][:-2] == first["loc"][:-1])
    return next(inside, first)


def _describe(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    key = ""
    for part in (*error["loc"], context.get("key")):
        if isinstance(part, int):
            key += f"[{part}]"
        # Pydantic also lists the branch of a union that it tried.
        elif (
            part
            and "[" not in part
            and part not in ("str", "constrained-float", "constrained-int", "constrained-str")
        ):
            key += f".{part}"
    match error["type"]:
        case "complaint":
            problem = error["msg"]
        case "missing":
            problem = "this key is required. Add it."
        case "string_pattern_mismatch":
            problem = f"{error['input']!r} cannot be a name. Use only letters, digits, - and _."
        case "tuple_type":
            problem = f"expected a list, as in [a, b], not {error['input']!r}."
        case "model_type" | "dict_type":
            problem = f"expected a mapping, as in {{key: value}}, not {error['input']!r}."
        case "value_error":
            problem = str(context["error"])
        case _:
            problem = f"{error['msg'][0].lower()}{error['msg'][1:]}, not {error['input']!r}."
    return f"{key.lstrip('.')}: {problem}"


def apply_preset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in a named set of defaults. Malformed sections stay as they are, for validation to describe."""
    filled = dict(settings)
    if filled.get("preset") != "mats":
        return filled
    for name, defaults in MATS_SECTIONS.items():
        filled[name] = _with_defaults(filled.get(name, {}), **defaults)
    if isinstance(models := filled.get("models"), dict):
        filled["models"] = {name: _in_bare_format(model) for name, model in models.items()}
    if isinstance(stages := filled.get("stages"), list | tuple):
        filled["stages"] = [_with_mats_prompt(stage) for stage in stages]
    if isinstance(pairs := filled.get("pairs"), list | tuple):
        filled["pairs"] = [_by_the_mats_rule(pair_set) for pair_set in pairs]
    return filled


def _with_defaults(section: Any, **defaults: Any) -> Any:
    return defaults | section if isinstance(section, dict) else section


def _in_bare_format(model: Any) -> Any:
    if isinstance(model, dict) and (model.get("chat_template") or model.get("api") == "chat"):
        return model
    return _with_defaults(model, chat_format="qwen")


def _by_the_mats_rule(pair_set: Any) -> Any:
    if isinstance(pair_set, dict) and pair_set.get("signal") == "value":
        return _with_defaults(pair_set, confidence=0, true_verdict=False)
    return pair_set


def _with_mats_prompt(stage: Any) -> Any:
    if isinstance(stage, dict) and stage.get("prompt") in MATS_PROMPTS:
        return stage | {"prompt": f"mats/{stage['prompt']}"}
    return stage
