"""A selector's tournament: who takes part, who meets whom, and who wins. A pure function of the tree."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rollmill.core.ids import number
from rollmill.core.records import UNFINISHED_THOUGHT, Grade, Node, NodeResult
from rollmill.prompts.replies import parse_reply
from rollmill.prompts.templates import ShownCandidate
from rollmill.rollout.tree import TaskTree

_NUMBER = re.compile(r"(?<!\w)-?\d+(?:\.\d+)?", re.ASCII)  # not the 2 of a name, such as SQL's T2


@dataclass(frozen=True, slots=True)
class Candidate:
    """One distinct result, and the first answer that gave it. A template sees only what is `shown`."""

    grade: Grade
    votes: int

    @property
    def sample_id(self) -> str:
        return self.grade.sample_id

    @property
    def shown(self) -> ShownCandidate:
        # Not the feedback, which a user's environment may write with the target in hand.
        return ShownCandidate(
            answer=self.grade.answer or "", result=self.grade.preview or "", votes=self.votes
        )


def candidates_of(tree: TaskTree, ends: Sequence[NodeResult]) -> list[Candidate]:
    """The final answers that ran, ranked as the vote ranks them. `ends` holds no extra node."""
    first: dict[str, Grade] = {}
    weights: dict[str, float] = defaultdict(float)
    for end in ends:
        grade = tree.grades.get(end.answer_id or "")
        if grade and grade.status == "ok" and (result := grade.result_digest or grade.answer):
            first.setdefault(result, grade)
            weights[result] += end.weight
    one_vote = min((end.weight for end in ends), default=1)
    ranked = sorted(first, key=lambda result: (not first[result].result_digest, -round(weights[result], 9)))
    return [Candidate(first[result], round(weights[result] / one_vote)) for result in ranked]


def shuffled(candidates: Iterable[Candidate], *seed: object) -> list[Candidate]:
    """By the answers alone, so that a place says nothing of the votes or the order of sampling."""
    return sorted(candidates, key=lambda each: number(seed, each.grade.task_id, each.grade.answer))


def survivors(tree: TaskTree, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that have lost no match. The vote decides one whose replies are level or cannot be read."""
    picks: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for node in (each for each in tree.matches.values() if each.sample_id):
        choice = tree.grades[node.sample_id or ""].choice
        picks[tuple(node.candidates)].update([node.candidates[choice - 1]] if choice else [])
    losers = set[str]()
    for shown, picked in picks.items():
        ranked = [each.sample_id for each in candidates if each.sample_id in shown]
        losers |= set(shown) - {max(ranked, key=picked.__getitem__)}
    return [each for each in candidates if each.sample_id not in losers]


def next_matches(
    tree: TaskTree, candidates: Sequence[Candidate], size: int, seed: int
) -> list[list[Candidate]]:
    """The next round, in the order shown. One that is left over goes through without a match."""
    left = survivors(tree, candidates)
    order = shuffled(left, seed, len(left))
    return [order[start : start + size] for start in range(0, len(order) - 1, size)]


def grade_choices(tree: TaskTree, nodes: Iterable[Node]) -> list[Grade]:
    """A reply is graded as the candidate that it names. One that names none has no answer."""
    grades = []
    for node in (each for each in nodes if each.sample_id):
        sample = tree.samples[node.sample_id or ""]
        reply = parse_reply(sample.text, sample.open_thought)
        choice = read_choice(reply.content, len(node.candidates))
        grade = Grade(
            task_id=sample.task_id,
            stage=sample.stage,
            group_id=sample.group_id,
            sample_id=sample.sample_id,
            status="content_filter" if sample.finish_reason == "content_filter" else "no_sql",
            reward=0.0,
            correct=False,
            flags=[UNFINISHED_THOUGHT] if reply.unfinished else [],
        )
        if choice and grade.status == "no_sql":
            named = tree.grades[node.candidates[choice - 1]]
            own = {"stage": grade.stage, "group_id": grade.group_id, "sample_id": grade.sample_id}
            grade = replace(named, **own, choice=choice)  # type: ignore[arg-type]
        grades.append(grade)
    return grades


def read_choice(content: str, shown: int) -> int | None:
    """The last number, if it is that of a candidate."""
    numbers = _NUMBER.findall(content)
    return {str(each): each for each in range(1, shown + 1)}.get(numbers[-1].lstrip("0")) if numbers else None
