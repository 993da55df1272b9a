"""Builds a pair set, and counts what tells how far to trust it.

A selector's pairs come from sets of candidates: one right answer among wrong ones. For pairs by value, the
counts say whether samples truly differ in what follows them, and how many pairs luck alone would give.
"""

import math
import random
import typing
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, variance

from rollmill.core.config.stages import PairSet
from rollmill.core.ids import number
from rollmill.core.records import Leaf, Pair, PairYield, pair_id
from rollmill.rollout.credit import DIGITS, CreditAssignment, Descendants
from rollmill.rollout.groups import ScoredSample, choose_pairs, contest, groups_of, margin, needs_test
from rollmill.rollout.pair_filter import pair_filter
from rollmill.rollout.sequential_test import luck_after_a_lead
from rollmill.rollout.tournament import Candidate, shuffled
from rollmill.tasks.corrections import PairName

SHUFFLES = 3
FALSE_ALARMS = 0.04  # the share of runs without any effect in which one may be found
MOST_CANDIDATES = 5


class PairBuilder:
    def __init__(self, rules: PairSet, seed: int, to_drop: Collection[PairName] = ()) -> None:
        self.rules, self._seed, self._passes = rules, seed, pair_filter(rules)
        self._to_drop, self.dropped = to_drop, set[PairName]()
        self._counts: dict[str, float] = Counter()  # type: ignore[assignment]

    def pairs_of(self, assignment: CreditAssignment) -> list[Pair]:
        if assignment.tree.selector and assignment.tree.selector.name == self.rules.stage:
            return self._from_candidate_sets(assignment)
        found = list[Pair]()
        groups, leaves = groups_of(assignment, self.rules), {leaf.path: leaf for leaf in assignment.leaves}
        for group in groups:
            signal = len({each.score for each in group}) > 1
            pairs, draws = self._choose(assignment, group)
            signal |= bool(pairs)  # a sequential test reads other draws than the first values do
            before = len(found)
            for chosen, rejected in self._filtered(group, pairs, is_tested=draws is not None):
                if self._is_dropped(assignment, pair := self._pair(assignment, chosen, rejected, draws)):
                    continue
                single_leaf = self.rules.signal == "reward" or (
                    draws is None and _hangs_on_one_answer(chosen, rejected, leaves)
                )
                found.append(replace(pair, single_leaf=single_leaf))
                self._count(
                    pairs=1,
                    chosen_longer=len(chosen.text) > len(rejected.text),
                    same_length=len(chosen.text) == len(rejected.text),
                    chosen_characters=len(chosen.text),
                    rejected_characters=len(rejected.text),
                    single_leaf=single_leaf,
                    inverted=bool(rejected.grade.correct and not chosen.grade.correct),
                    cross_prompt=pair.cross_prompt,
                )
            self._count(groups=1, groups_without_signal=not signal, groups_with_pairs=len(found) > before)
        self._count_cost(assignment)
        if self.rules.signal == "value":
            self._count_evidence(assignment, groups)
        return found

    def pair_yield(self) -> PairYield:
        kinds = {name: kind for name, kind in typing.get_type_hints(PairYield).items() if name != "pair_set"}
        return PairYield(
            pair_set=self.rules.name, **{name: kind(self._counts[name]) for name, kind in kinds.items()}
        )

    def _from_candidate_sets(self, assignment: CreditAssignment) -> list[Pair]:
        """A selector's group is its task's candidates, and each side of a pair is the number of one."""
        pairs = [
            Pair(
                pair_set=self.rules.name,
                task_id=assignment.tree.task.task_id,
                stage=self.rules.stage,
                group_id=each.right.grade.group_id,
                chosen_id=each.right.sample_id,
                rejected_id=each.rival.sample_id,
                chosen_score=each.right.grade.reward or 0.0,
                rejected_score=each.rival.grade.reward or 0.0,
                margin=each.margin,
                chosen_leaves=[],
                rejected_leaves=[],
                cross_prompt=False,
                single_leaf=False,
                longer_by=0,
                candidates=[shown.sample_id for shown in each.shown],
            )
            for each in candidate_sets(assignment, self.rules.max_per_group, self._seed)
        ]
        found = [pair for pair in pairs if not self._is_dropped(assignment, pair)]
        signal = len({each.grade.correct for each in assignment.candidates}) > 1
        self._count(groups=1, groups_without_signal=not signal, groups_with_pairs=bool(found))
        self._count(
            **dict.fromkeys(("pairs", "same_length", "chosen_characters", "rejected_characters"), len(found))
        )
        return found

    def _filtered(
        self,
        group: Sequence[ScoredSample],
        pairs: list[tuple[ScoredSample, ScoredSample]],
        *,
        is_tested: bool,
    ) -> list[tuple[ScoredSample, ScoredSample]]:
        """The next best takes the place of one that fails, unless only that one was tested against luck."""
        if not (passes := self._passes):
            return pairs
        passed = [(won, lost) for won, lost in pairs if passes(won.side, lost.side, margin(won, lost))]
        is_final = is_tested or len(passed) == len(pairs)
        kept = passed if is_final else choose_pairs(group, self.rules, self._seed, passes)
        self._count(filtered=len(pairs) - len(passed), substitutes=len(kept) - len(passed))
        return kept

    def _is_dropped(self, assignment: CreditAssignment, pair: Pair) -> bool:
        """A correction may be of results from 0.4, whose ids were the samples' slots."""
        ids = [pair.chosen_id, pair.rejected_id, *pair.candidates]
        spellings = ids, [assignment.tree.samples[each].slot for each in ids]
        names: list[PairName] = [pair_id(pair.pair_set, *each) for each in spellings]
        names += [(each[0], each[1]) for each in spellings]
        self.dropped.update(named := [name for name in names if name in self._to_drop])
        self._count(dropped=bool(named))
        return bool(named)

    def _choose(
        self, assignment: CreditAssignment, group: Sequence[ScoredSample]
    ) -> tuple[list[tuple[ScoredSample, ScoredSample]], int | None]:
        """The pairs and, for a sequential test, the draws that settled it."""
        if not needs_test(assignment, group, self.rules):
            return choose_pairs(group, self.rules, self._seed), None
        found = contest(assignment, group, self.rules)
        if not found or found.state != "settled" or margin(*found.sides) < self.rules.min_margin:
            return [], None
        return [found.sides], found.draws

    def _pair(
        self, assignment: CreditAssignment, chosen: ScoredSample, rejected: ScoredSample, draws: int | None
    ) -> Pair:
        def evidence(side: ScoredSample) -> list[float]:
            if self.rules.signal == "reward":
                return [side.score]
            descendants = assignment.descendants(side.sample.sample_id)
            return descendants.values[: draws or descendants.first]

        won, lost = evidence(chosen), evidence(rejected)
        return Pair(
            pair_set=self.rules.name,
            task_id=chosen.sample.task_id,
            stage=self.rules.stage,
            group_id=chosen.sample.group_id,
            chosen_id=chosen.sample.sample_id,
            rejected_id=rejected.sample.sample_id,
            chosen_score=chosen.score,
            rejected_score=rejected.score,
            margin=margin(chosen, rejected),
            chosen_leaves=chosen.credit.leaves,
            rejected_leaves=rejected.credit.leaves,
            cross_prompt=chosen.sample.group_id != rejected.sample.group_id,
            chosen_draws=len(won),
            chosen_total=round(sum(won), DIGITS),
            rejected_draws=len(lost),
            rejected_total=round(sum(lost), DIGITS),
            longer_by=len(chosen.text) - len(rejected.text),
        )

    def _count_cost(self, assignment: CreditAssignment) -> None:
        names = [stage.name for stage in assignment.tree.stages]
        depth = names.index(self.rules.stage) if self.rules.stage in names else len(names)
        needed = names[depth : None if self.rules.signal == "value" else depth + 1]
        samples = [sample for sample in assignment.tree.samples.values() if sample.stage in needed]
        self._count(samples=len(samples), tokens=sum(sample.completion_tokens or 0 for sample in samples))

    def _count_evidence(self, assignment: CreditAssignment, groups: Sequence[Sequence[ScoredSample]]) -> None:
        total = 0.0
        for group in groups:
            members = _distinct_descendants(assignment, group)
            found, certain = spread(members), {each.values[0] for each in members if not each.stage}
            total += found or 0
            self._count(
                tested_groups=found is not None,
                noise=0 if found is None else noise(members),
                certain_differences=len(certain) > 1,
                chance_pairs=_pairs_by_luck(assignment, group, self.rules),
            )
        self._count(spread=total, spread_squares=total**2, spread_tasks=round(total, 9) != 0)

    def _count(self, **counts: float) -> None:
        for name, count in counts.items():
            self._counts[name] += count


