"""Builds every pair set of a shard, and counts what tells how far to trust each."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rollmill.core.config.stages import PairSet
from rollmill.core.records import Credit, Leaf, Pair, PairYield
from rollmill.rollout.credit import DIGITS
from rollmill.rollout.stored import Shard
from rollmill.rollout.tree import ByTask, TaskTree, task_trees
from rollmill.signals.pairing import Candidate, choose_pairs, margin
from rollmill.store.tables import write_rows


def write_pairs(shard: Shard) -> None:
    builders = [PairBuilder(rules, shard.config.seed) for rules in shard.config.pairs]
    all_credit, all_leaves = ByTask(shard.credit()), ByTask(shard.leaves())
    for tree in task_trees(shard, shard.config.stages):
        credit, leaves = all_credit.take(tree.task.task_id), all_leaves.take(tree.task.task_id)
        if tree.task.trainable:
            for builder in builders:
                builder.add(tree, credit, leaves)
    for builder in builders:
        write_rows(shard.pair_path(builder.rules.name, "pairs"), Pair, builder.pairs)
        write_rows(shard.pair_path(builder.rules.name, "pair_yield"), PairYield, [builder.pair_yield()])


class PairBuilder:
    def __init__(self, rules: PairSet, seed: int) -> None:
        self.rules, self._seed = rules, seed
        self.pairs: list[Pair] = []
        self._counts = Counter[str]()

    def add(self, tree: TaskTree, credit: Sequence[Credit], leaves: Sequence[Leaf]) -> None:
        by_path = {leaf.path: leaf for leaf in leaves}
        for group in self._groups(tree, credit):
            signal = len({candidate.score for candidate in group}) > 1
            pairs = choose_pairs(group, self.rules, self._seed) if signal else []
            self._counts.update(groups=1, groups_without_signal=not signal, groups_with_pairs=bool(pairs))
            for chosen, rejected in pairs:
                self.pairs.append(self._pair(chosen, rejected))
                self._counts.update(
                    pairs=1,
                    chosen_longer=len(chosen.text) > len(rejected.text),
                    chosen_characters=len(chosen.text),
                    rejected_characters=len(rejected.text),
                    single_leaf=self.rules.signal == "reward"
                    or _hangs_on_one_answer(chosen, rejected, by_path),
                    inverted=bool(rejected.grade.correct and not chosen.grade.correct),
                    cross_prompt=self.pairs[-1].cross_prompt,
                )

    def pair_yield(self) -> PairYield:
        counted = (field.name for field in dataclasses.fields(PairYield) if field.name != "pair_set")
        return PairYield(pair_set=self.rules.name, **{name: int(self._counts[name]) for name in counted})

    def _groups(self, tree: TaskTree, credit: Sequence[Credit]) -> Iterable[list[Candidate]]:
        groups: dict[str | None, list[Candidate]] = defaultdict(list)
        for row in credit:
            if row.stage == self.rules.stage:
                groups[row.draft_id if self.rules.within == "draft" else row.group_id].append(
                    Candidate(
                        sample=tree.samples[row.sample_id],
                        grade=tree.grades[row.sample_id],
                        credit=row,
                        score=row.value if self.rules.signal == "value" else row.reward or 0.0,
                        draft_correct=tree.grades[row.draft_id].correct if row.draft_id else None,
                    )
                )
        return groups.values()

    def _pair(self, chosen: Candidate, rejected: Candidate) -> Pair:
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
        )


def _hangs_on_one_answer(chosen: Candidate, rejected: Candidate, leaves: Mapping[str, Leaf]) -> bool:
    """Whether another outcome of one final answer, in all the leaves that share it, would undo the pair."""
    leverage: dict[tuple[str | None, float], float] = defaultdict(float)
    for sign, side in ((1, chosen), (-1, rejected)):
        below = [leaves[path] for path in side.credit.leaves]
        total = sum(leaf.weight for leaf in below)
        for leaf in below:
            leverage[leaf.final_id, leaf.reward] += sign * leaf.weight / total
    worst = max(share * (reward if share > 0 else reward - 1) for (_, reward), share in leverage.items())
    return round(worst, DIGITS - 2) >= round(margin(chosen, rejected), DIGITS - 2)
