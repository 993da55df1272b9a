"""Carries answers down a tree and rewards up it: each sample's credit, and each task's scores and vote."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from rollmill.core.records import Credit, Leaf, Standing, TaskScore
from rollmill.rollout.tree import TaskTree

# Equal means must compare equal however their terms were ordered, or noise would make a pair.
DIGITS = 12

Standings = list[dict[str, Standing]]  # each stage's, by path


def standings_of(tree: TaskTree) -> Standings:
    """Each node's share of its task, and the answer that stands there."""
    standings: Standings = []
    for stage, level in zip(tree.stages, tree.levels, strict=True):
        siblings, placed = Counter(node.parent for node in level.values()), {}
        for path, node in level.items():
            above = standings[-1][node.parent] if node.parent else None
            draft_id = above.answer_id if above else None
            answer_id = node.sample_id if node.sample_id and stage.output == "answer" else draft_id
            placed[path] = Standing(
                task_id=node.task_id,
                stage=node.stage,
                path=path,
                parent=node.parent,
                group_id=node.group_id,
                sample_id=node.sample_id,
                weight=(above.weight if above else 1.0) / siblings[node.parent],
                answer_id=answer_id,
                correct=tree.grades[answer_id].correct if answer_id else None,
                draft_id=draft_id,
                draft_correct=above.correct if above else None,
            )
        standings.append(placed)
    return standings


def leaves_of(tree: TaskTree, standings: Standings) -> list[Leaf]:
    leaves = []
    for lineage in tree.lineages():
        end = standings[-1][lineage[-1].path]
        leaves.append(
            Leaf(
                task_id=tree.task.task_id,
                path=end.path,
                sample_ids=[node.sample_id for node in lineage if node.sample_id],
                final_id=end.answer_id,
                reward=_reward(tree, end),
                correct=bool(end.correct),
                weight=end.weight,
            )
        )
    return leaves


def credit_of(tree: TaskTree, standings: Standings, leaves: Sequence[Leaf]) -> Iterator[Credit]:
    """One row a sample, however many nodes share it."""
    below: dict[str, dict[str, list[Leaf]]] = defaultdict(lambda: defaultdict(list))
    drafts: dict[str, str | None] = {}
    for lineage, leaf in zip(tree.lineages(), leaves, strict=True):
        for node, level in zip(lineage, standings, strict=True):
            if node.sample_id:
                below[node.sample_id][node.path].append(leaf)
                drafts.setdefault(node.sample_id, level[node.path].draft_id)
    for sample_id, grade in tree.grades.items():
        nodes = below[sample_id].values()
        yield Credit(
            task_id=grade.task_id,
            stage=grade.stage,
            group_id=grade.group_id,
            sample_id=sample_id,
            reward=grade.reward,
            value=round(fmean([_mean_reward(node_leaves) for node_leaves in nodes]), DIGITS),
            draft_id=drafts[sample_id],
            leaves=[leaf.path for node_leaves in nodes for leaf in node_leaves],
        )


def scores_of(tree: TaskTree, standings: Standings, *, votes: bool) -> Iterator[TaskScore]:
    """A row for each stage that answers."""
    answering = [at for at, stage in enumerate(tree.stages) if stage.output == "answer"]
    # Only a first stage's samples are independent, and only those of one temperature are alike.
    first = [
        tree.samples[each.sample_id] for level in standings[:1] for each in level.values() if each.sample_id
    ]
    hottest = max((sample.temperature for sample in first), default=0)
    draws = [bool(tree.grades[each.sample_id].correct) for each in first if each.temperature == hottest]
    for at in answering if draws else ():
        level = list(standings[at].values())
        total, winner = sum(each.weight for each in level), vote(tree, level) if votes else None
        yield TaskScore(
            task_id=tree.task.task_id,
            stage=tree.stages[at].name,
            is_first=at == answering[0],
            is_final=at == answering[-1],
            accuracy=round(sum(each.weight for each in level if each.correct) / total, DIGITS),
            reward=round(sum(each.weight * _reward(tree, each) for each in level) / total, DIGITS),
            oracle=any(each.correct for each in level),
            vote=winner.correct if winner else None,
            voted_id=winner.answer_id if winner else None,
            draws=len(draws),
            correct_draws=sum(draws),
        )


def vote(tree: TaskTree, level: Sequence[Standing]) -> Standing:
    """The first node of the result with the most weight. An answer that gave no result has none."""
    grades = (tree.grades.get(each.answer_id or "") for each in level)
    results = [grade.result_digest if grade and grade.status == "ok" else None for grade in grades]
    support: dict[str | None, float] = defaultdict(float)
    for each, result in zip(level, results, strict=True):
        support[result] += each.weight if result else 0
    return max(zip(level, results, strict=True), key=lambda pair: round(support[pair[1]], 9))[0]


def _reward(tree: TaskTree, standing: Standing) -> float:
    return (tree.grades[standing.answer_id].reward if standing.answer_id else None) or 0.0


def _mean_reward(leaves: Sequence[Leaf]) -> float:
    """Weights halve and third with each level, so this is the mean of means."""
    return sum(leaf.reward * leaf.weight for leaf in leaves) / sum(leaf.weight for leaf in leaves)
