"""The rewards from which a stored group's advantages are measured."""

from collections.abc import Sequence

from rollmill.core.soundness import ends_well, floored, misjudges
from rollmill.rollout.pairing import ScoredSample


def is_sound(member: ScoredSample) -> bool:
    sample, grade = member.sample, member.grade
    is_doubted = grade.flags or misjudges(grade.verdict, member.draft_correct)
    return ends_well(sample.text, sample.finish_reason, sample.turns) and not is_doubted


def group_rewards(members: Sequence[ScoredSample]) -> list[float]:
    return floored([member.score for member in members], list(map(is_sound, members)))


def is_mixed(members: Sequence[ScoredSample]) -> bool:
    """Whether any advantage is other than zero."""
    return len(set(group_rewards(members))) > 1
