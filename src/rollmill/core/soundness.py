"""Which samples training may make more likely, whatever they scored, and by how much."""

import math
from collections.abc import Iterable, Sequence

from rollmill.core.generation import Turn
from rollmill.core.records import Grade, Sample


def is_sound(sample: Sample, grade: Grade, draft_correct: bool | None) -> bool:
    """The one test for a chosen side, an SFT row, a desirable label and a positive advantage."""
    is_doubted = grade.flags or misjudges(grade.verdict, draft_correct)
    return ends_well(sample.text, sample.finish_reason, sample.turns) and not is_doubted


def ends_well(text: str, finish_reason: str | None, turns: Sequence[Turn] | None = None) -> bool:
    """The model wrote something, and no reply was cut off. An episode may still have run out of turns."""
    if turns is None:
        return finish_reason == "stop" and bool(text.strip())
    replies = [turn for turn in turns if turn.role == "assistant"]
    return all(each.finish_reason == "stop" for each in replies) and any(e.content.strip() for e in replies)


def full_marks(grades: Iterable[Grade]) -> float:
    """What an answer must earn to be imitated, unless its score says what is correct.

    Where plain rewards pass 1, as on a scale of 0 to 10, only the highest can be trusted to mean right.
    """
    return max([1.0, *(grade.reward or 0 for grade in grades if grade.correct_assumed)])


def deserves_approval(draft: Grade | None) -> bool | None:
    """A flagged draft, such as a constant that happens to be right, does not."""
    return bool(draft.correct and not draft.flags) if draft else None


def misjudges(verdict: str | None, draft_correct: bool | None) -> bool:
    return verdict is not None and draft_correct is not None and (verdict == "correct") != draft_correct


def floor(rewards: Sequence[float]) -> float:
    """What an unsound sample of this group earns. It cannot lie above the mean, whoever takes that."""
    return min([0.0, *rewards])


def floored(rewards: Sequence[float], sound: Sequence[bool]) -> list[float]:
    least = floor(rewards)
    return [reward if is_sound else least for reward, is_sound in zip(rewards, sound, strict=True)]


def group_size(rewards: Sequence[float], sound: Sequence[bool], first: int, *, extra_draws: bool) -> int:
    """How many get an advantage: the `first` or, with `extra_draws`, all up to the first that differs."""
    ends = range(first, len(rewards) + 1) if extra_draws else ()
    return next((end for end in ends if len(set(floored(rewards[:end], sound[:end]))) > 1), first)


def advantages(rewards: Sequence[float], *, scale: bool) -> list[float]:
    """Each reward minus the group's mean and, with `scale`, over the group's standard deviation.

    The deviation is the sample's (n - 1), as in TRL and verl. They add a small constant to it; here a
    constant group gets exact zeros instead, so that rounding errors are never scaled up into a signal.
    """
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    centred = [reward - mean for reward in rewards]
    if not scale:
        return centred
    length = math.hypot(*centred)
    return [value / length * math.sqrt(len(rewards) - 1) for value in centred]
