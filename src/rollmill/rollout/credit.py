"""Carries answers down a tree and rewards up it: each sample's credit, and each task's scores and vote.

Every mean is over the first `k` samples of each group. Extra ones were drawn because of how those turned
out, so a mean that held them would be biased.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from statistics import fmean

from rollmill.core.config.stages import Stage
from rollmill.core.records import Credit, Leaf, Node, NodeResult, TaskScore, slot
from rollmill.rollout.tournament import Candidate, candidates_of, survivors
from rollmill.rollout.tree import TaskTree, extra_node

# Equal means must compare equal however their terms were ordered, or noise would make a pair.
DIGITS = 12


@dataclass(frozen=True, slots=True)
class Descendants:
    """The independent draws below a sample. Leaves that share a parent are not independent, so each draw is
    one sample of the next stage that chance decides, with the mean reward below it."""

    values: list[float]  # by index. If chance decides nothing below the sample, its one certain value
    first: int = 1  # how many of them are among the first `k`
    most: int = 1  # that the stage may draw
    stage: Stage | None = None  # that is drawn; None for a certain value
    following: Node | None = None  # the next draw, if the stage may draw another

    def head(self, count: int) -> list[float]:
        """The first draws. A certain value repeats for free."""
        return (self.values if self.stage else self.values * count)[:count]


class CreditAssignment:
    """What one tree, as it stands, says of its samples."""

    def __init__(self, tree: TaskTree) -> None:
        self.tree = tree
        self.levels: list[list[NodeResult]] = []
        self.by_path: dict[str, NodeResult] = {}
        # By sample, first those that are not extra.
        self.places: dict[str, list[NodeResult]] = defaultdict(list)
        self._children: dict[str | None, list[NodeResult]] = defaultdict(list)
        for stage, level in zip(tree.stages, tree.levels, strict=True):
            self._place(stage, list(level.values()))
        self._values: dict[str, float] = {}
        self._descendants: dict[str, Descendants] = {}
        for placed in reversed(self.levels):
            for each in placed:
                if placed is self.levels[-1]:
                    self._values[each.path] = self._reward(each)
                elif below := self._values_below(each):
                    self._values[each.path] = fmean(below)
        for node in tree.matches.values():
            self._place_match(node)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """What a selector chooses from."""
        return candidates_of(self.tree, [end for level in self.levels[-1:] for end in level if not end.extra])

    def value(self, sample_id: str) -> float | None:
        """None for an extra sample below which nothing was grown."""
        places = self.places[sample_id]
        values = [self._values.get(each.path) for each in places if each.extra == places[0].extra]
        known = [value for value in values if value is not None]
        return round(fmean(known), DIGITS) if known else None

    def descendants(self, sample_id: str) -> Descendants:
        if sample_id not in self._descendants:
            self._descendants[sample_id] = self._descendants_of(self.places[sample_id][0])
        return self._descendants[sample_id]

    def endings(self, sample_id: str) -> tuple[str | None, ...]:
        """The final answers below a sample. Samples that lead to the same prompts have the same."""
        last = len(self.levels) - 1
        below = self._subtree(self.places[sample_id][0])
        return tuple(node.answer_id for node in below if node.path.count(".") == last)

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
            for each in leaf.sample_ids:
                below[each].append(leaf.path)
        return [
            Credit(
                task_id=grade.task_id,
                stage=grade.stage,
                group_id=grade.group_id,
                sample_id=sample_id,
                reward=grade.reward,
                value=(grade.reward or 0.0) if (value := self.value(sample_id)) is None else value,
                draft_id=self._draft_of(sample_id),
                leaves=below[sample_id],
            )
            for sample_id, grade in self.tree.grades.items()
        ]

    def scores(self, *, votes: bool) -> Iterator[TaskScore]:
        """A row for each stage that answers, and one for the selector."""
        tree, levels = self.tree, [[each for each in level if not each.extra] for level in self.levels]
        answering = [at for at, stage in enumerate(tree.stages) if stage.output == "answer"]
        # Only a first stage's samples are independent, and only those of one temperature are alike.
        first = [tree.samples[each.sample_id] for level in levels[:1] for each in level if each.sample_id]
        hottest = max((sample.temperature for sample in first), default=0)
        draws = [bool(tree.grades[each.sample_id].correct) for each in first if each.temperature == hottest]
        for at in answering if draws else ():
            level = levels[at]
            total, winner = sum(each.weight for each in level), self._vote(level) if votes else None
            score = TaskScore(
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
            if score.is_final and tree.selector:
                yield replace(score, is_final=False)
                score = self._chosen(score, tree.selector, self._vote(level))
            yield score

    def _chosen(self, last: TaskScore, selector: Stage, voted: NodeResult) -> TaskScore:
        """Where no answer ran there is no candidate, and the vote's stands."""
        left = survivors(self.tree, self.candidates)
        chosen = left[0].grade if left else self.tree.grades.get(voted.answer_id or "")
        return replace(
            last,
            stage=selector.name,
            is_first=False,
            accuracy=float(bool(chosen and chosen.correct)),
            reward=(chosen.reward if chosen else None) or 0.0,
            candidates=len(self.candidates),
            chosen_id=chosen.sample_id if chosen else None,
        )

    def _place_match(self, node: Node) -> None:
        """It has no weight and no leaves, so a selector changes no other sample's credit."""
        grade = self.tree.grades.get(node.sample_id or "")
        result = self.by_path[node.path] = NodeResult(
            **asdict(node),
            weight=0.0,
            answer_id=node.candidates[grade.choice - 1] if grade and grade.choice else None,
            correct=grade.correct if grade else None,
            draft_id=None,
            draft_correct=None,
        )
        self._values[node.path] = self._reward(result)
        if node.sample_id:
            self.places[node.sample_id].append(result)

    def _place(self, stage: Stage, nodes: list[Node]) -> None:
        """Gives each node its share of the task, and the answer that stands there."""
        grades, placed = self.tree.grades, {node.sample_id for node in nodes}
        eldest = {node.group_id: node for node in reversed(nodes)}
        # An extra sample that was drawn only for its own reward has no stored node.
        unplaced = [
            s for s in self.tree.samples.values() if s.stage == stage.name and s.sample_id not in placed
        ]
        nodes += self.tree.filled(extra_node(eldest[sample.group_id], sample.index) for sample in unplaced)
        siblings = Counter(node.parent for node in nodes if not node.extra)
        self.levels.append([])
        for node in nodes:
            above = self.by_path[node.parent] if node.parent else None
            draft_id = above.answer_id if above else None
            answer_id = node.sample_id if node.sample_id and stage.output == "answer" else draft_id
            result = self.by_path[node.path] = NodeResult(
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
            self.levels[-1].append(result)
            self._children[node.parent].append(result)
            if node.sample_id:
                self.places[node.sample_id].append(result)

    def _draft_of(self, own_id: str) -> str | None:
        """An extra sample belongs with the first of its group, below whichever node it was drawn."""
        sample = self.tree.samples[own_id]
        return self.places[self.tree.slots[slot(sample.group_id, 0)] if sample.extra else own_id][0].draft_id

    def _descendants_of(self, node: NodeResult) -> Descendants:
        while first := self._first_children(node):
            if any(map(self._is_chancy, first)):
                return self._draws(first)
            node = first[0]  # skipped, or greedy
        return Descendants([self._values[node.path]])

    def _draws(self, first: list[NodeResult]) -> Descendants:
        """One that repeats a prompt or a greedy reply, and so the luck, of an earlier one is passed over."""
        stage = self.tree.stages[first[0].path.count(".")]
        turns = stage.temperatures
        chancy = (index for index in range(stage.k, stage.most_draws) if turns[index % len(turns)])
        paths = {index: f"{first[0].parent}.{index}" for index in chancy}
        missing = next((index for index, path in paths.items() if path not in self._values), None)
        more = [self.by_path[path] for index, path in paths.items() if index < (missing or stage.most_draws)]
        values, seen, independent = list[float](), set[str](), 0
        for at, node in enumerate([*first, *more]):
            own = [self.tree.samples[each.sample_id] for each in self._subtree(node) if each.sample_id]
            luck = {each.cache_key for each in own if each.temperature or each is own[0]}
            if not luck & seen:
                seen |= luck
                values.append(self._values[node.path])
                independent += at < len(first)
        following = extra_node(first[0], missing) if missing else None
        return Descendants(values, independent, len(first) + len(paths), stage, following)

    def _subtree(self, node: NodeResult) -> list[NodeResult]:
        nodes = [node]
        for each in nodes:
            nodes += self._first_children(each)
        return nodes

    def _is_chancy(self, node: Node) -> bool:
        return bool(node.sample_id and self.tree.samples[node.sample_id].temperature)

    def _values_below(self, node: NodeResult) -> list[float]:
        """Empty unless all are known. Online RL grows the tree below only one node of a stage."""
        paths = [child.path for child in self._first_children(node)]
        return [self._values[path] for path in paths] if self._values.keys() >= set(paths) else []

    def _first_children(self, node: NodeResult) -> list[NodeResult]:
        children = self._children.get(node.path, ())
        return [each for each in children if not (each.sample_id and self.tree.samples[each.sample_id].extra)]

    def _vote(self, level: Sequence[NodeResult]) -> NodeResult:
        """The first node of the result with the most weight. An answer that gave no result has none."""
        grades = (self.tree.grades.get(each.answer_id or "") for each in level)
        results = [grade.result_digest if grade and grade.status == "ok" else None for grade in grades]
        support: dict[str | None, float] = defaultdict(float)
        for each, result in zip(level, results, strict=True):
            support[result] += each.weight if result else 0
        return max(zip(level, results, strict=True), key=lambda pair: round(support[pair[1]], 9))[0]

    def _reward(self, result: NodeResult) -> float:
        return (self.tree.grades[result.answer_id].reward if result.answer_id else None) or 0.0
