"""Writes what each finished tree says of its samples and its task."""

from rollmill.core.records import Credit, Leaf, Standing, TaskScore
from rollmill.environments.loader import Environments
from rollmill.rollout.credit import credit_of, leaves_of, scores_of, standings_of
from rollmill.rollout.stored import Shard
from rollmill.rollout.tree import task_trees
from rollmill.store.tables import TableWriter


def write_credit(shard: Shard) -> None:
    with (
        Environments.of(shard.config) as environments,
        TableWriter(shard.tree_path("standings"), Standing) as all_standings,
        TableWriter(shard.tree_path("leaves"), Leaf) as all_leaves,
        TableWriter(shard.tree_path("credit"), Credit) as all_credit,
        TableWriter(shard.tree_path("scores"), TaskScore) as all_scores,
    ):
        for tree in task_trees(shard, shard.config.stages):
            standings = standings_of(tree)
            leaves = leaves_of(tree, standings)
            all_standings.add(each for level in standings for each in level.values())
            all_leaves.add(leaves)
            all_credit.add(credit_of(tree, standings, leaves))
            all_scores.add(scores_of(tree, standings, votes=environments[tree.task.environment].votes))