def _hangs_on_one_answer(chosen: ScoredSample, rejected: ScoredSample, leaves: Mapping[str, Leaf]) -> bool:
    """Whether another outcome of one final answer, in all the leaves that share it, would undo the pair."""
    leverage: dict[tuple[str | None, float], float] = defaultdict(float)
    for sign, side in ((1, chosen), (-1, rejected)):
        below = [leaves[path] for path in side.credit.leaves]
        total = sum(leaf.weight for leaf in below)
        for leaf in below:
            leverage[leaf.final_id, leaf.reward] += sign * leaf.weight / total
    shifts = (share * (reward if share > 0 else reward - 1) for (_, reward), share in leverage.items())
    return round(max(shifts, default=0), DIGITS - 2) >= round(margin(chosen, rejected), DIGITS - 2)


@dataclass(frozen=True, slots=True)
class CandidateSet:
    shown: list[Candidate]
    right: Candidate
    rival: Candidate  # the wrong one with the most votes

    @property
    def margin(self) -> float:
        return round((self.right.grade.reward or 0.0) - (self.rival.grade.reward or 0.0), DIGITS)

    def reply(self, candidate: Candidate) -> str:
        return str(self.shown.index(candidate) + 1)


def candidate_sets(assignment: CreditAssignment, sets: int, seed: int) -> Iterator[CandidateSet]:
    """Up to `sets` sets of candidates, each of another size, and each in all of its rotations.

    So the right one stands in every position equally often, and so does its rival.
    """
    rights = [each for each in assignment.candidates if each.grade.correct and not each.grade.flags]
    wrongs = [each for each in assignment.candidates if not each.grade.correct]
    sizes = range(2, min(len(wrongs) + 1, MOST_CANDIDATES) + 1) if rights else ()
    for size in sorted(sizes, key=lambda each: number(seed, assignment.tree.task.task_id, each))[:sets]:
        right = shuffled(rights, seed, "right", size)[0]
        others = shuffled(wrongs, seed, "wrong", size)[: size - 1]
        order = shuffled([right, *others], seed, "order", size)
        for turn in range(size):
            yield CandidateSet(order[turn:] + order[:turn], right, max(others, key=lambda each: each.votes))


