"""Which settings differ between two stored configs, in words that are safe to share."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from rollmill.core.config import Config
from rollmill.store.secrets import hidden, is_hidden

UNSET, HIDDEN = "(not set)", "(hidden)"

_NAMED_BY = {"data": "split", "stages": "name", "pairs": "name"}


class ChangedSetting(NamedTuple):
    key: str
    a: str
    b: str


def stored_settings(stored: str) -> dict[str, Any]:
    """Keys that the writing release did not have get their defaults, so that they are no difference."""
    settings: dict[str, Any] = json.loads(stored)
    # Up to 0.4, these two were off where a run does not name them.
    settings["grading"].setdefault("probes", 0)
    for pair_set in settings["pairs"]:
        if pair_set["signal"] == "value" and pair_set.get("confidence") is None:
            pair_set["confidence"] = 0
    with suppress(ValidationError):  # a later release's keys are compared as they were stored
        settings = _plain(Config.model_validate(settings))
    settings = hidden(settings)  # earlier releases stored them as they were
    del settings["output"]
    return settings | {key: _by_name(settings[key], name) for key, name in _NAMED_BY.items()}


def changed_settings(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[ChangedSetting]:
    orders = [
        ", ".join(name for name in own["stages"] if name in other["stages"])
        for own, other in ((a, b), (b, a))
    ]
    if orders[0] != orders[1]:
        yield ChangedSetting("order of stages", *orders)
    yield from _changes(a, b, "")


def _changes(a: Mapping[str, Any], b: Mapping[str, Any], prefix: str) -> Iterator[ChangedSetting]:
    for name in {**a, **b}:
        key, old, new = prefix + name, a.get(name), b.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, f"{key}.")
        elif old != new or (name in a) != (name in b):
            yield ChangedSetting(key, *(_shown(own[name]) if name in own else UNSET for own in (a, b)))


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return "(set)"
    if any(map(is_hidden, value if isinstance(value, list) else [value])):
        return HIDDEN
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _plain(value: object) -> Any:
    """Unlike a dump, this keeps the keys that are left out at their default."""
    if isinstance(value, BaseModel | dict):
        return {key: _plain(each) for key, each in dict(value).items()}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else to_jsonable_python(value)


def _by_name(sections: list[dict[str, Any]], name: str) -> dict[str, Any]:
    """Matched by position, one added stage would make all later ones differ."""
    named, seen = {}, Counter[str]()
    for section in sections:
        label = section[name]
        named[f"{label}[{seen[label]}]" if seen[label] else label] = section
        seen[label] += 1
    return named
