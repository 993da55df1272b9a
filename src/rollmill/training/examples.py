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
from rollmill.prompts.renderer import Renderer

IGNORED_LABEL = -100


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
        text = self._renderer.render(row["prompt"], row.get("tools"))
        prompt = self._renderer.encode(text)
        replies = {
            side: self._reply(text, prompt, row, side)
            for side in ("completion", "chosen", "rejected")
            if side in row
        }
        parts = {"prompt_ids": prompt} | {f"{side}_ids": ids for side, ids in replies.items()}
        if completion := replies.get("completion"):
            parts = {"input_ids": prompt + completion, "labels": [IGNORED_LABEL] * len(prompt) + completion}
        length = len(prompt) + max(map(len, replies.values()), default=0)
        return Example(row, {name: array("i", ids) for name, ids in parts.items()}, length)

    @cached_property
    def end_of_turn(self) -> list[int]:
        """What the model writes to end a reply. Whatever the template adds after it is never sampled."""
        closers = self._renderer.reply_ending.split()
        eos = self._renderer.files.special_tokens({"eos_token"}).get("eos_token", "")
        return self._renderer.encode(closers[0] if closers else eos)

    def _reply(self, prompt_text: str, prompt: list[int], row: dict[str, Any], side: str) -> list[int]:
        """The reply follows the generation prompt as it did when sampled, even where the template, like a
        thinking model's, would show a finished turn differently."""
        reply, ending = row[side][0]["content"], self.end_of_turn
        if not self._renderer.is_as_sampled(row[side], row.get("tools")):
            reply, ending = self._renderer.continuation(row["prompt"], row[side], row.get("tools")), []
        whole = self._renderer.encode(prompt_text + reply)
        # Encoded alone, a reply gets a leading space from some tokenizers; in context, it may merge with
        # the prompt's last token.
        ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._renderer.encode(reply)
        return ids + ending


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
