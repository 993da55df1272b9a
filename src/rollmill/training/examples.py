"""Exported rows as the token ids that a trainer sees.

TRL would render and tokenise each row again: with the folder's template in place of the configured one, a
second BOS for some models, and a cut at `max_length`. So it is handed ids.
"""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.exports.tokens import (
    EPISODE_COLUMNS,
    IGNORED_LABEL,
    SIDES,
    longest_sequence,
    packed_pair,
    prompt_and_replies,
)
from rollmill.prompts.renderer import Renderer


@dataclass(frozen=True)
class Example:
    row: dict[str, Any]
    ids: dict[str, "array[int]"]  # by TRL's column name; arrays take an eighth of the memory of lists
    length: int  # of its longest sequence

    @cached_property
    def digest(self) -> str:
        return digest({name: hashlib.sha256(ids).hexdigest() for name, ids in self.ids.items()})


class Encoder:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def example(self, row: dict[str, Any]) -> Example:
        if EPISODE_COLUMNS[0] in row:
            parts = packed_pair(self._renderer, row)
            length = longest_sequence(parts)
        else:
            sides = [side for side in ("completion", *SIDES) if side in row]
            prompt, *replies = prompt_and_replies(
                self._renderer, row["prompt"], [row[side] for side in sides], row.get("tools")
            )
            parts = {"prompt_ids": prompt} | {
                f"{side}_ids": ids for side, ids in zip(sides, replies, strict=True)
            }
            if completion := parts.get("completion_ids"):
                parts = {
                    "input_ids": prompt + completion,
                    "labels": [IGNORED_LABEL] * len(prompt) + completion,
                }
            length = len(prompt) + max(map(len, replies), default=0)
        return Example(row, {name: array("i", ids) for name, ids in parts.items()}, length)


def within_length(
    key: str, recipe: Recipe, examples: Iterable[Example], *, context: int | None, reply_room: int = 0
) -> list[Example]:
    """The examples that fit whole. `reply_room` is for replies that are still to be sampled."""
    given, limit = list(examples), recipe.max_length or context
    overlong = [example for example in given if limit and example.length + reply_room > limit]
    if not (limit and overlong):
        return given
    longest = max(overlong, key=lambda example: example.length)
    needed = longest.length + reply_room
    problem = (
        f"{len(overlong):,} of {len(given):,} rows are over {limit:,} tokens"
        f"{f' with {reply_room:,} for the reply' if reply_room else ''}; "
        f"the longest, of task {longest.row['task_id']}, has {needed:,}"
    )
    if recipe.overlong == "drop" and len(overlong) < len(given):
        say(f"{key}: {problem}. They are left out.")
        return [example for example in given if example.length + reply_room <= limit]
    fixes = [
        f"set `max_length: {needed}`" if needed <= (context or needed) else "shorten them to fit the model"
    ]
    if len(overlong) < len(given):
        fixes.append("leave them out with `overlong: drop`")
    raise ConfigError(f"{key}.max_length: {problem}. Rows are never cut, so {', or '.join(fixes)}.")
