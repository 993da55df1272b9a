"""Builds every pair set of a shard, and counts what tells how far to trust each."""

import typing
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollmill.core.config.stages import PairSet
from rollmill.core.records import Leaf, Pair, PairYield
from rollmill.exports.evidence import distinct_sequels, noise, pairs_by_luck, spread
from rollmill.exports.lineups import lineups
from rollmill.rollout.credit import DIGITS, Ledger
from rollmill.rollout.groups import ScoredSample, choose_pairs, contest, groups_of, margin, needs_duel


class PairBuilder:
    def __init__(self, rules: PairSet, seed: int) -> None:
        self.rules, self._seed = rules, seed
        self._counts: dict[str, float] = Counter()  # type: ignore[assignment]

    def pairs_of(self, ledger: Ledger) -> list[Pair]:
        if ledger.tree.selector and ledger.tree.selector.name == self.rules.stage:
            return self._from_lineups(ledger)
        found = []
        groups, leaves = groups_of(ledger, self.rules), {leaf.path: leaf for leaf in ledger.leaves}
        for group in groups:
            signal = len({each.score for each in group}) > 1
            pairs, draws = self._choose(ledger, group)
            signal |= bool(pairs)  # a duel reads other draws than the first values do
            self._count(groups=1, groups_without_signal=not signal, groups_with_pairs=bool(pairs))
            for chosen, rejected in pairs:
                single_leaf = self.rules.signal == "reward" or (
                    draws is None and _hangs_on_one_answer(chosen, rejected, leaves)
                )
                found.append(replace(self._pair(ledger, chosen, rejected, draws), single_leaf=single_leaf))
                self._count(
                    pairs=1,
                    chosen_longer=len(chosen.text) > len(rejected.text),
                    same_length=len(chosen.text) == len(rejected.text),
                    chosen_characters=len(chosen.text),
                    rejected_characters=len(rejected.text),
                    single_leaf=single_leaf,
                    inverted=bool(rejected.grade.correct and not chosen.grade.correct),
                    cross_prompt=found[-1].cross_prompt,
                )
        self._count_cost(ledger)
        if self.rules.signal == "value":
            self._count_evidence(ledger, groups)
        return found

    def pair_yield(self) -> PairYield:
        kinds = {name: kind for name, kind in typing.get_type_hints(PairYield).items() if name != "pair_set"}
        return PairYield(
            pair_set=self.rules.name, **{name: kind(self._counts[name]) for name, kind in kinds.items()}
        )

    def _from_lineups(self, ledger: Ledger) -> list[Pair]:
        """A selector's group is its task's candidates, and each side of a pair is the number of one."""
        found = list(lineups(ledger, self.rules.max_per_group, self._seed))
        signal = len({each.grade.correct for each in ledger.entrants}) > 1
        self._count(groups=1, groups_without_signal=not signal, groups_with_pairs=bool(found))
        self._count(
            **dict.fromkeys(("pairs", "same_length", "chosen_characters", "rejected_characters"), len(found))
        )
        return [
            Pair(
                pair_set=self.rules.name,
                task_id=ledger.tree.task.task_id,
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
            for each in found
        ]

    def _choose(
        self, ledger: Ledger, group: Sequence[ScoredSample]
    ) -> tuple[list[tuple[ScoredSample, ScoredSample]], int | None]:
        """The pairs and, for a duel, the draws that settled it."""
        if not needs_duel(ledger, group, self.rules):
            return choose_pairs(group, self.rules, self._seed), None
        found = contest(ledger, group, self.rules)
        if not found or found.state != "settled" or margin(*found.sides) < self.rules.min_margin:
            return [], None
        return [found.sides], found.draws

    def _pair(self, ledger: Ledger, chosen: ScoredSample, rejected: ScoredSample, draws: int | None) -> Pair:
        def evidence(side: ScoredSample) -> list[float]:
            if self.rules.signal == "reward":
                return [side.score]
            sequels = ledger.sequels(side.sample.sample_id)
            return sequels.values[: draws or sequels.first]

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

    def _count_cost(self, ledger: Ledger) -> None:
        names = [stage.name for stage in ledger.tree.stages]
        depth = names.index(self.rules.stage) if self.rules.stage in names else len(names)
        needed = names[depth : None if self.rules.signal == "value" else depth + 1]
        samples = [sample for sample in ledger.tree.samples.values() if sample.stage in needed]
        self._count(samples=len(samples), tokens=sum(sample.completion_tokens or 0 for sample in samples))

    def _count_evidence(self, ledger: Ledger, groups: Sequence[Sequence[ScoredSample]]) -> None:
        total = 0.0
        for group in groups:
            members = distinct_sequels(ledger, group)
            found, certain = spread(members), {each.values[0] for each in members if not each.stage}
            total += found or 0
            self._count(
                tested_groups=found is not None,
                noise=0 if found is None else noise(members),
                certain_differences=len(certain) > 1,
                chance_pairs=pairs_by_luck(ledger, group, self.rules),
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
