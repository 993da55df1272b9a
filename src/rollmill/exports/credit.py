"""Writes what each finished tree says of its samples and its task."""

from rollmill.core.records import Credit, Leaf, Standing, TaskScore
from rollmill.environments.loader import Environments
from rollmill.rollout.credit import Ledger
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
            ledger = Ledger(tree)
            all_standings.add(ledger.standings.values())
            all_leaves.add(ledger.leaves)
            all_credit.add(ledger.credit)
            all_scores.add(ledger.scores(votes=environments[tree.task.environment].votes))
