"""Which rounds and arms are compared, and on what."""

import itertools
from collections.abc import Iterator
from typing import Literal

from rollmill.core.plan import Plan, Round, Tree
from rollmill.core.task import TRAIN_SPLIT
from rollmill.report.duck import Connection, literal
from rollmill.report.figures import Comparison
from rollmill.report.statistics import Cluster, paired_difference


def comparisons(connection: Connection, plan: Plan) -> Iterator[Comparison]:
    """Reads the table that `clustered.sql` makes."""
    for tree in plan.trees:
        for kind, other in _rivals(plan, tree.round) if tree.split != TRAIN_SPLIT else ():
            rows = connection.execute(
                "SELECT round(sum(change), 9), count(*), count_if(change > 0), count_if(change < 0) FROM ("
                "SELECT new.cluster, new.accuracy - old.accuracy AS change "
                "FROM clustered AS new JOIN clustered AS old USING (task_id) "
                f"WHERE new.tree = {literal(tree.name)} "
                f"AND old.tree = {literal(Tree(other, tree.split, tree.greedy).name)}) GROUP BY cluster"
            ).fetchall()
            if rows:
                found = paired_difference(
                    [Cluster(*row[:2]) for row in rows],
                    improved=sum(row[2] for row in rows),
                    worsened=sum(row[3] for row in rows),
                )
                yield Comparison(
                    kind=kind,
                    round=tree.round.name,
                    against=other.name,
                    split=tree.split,
                    greedy=tree.greedy,
                    **vars(found),
                )


def _rivals(plan: Plan, round_: Round) -> Iterator[tuple[Literal["previous", "first", "arms"], Round]]:
    if round_ != plan.rounds[0]:
        yield "previous", round_.previous
    if round_.index > 1:
        yield "first", Round(0)
    for earlier in itertools.takewhile(lambda each: each != round_, plan.rounds):
        if earlier.index == round_.index:
            yield "arms", earlier
