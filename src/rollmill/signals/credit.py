"""Carries the final rewards up the tree."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from rollmill.core.records import Credit, Leaf, Node
from rollmill.rollout.stored import Shard
from rollmill.rollout.tree import TaskTree, task_trees
from rollmill.store.tables import write_rows

# Equal means must compare equal however their terms were ordered, or noise would make a pair.
DIGITS = 12


def write_credit(shard: Shard) -> None:
    all_leaves: list[Leaf] = []

    def credit() -> Iterator[Credit]:
        for tree in task_trees(shard, shard.config.stages):
            leaves = leaves_of(tree)
            all_leaves.extend(leaves)
            yield from credit_of(tree, leaves)

    write_rows(shard.tree_path("credit"), Credit, credit())
    write_rows(shard.tree_path("leaves"), Leaf, all_leaves)


def leaves_of(tree: TaskTree) -> list[Leaf]:
    children = Counter(node.parent for level in tree.levels for node in level.values())
    leaves = []
    for lineage in tree.lineages():
        weight = 1.0
        for node in lineage:
            weight /= children[node.parent]
        final_id = _latest_answer(tree, lineage)
        final = tree.grades[final_id] if final_id else None
        leaves.append(
            Leaf(
                task_id=tree.task.task_id,
                path=lineage[-1].path,
                sample_ids=[node.sample_id for node in lineage if node.sample_id],
                final_id=final_id,
                reward=(final and final.reward) or 0.0,
                correct=bool(final and final.correct),
                weight=weight,
            )
        )
    return leaves


def credit_of(tree: TaskTree, leaves: Sequence[Leaf]) -> Iterator[Credit]:
    """One row a sample, however many nodes share it."""
    below: dict[str, dict[str, list[Leaf]]] = defaultdict(lambda: defaultdict(list))
    drafts: dict[str, str | None] = {}
    for lineage, leaf in zip(tree.lineages(), leaves, strict=True):
        for depth, node in enumerate(lineage):
            if node.sample_id:
                below[node.sample_id][node.path].append(leaf)
                if node.sample_id not in drafts:
                    drafts[node.sample_id] = _latest_answer(tree, lineage[:depth])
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


def _mean_reward(leaves: Sequence[Leaf]) -> float:
    """Weights halve and third with each level, so this is the mean of means."""
    return sum(leaf.reward * leaf.weight for leaf in leaves) / sum(leaf.weight for leaf in leaves)


def _latest_answer(tree: TaskTree, lineage: Sequence[Node]) -> str | None:
    for node, stage in reversed(list(zip(lineage, tree.stages, strict=False))):
        if node.sample_id and stage.output == "answer":
            return node.sample_id
    return None
