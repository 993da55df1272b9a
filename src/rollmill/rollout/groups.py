"""The two readings of a group: the rewards behind its advantages, and its preference pairs."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rapidfuzz.distance import Levenshtein

from rollmill.core.config.stages import PairSet
from rollmill.core.generation import NO_REPLY
from rollmill.core.ids import number
from rollmill.core.records import Credit, Grade, Sample, is_repeated
from rollmill.core.soundness import deserves_approval, floored, is_sound
from rollmill.rollout.credit import DIGITS, CreditAssignment, Descendants
from rollmill.rollout.pair_filter import Filter, Side
from rollmill.rollout.sequential_test import SequentialTest, sequential_test


@dataclass(frozen=True, slots=True)
class ScoredSample:
    sample: Sample
    grade: Grade
    credit: Credit
    score: float
    draft_correct: bool | None

    @property
    def text(self) -> str:
        """Of an episode, all that the model wrote."""
        replies = [turn.content for turn in self.sample.turns or () if turn.role == "assistant"]
        return "\n".join(replies or [self.sample.text]).strip()

    @property
    def side(self) -> Side:
        return Side(
            text=(text := self.text),
            length=len(text),
            tokens=self.sample.generated_tokens,
            score=self.score,
            correct=bool(self.grade.correct),
            answer=self.grade.answer or "",
            status=self.grade.status,
            verdict=self.grade.verdict,
            finish_reason=self.sample.finish_reason,
        )

    @property
    def is_sound(self) -> bool:
        return is_sound(self.sample, self.grade, self.draft_correct)


@dataclass(frozen=True, slots=True)
class Contest:
    """A group's best member against its worst, as far as the tree has the draws."""

    sides: tuple[ScoredSample, ScoredSample]
    descendants: tuple[Descendants, Descendants]
    test: SequentialTest | None  # None where both values are certain
    draws: int
    state: Literal["settled", "open", "given_up"]
    chance: float = 0.0


def groups_of(assignment: CreditAssignment, rules: PairSet) -> list[list[ScoredSample]]:
    groups: dict[str | None, list[ScoredSample]] = defaultdict(list)
    tree, first_only = assignment.tree, rules.signal == "value" and not rules.confidence
    for row in (
        each for each in assignment.credit if each.stage == rules.stage and not is_repeated(each.group_id)
    ):
        score = assignment.value(row.sample_id) if rules.signal == "value" else row.reward or 0.0
        if score is not None and not (first_only and assignment.places[row.sample_id][0].extra):
            draft_correct = deserves_approval(tree.grades.get(row.draft_id or ""))
            member = ScoredSample(
                tree.samples[row.sample_id], tree.grades[row.sample_id], row, score, draft_correct
            )
            groups[row.draft_id if rules.within == "draft" else row.group_id].append(member)
    return list(groups.values())


def group_rewards(members: Sequence[ScoredSample]) -> list[float]:
    return floored([member.score for member in members], [member.is_sound for member in members])


def is_mixed(members: Sequence[ScoredSample]) -> bool:
    """Whether any advantage is other than zero."""
    return len(set(group_rewards(members))) > 1


def needs_test(assignment: CreditAssignment, group: Sequence[ScoredSample], rules: PairSet) -> bool:
    """Whether chance has a say in the members' scores, and the set wants to be sure of them."""
    return bool(rules.confidence) and any(
        assignment.descendants(each.sample.sample_id).stage for each in group
    )


