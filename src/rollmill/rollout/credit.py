"""Carries answers down a tree and rewards up it: each sample's credit, and each task's scores and vote.

Every mean is over the first `k` samples of each group. Extra ones were drawn because of how those turned
out, so a mean that held them would be biased.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from rollmill.core.config.stages import Stage
from rollmill.core.records import Credit, Leaf, Node, Standing, TaskScore
from rollmill.rollout.tree import TaskTree, extra_node

# Equal means must compare equal however their terms were ordered, or noise would make a pair.
DIGITS = 12


@dataclass(frozen=True, slots=True)
class Sequels:
    """The independent draws below a sample. Leaves that share a parent are not independent, so each draw is
    one sample of the next stage that chance decides, with the mean reward below it."""

    values: list[float]  # by index. If chance decides nothing below the sample, its one certain value
    first: int = 1  # how many of them every sample has
    stage: Stage | None = None  # that is drawn; None for a certain value
    model: Node | None = None  # a draw's node, which the next would resemble

    def head(self, count: int) -> list[float]:
        """The first draws, kept between 0 and 1. A certain value repeats for free."""
        return [
            min(max(each, 0.0), 1.0) for each in (self.values if self.stage else self.values * count)[:count]
        ]


class Ledger:
    """What one tree, as it stands, says of its samples."""

    def __init__(self, tree: TaskTree) -> None:
        self.tree = tree
        self.levels: list[list[Standing]] = []
        self.standings: dict[str, Standing] = {}  # by path
        self.places: dict[str, list[Standing]] = defaultdict(
            list
        )  # by sample, first those that are not extra
        self._children: dict[str | None, list[Standing]] = defaultdict(list)
        for stage, level in zip(tree.stages, tree.levels, strict=True):
            self._place(stage, list(level.values()))
        self._values: dict[str, float] = {}
        for placed in reversed(self.levels):
            for each in placed:
                if placed is self.levels[-1]:
                    self._values[each.path] = self._reward(each)
                elif below := [self._values[child.path] for child in self._first_children(each)]:
                    self._values[each.path] = fmean(below)

    def value(self, sample_id: str) -> float | None:
        """None for an extra sample below which nothing was grown."""
        places = self.places[sample_id]
        values = [self._values.get(each.path) for each in places if each.extra == places[0].extra]
        known = [value for value in values if value is not None]
        return round(fmean(known), DIGITS) if known else None

    def sequels(self, sample_id: str) -> Sequels:
        node = self.places[sample_id][0]
        while first := self._first_children(node):
            if any(each.sample_id and self.tree.samples[each.sample_id].temperature for each in first):
                by_path = {each.path: self._values.get(each.path) for each in self._children[node.path]}
                values = [self._values[each.path] for each in first]
                while (value := by_path.get(f"{node.path}.{len(values)}")) is not None and first[
                    0
                ].path.endswith(".0"):
                    values.append(value)
                return Sequels(values, len(first), self.tree.stages[first[0].path.count(".")], first[0])
            node = first[0]  # skipped, or greedy
        return Sequels([self._values[node.path]])

    def endings(self, sample_id: str) -> tuple[str | None, ...]:
        """The final answers below a sample. Samples that lead to the same prompts have the same."""
        nodes = [self.places[sample_id][0]]
        while below := [child for node in nodes for child in self._first_children(node)]:
            nodes = below
        return tuple(node.answer_id for node in nodes)

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [
            Leaf(
                task_id=end.task_id,
                path=end.path,
                sample_ids=[node.sample_id for node in self.tree.lineage(end) if node.sample_id],
                final_id=end.answer_id,
                reward=self._reward(end),
                correct=bool(end.correct),
                weight=end.weight,
            )
            for end in (self.levels[-1] if self.levels else ())
            if not end.extra
        ]

    @cached_property
    def credit(self) -> list[Credit]:
        """One row a sample, however many nodes share it."""
        below = defaultdict[str, list[str]](list)
        for leaf in self.leaves:
            for sample_id in leaf.sample_ids:
                below[sample_id].append(leaf.path)
        return [
            Credit(
                task_id=grade.task_id,
                stage=grade.stage,
                group_id=grade.group_id,
                sample_id=sample_id,
                reward=grade.reward,
                value=(grade.reward or 0.0) if (value := self.value(sample_id)) is None else value,
                draft_id=self.places[sample_id][0].draft_id,
                leaves=below[sample_id],
            )
            for sample_id, grade in self.tree.grades.items()
        ]

    def scores(self, *, votes: bool) -> Iterator[TaskScore]:
        """A row for each stage that answers."""
        tree, levels = self.tree, [[each for each in level if not each.extra] for level in self.levels]
        answering = [at for at, stage in enumerate(tree.stages) if stage.output == "answer"]
        # Only a first stage's samples are independent, and only those of one temperature are alike.
        first = [tree.samples[each.sample_id] for level in levels[:1] for each in level if each.sample_id]
        hottest = max((sample.temperature for sample in first), default=0)
        draws = [bool(tree.grades[each.sample_id].correct) for each in first if each.temperature == hottest]
        for at in answering if draws else ():
            level = levels[at]
            total, winner = sum(each.weight for each in level), self._vote(level) if votes else None
            yield TaskScore(
                task_id=tree.task.task_id,
                stage=tree.stages[at].name,
                is_first=at == answering[0],
                is_final=at == answering[-1],
                accuracy=round(sum(each.weight for each in level if each.correct) / total, DIGITS),
                reward=round(sum(each.weight * self._reward(each) for each in level) / total, DIGITS),
                oracle=any(each.correct for each in level),
                vote=winner.correct if winner else None,
                voted_id=winner.answer_id if winner else None,
                draws=len(draws),
                correct_draws=sum(draws),
            )

    def _place(self, stage: Stage, nodes: list[Node]) -> None:
        """Gives each node its share of the task, and the answer that stands there."""
        grades, placed = self.tree.grades, {node.sample_id for node in nodes}
        eldest = {node.group_id: node for node in reversed(nodes)}
        # An extra sample that was drawn only for its own reward has no stored node.
        unplaced = [
            s for s in self.tree.samples.values() if s.stage == stage.name and s.sample_id not in placed
        ]
        nodes += [extra_node(eldest[sample.group_id], sample.index) for sample in unplaced]
        siblings = Counter(node.parent for node in nodes if not node.extra)
        self.levels.append([])
        for node in nodes:
            above = self.standings[node.parent] if node.parent else None
            draft_id = above.answer_id if above else None
            answer_id = node.sample_id if node.sample_id and stage.output == "answer" else draft_id
            standing = self.standings[node.path] = Standing(
                task_id=node.task_id,
                stage=node.stage,
                path=node.path,
                parent=node.parent,
                group_id=node.group_id,
                sample_id=node.sample_id,
                extra=node.extra,
                weight=0.0 if node.extra else (above.weight if above else 1.0) / siblings[node.parent],
                answer_id=answer_id,
                correct=grades[answer_id].correct if answer_id else None,
                draft_id=draft_id,
                draft_correct=above.correct if above else None,
            )
            self.levels[-1].append(standing)
            self._children[node.parent].append(standing)
            if node.sample_id:
                self.places[node.sample_id].append(standing)

    def _first_children(self, node: Standing) -> list[Standing]:
        children = self._children.get(node.path, ())
        return [each for each in children if not (each.sample_id and self.tree.samples[each.sample_id].extra)]

    def _vote(self, level: Sequence[Standing]) -> Standing:
        """The first node of the result with the most weight. An answer that gave no result has none."""
        grades = (self.tree.grades.get(each.answer_id or "") for each in level)
        results = [grade.result_digest if grade and grade.status == "ok" else None for grade in grades]
        support: dict[str | None, float] = defaultdict(float)
        for each, result in zip(level, results, strict=True):
            support[result] += each.weight if result else 0
        return max(zip(level, results, strict=True), key=lambda pair: round(support[pair[1]], 9))[0]

    def _reward(self, standing: Standing) -> float:
        return (self.tree.grades[standing.answer_id].reward if standing.answer_id else None) or 0.0
