"""Where two token sequences part, and by how much."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

CONTEXT_TOKENS = 12


def shared_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    unequal = (position for position, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


@dataclass(frozen=True)
class Tokens:
    source: str  # who produced them
    ids: list[int]


@dataclass(frozen=True)
class Difference:
    expected: Tokens
    found: Tokens
    decode: Callable[[Sequence[int]], str]

    @cached_property
    def position(self) -> int:
        return shared_prefix_length(self.expected.ids, self.found.ids)

    @cached_property
    def texts(self) -> tuple[str, str]:
        return self.decode(self.expected.ids), self.decode(self.found.ids)

    def describe(self) -> list[str]:
        """Text is shown with `repr`, so that whitespace is visible and control characters are inert."""
        at, sides = self.position, (self.expected, self.found)
        width = max(len(side.source) for side in sides) + 1
        lines = [
            f"First differing token, at position {at:,}, after "
            f"{self.decode(self.expected.ids[max(at - CONTEXT_TOKENS, 0) : at])!r}:"
        ]
        for side in sides:
            rest = side.ids[at : at + CONTEXT_TOKENS]
            shown = (
                f"{self.decode(rest[:1])!r} (id {rest[0]}) in {self.decode(rest)!r}"
                if rest
                else "(ends here)"
            )
            lines.append(f"  {side.source + ':':<{width}} {shown}")
        expected_length, found_length = len(self.expected.ids), len(self.found.ids)
        characters = len(self.texts[1]) - len(self.texts[0])
        lines.append(
            f"Size: {found_length:,} tokens from {self.found.source} against {expected_length:,} "
            f"({found_length - expected_length:+,} tokens, {characters:+,} characters)."
        )
        return lines