def contest(assignment: CreditAssignment, group: Sequence[ScoredSample], rules: PairSet) -> Contest | None:
    """Replays the test draw by draw, so draws that were made for another purpose change nothing."""
    members = [each for each in group if not each.sample.extra and each.sample.finish_reason not in NO_REPLY]
    descendants = {each.sample.sample_id: assignment.descendants(each.sample.sample_id) for each in members}
    drawn = [each for each in descendants.values() if each.stage]
    first = min((each.first for each in drawn), default=1)
    totals = {sample_id: round(sum(each.head(first)), DIGITS) for sample_id, each in descendants.items()}
    ranked = sorted(members, key=lambda each: (-totals[each.sample.sample_id], not each.text))
    best = next(iter(_eligible(ranked, rules)), None)
    others = [each for each in ranked if best and each.text != best.text]
    if not best or not others:
        return None
    sides = best, min(others, key=lambda each: totals[each.sample.sample_id])
    both = ahead, behind = descendants[best.sample.sample_id], descendants[sides[1].sample.sample_id]
    if not (chancy := [each for each in both if each.stage]):
        return Contest(sides, both, None, 1, "settled" if margin(*sides) > 0 else "given_up")
    rivals = len({assignment.endings(each.sample.sample_id) for each in members})
    test = sequential_test(max(rivals, 2), first, min(each.most for each in chancy), rules.confidence or 0)
    for draws in range(first, min(len(each.values) for each in chancy) + 1):
        won, lost = ahead.head(draws), behind.head(draws)
        low, high = min(0, *won, *lost), max(1, *won, *lost)  # leads count in wins, whatever the scale
        lead = round((sum(won) - sum(lost)) / (high - low), DIGITS)
        if (state := test.state(draws, lead)) != "open":
            break
    if state == "open" and any(not each.following and len(each.values) <= draws for each in chancy):
        state = "given_up"

    def scored(side: ScoredSample, own: Descendants) -> ScoredSample:
        """A test ends at a lucky moment for its winner, so each side's mean gets a win and a loss."""
        mean = (sum(own.head(draws)) + high + low) / (draws + 2) if own.stage else own.values[0]
        return replace(side, score=round(mean, DIGITS))

    return Contest(
        (scored(best, ahead), scored(sides[1], behind)), both, test, draws, state, test.chance(draws, lead)
    )


def choose_pairs(
    group: Sequence[ScoredSample], rules: PairSet, seed: int, passes: Filter | None = None
) -> list[tuple[ScoredSample, ScoredSample]]:
    """Chosen and rejected sides: the best pair first, then those that reuse the fewest texts."""
    replied = (each for each in reversed(group) if each.sample.finish_reason not in NO_REPLY)
    distinct = {(e.sample.group_id, e.text, e.score, e.sample.finish_reason): e for e in replied}.values()
    eligible = _eligible(distinct, rules)
    best_sound = max((each.score for each in eligible if not each.grade.fragile), default=-math.inf)
    ranked = sorted(
        (
            (chosen, rejected)
            for chosen in eligible
            if not chosen.grade.fragile or chosen.score > best_sound
            for rejected in distinct
            if 0 < margin(chosen, rejected) >= rules.min_margin and chosen.text != rejected.text
            if not passes or passes(chosen.side, rejected.side, margin(chosen, rejected))
        ),
        key=lambda pair: _rank(pair[0], pair[1], rules, seed),
    )
    pairs: list[tuple[ScoredSample, ScoredSample]] = []
    uses = Counter[str]()
    while ranked and len(pairs) < rules.max_per_group:
        chosen, rejected = min(ranked, key=lambda pair: uses[pair[0].text] + uses[pair[1].text])
        pairs.append((chosen, rejected))
        texts = {chosen.text, rejected.text}
        uses.update(texts)
        ranked = [pair for pair in ranked if {pair[0].text, pair[1].text} != texts]
    return pairs


def independent_pairs(group: Sequence[ScoredSample], rules: PairSet) -> int:
    """How many of the group's pairs have no text in common. `where` has no say, so that it draws nothing."""
    used = set[str]()
    for chosen, rejected in choose_pairs(group, rules, seed=0):
        if used.isdisjoint(texts := (chosen.text, rejected.text)):
            used.update(texts)
    return len(used) // 2


def margin(chosen: ScoredSample, rejected: ScoredSample) -> float:
    return round(chosen.score - rejected.score, DIGITS)


def _eligible(group: Collection[ScoredSample], rules: PairSet) -> list[ScoredSample]:
    """The members that may be chosen. A prompt need not ask for verdicts, so they count only where given."""
    if rules.true_verdict and any(each.grade.verdict for each in group):
        return [each for each in group if each.is_sound and each.grade.verdict]
    return [each for each in group if is_sound(each.sample, each.grade, draft_correct=None)]


def _rank(chosen: ScoredSample, rejected: ScoredSample, rules: PairSet, seed: int) -> tuple[float, ...]:
    preference: tuple[float, ...] = ()
    match rules.rejected:
        case "lowest":
            preference = (rejected.score,)
        case "errors_first":
            preference = (rejected.grade.status in ("ok", None), rejected.score)
        case "hardest":
            preference = (Levenshtein.normalized_distance(chosen.text, rejected.text),)
    return (
        chosen.sample.group_id != rejected.sample.group_id,
        -chosen.score,
        chosen.sample.finish_reason not in ("stop", "submitted"),  # a limit ended the episode
        not rejected.text,  # an empty reply teaches the least
        *preference,
        number(seed, chosen.sample.slot, rejected.sample.slot),
    )
