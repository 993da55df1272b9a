"""Chooses the preference pairs of one group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from rollmill.core.config.stages import PairSet
from rollmill.core.ids import number
from rollmill.core.records import Credit, Grade, Sample
from rollmill.rollout.credit import DIGITS


@dataclass(frozen=True, slots=True)
class Candidate:
    sample: Sample
    grade: Grade
    credit: Credit
    score: float
    draft_correct: bool | None

    @property
    def text(self) -> str:
        return self.sample.text.strip()


def choose_pairs(group: Sequence[Candidate], rules: PairSet, seed: int) -> list[tuple[Candidate, Candidate]]:
    """Chosen and rejected sides: the best pair first, then those that reuse the fewest texts."""
    replied = (each for each in reversed(group) if each.sample.finish_reason != "context")
    distinct = {(e.sample.group_id, e.text, e.score, e.sample.finish_reason): e for e in replied}.values()
    ranked = sorted(
        (
            (chosen, rejected)
            for chosen in distinct
            if _may_be_chosen(chosen, rules)
            for rejected in distinct
            if 0 < margin(chosen, rejected) >= rules.min_margin and chosen.text != rejected.text
        ),
        key=lambda pair: _rank(pair[0], pair[1], rules, seed),
    )
    pairs: list[tuple[Candidate, Candidate]] = []
    uses = Counter[str]()
    while ranked and len(pairs) < rules.max_per_group:
        chosen, rejected = min(ranked, key=lambda pair: uses[pair[0].text] + uses[pair[1].text])
        pairs.append((chosen, rejected))
        texts = {chosen.text, rejected.text}
        uses.update(texts)
        ranked = [pair for pair in ranked if {pair[0].text, pair[1].text} != texts]
    return pairs


def margin(chosen: Candidate, rejected: Candidate) -> float:
    return round(chosen.score - rejected.score, DIGITS)


def _may_be_chosen(candidate: Candidate, rules: PairSet) -> bool:
    if candidate.sample.finish_reason != "stop" or not candidate.text or candidate.grade.flags:
        return False
    truth = "correct" if candidate.draft_correct else "incorrect"
    return not rules.true_verdict or candidate.grade.verdict == truth


def _rank(chosen: Candidate, rejected: Candidate, rules: PairSet, seed: int) -> tuple[float, ...]:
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
        not rejected.text,  # an empty reply teaches the least
        *preference,
        number(seed, chosen.sample.sample_id, rejected.sample.sample_id),
    )