def _distinct_descendants(assignment: CreditAssignment, group: Sequence[ScoredSample]) -> list[Descendants]:
    """Of the first `k` members. Those that lead to the same prompts share their luck, and count once."""
    members = {
        assignment.endings(each.sample.sample_id): each.sample for each in group if not each.sample.extra
    }
    return [assignment.descendants(sample.sample_id) for sample in members.values()]


def spread(members: Sequence[Descendants]) -> float | None:
    """An unbiased estimate of the variance of the members' true values, so 0 on average where none differs.

    It asks whether a member that is ahead in one draw is also ahead in another. None without two draws.
    """
    draws = min((each.first for each in members if each.stage), default=2)
    if len(members) < 2 or draws < 2:
        return None
    table = [each.head(draws) for each in members]
    means = [fmean(column) for column in zip(*table, strict=True)]
    ahead = [[value - mean for value, mean in zip(row, means, strict=True)] for row in table]
    agreement = sum(sum(row) ** 2 - sum(each**2 for each in row) for row in ahead)
    return round(agreement / (draws * (draws - 1) * (len(members) - 1)), 12)


def noise(members: Sequence[Descendants]) -> float:
    """The variance of one draw around its own member's true value. With `spread`, it makes up all of it."""
    return fmean(variance(each.values[: each.first]) if each.first > 1 else 0.0 for each in members)


def is_found(total: float, squares: float, tasks: int, tests: int) -> bool:
    """From the sum of each task's `spread`, their squares, and the number that are not 0.

    Tasks are independent, so this is a one-sided test of their mean. `tests` share the allowed false alarms.
    """
    if not tasks:
        return False
    return total / math.sqrt(squares) - 1 / math.sqrt(tasks) > NormalDist().inv_cdf(1 - FALSE_ALARMS / tests)


def beats_luck(pairs: int, chance_pairs: float) -> bool:
    """Whether tests were settled far more often than by luck, even if that was underestimated by half."""
    expected = 2 * chance_pairs + 1
    return pairs > expected + 3 * math.sqrt(expected)


def is_noise(rules: PairSet, pairs: int, chance_pairs: float) -> bool:
    """Whether a set that wants sure pairs has no more than luck may give. It then exports none."""
    return bool(rules.confidence) and 0 < pairs <= chance_pairs + 3 * math.sqrt(chance_pairs)


def _pairs_by_luck(assignment: CreditAssignment, group: Sequence[ScoredSample], rules: PairSet) -> float:
    """How many pairs this group would give on average if its draws had nothing to do with its members."""
    endings = [assignment.endings(each.sample.sample_id) for each in group]
    descendants = {
        ending: assignment.descendants(each.sample.sample_id)
        for ending, each in zip(endings, group, strict=True)
    }
    pool = [value for each in descendants.values() if each.stage for value in each.values[: each.first]]
    if not pool or len({*pool, *(each.score for each in group)}) == 1:
        return 0.0
    if rules.confidence:
        found = contest(assignment, group, rules)
        if not (found and found.test):
            return 0.0
        ahead, behind = (sum(side.head(found.test.first)) for side in found.descendants)
        low, high = min(0, *pool), max(1, *pool)
        rate = min(max(round((fmean(pool) - low) / (high - low), 1), 0.1), 0.9)
        return luck_after_a_lead(found.test, rate) if ahead > behind else 0.0
    chance, pairs = random.Random(number(group[0].sample.group_id)), 0
    for _ in range(SHUFFLES):
        dealt = iter(chance.sample(pool, len(pool)))
        scores = {
            ending: round(fmean(next(dealt) for _ in range(each.first)), 12) if each.stage else each.values[0]
            for ending, each in descendants.items()
        }
        shuffled = [replace(each, score=scores[ending]) for ending, each in zip(endings, group, strict=True)]
        pairs += len(choose_pairs(shuffled, rules, seed=0))
    return pairs / SHUFFLES
