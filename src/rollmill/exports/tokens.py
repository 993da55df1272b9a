"""Exported replies as token ids, with a mask on those that the model wrote."""

from collections.abc import Iterator, Sequence
from typing import Any

from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import TEMPLATE_KWARGS, Json

IGNORED_LABEL = -100
SIDES = ("chosen", "rejected")
# Under `chosen` and `rejected`, a stock trainer would score the observations with the replies.
EPISODE_COLUMNS = tuple(f"{side}_turns" for side in SIDES)
PACKED_COLUMNS = tuple(
    f"{side}_{part}" for side in SIDES for part in ("input_ids", "loss_mask", "position_ids")
)


def end_of_turn(renderer: Renderer) -> list[int]:
    """What the model writes to end a reply. Whatever the template adds after it is never sampled."""
    closers = renderer.reply_ending.split()
    eos = renderer.files.special_tokens({"eos_token"}).get("eos_token", "")
    return renderer.encode(closers[0] if closers else eos)


def prompt_and_replies(
    renderer: Renderer,
    prompt: Sequence[Json],
    replies: Sequence[Sequence[Json]],
    tools: Sequence[Json] | None,
) -> Iterator[list[int]]:
    """Each reply follows the generation prompt as it did when sampled, even where the template, like a
    thinking model's, would show a finished turn differently."""
    prompt_text = renderer.render(prompt, tools)
    yield (prompt_ids := renderer.encode(prompt_text))
    for reply in replies:
        if renderer.is_as_sampled(reply, tools):
            text, ending = reply[0]["content"], end_of_turn(renderer)
        else:
            text, ending = renderer.continuation(prompt, reply, tools), []
            if not renderer.reply_ending:
                ending = renderer.turn_opener(reply[-1], tools) or end_of_turn(renderer)
        whole, start = renderer.encode(prompt_text + text), len(prompt_ids)
        # Encoded alone, a reply gets a leading space from some tokenizers; in context, it may merge with
        # the prompt's last token.
        yield (whole[start:] if whole[:start] == prompt_ids else renderer.encode(text)) + ending


def packed_pair(renderer: Renderer, row: dict[str, Any]) -> dict[str, list[int]]:
    """The `PACKED_COLUMNS` of a pair of episodes."""
    renderer = renderer.given(row.get(TEMPLATE_KWARGS))
    sides = (_packed(renderer, row["prompt"], row[column], row.get("tools")) for column in EPISODE_COLUMNS)
    return dict(zip(PACKED_COLUMNS, (part for side in sides for part in side), strict=True))


def longest_sequence(packed: dict[str, Any]) -> int:
    return 1 + max(int(max(packed[f"{side}_position_ids"])) for side in SIDES)


def _packed(
    renderer: Renderer, prompt: Sequence[Json], turns: Sequence[Json], tools: Sequence[Json] | None
) -> tuple[list[int], list[int], list[int]]:
    """Where the template rewrites earlier turns, a new sequence follows, with positions from 0 again."""
    ids: list[int] = []
    mask: list[int] = []
    positions: list[int] = []
    sequence: list[int] = []
    for at, turn in enumerate(turns):
        if turn["role"] == "assistant":
            read, written = prompt_and_replies(renderer, [*prompt, *turns[:at]], [[turn]], tools)
            kept = len(sequence) if read[: len(sequence)] == sequence else 0
            sequence = read + written
            ids += sequence[kept:]
            mask += [0] * (len(read) - kept) + [1] * len(written)
            positions += range(kept, len(sequence))
    return ids, mask, positions
