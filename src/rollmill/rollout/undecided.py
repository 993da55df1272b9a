"""Where to draw more. This is the only code that decides to spend beyond `k`.

It reads samples by their index, never by their arrival, so a config gives the same tree on any machine.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rollmill.core.config.stages import PairSet, Stage
from rollmill.core.records import Node
from rollmill.rollout.credit import Ledger
from rollmill.rollout.group_rewards import is_mixed
from rollmill.rollout.pairing import ScoredSample, choose_pairs, contest, groups_of, needs_duel
from rollmill.rollout.tree import TaskTree, extra_node

# One at a time wastes nothing. A long run of failures earns larger steps, which save round trips.
DRAWS_PER_STEP = 16


@dataclass(frozen=True, slots=True)
class Wish:
    """Extra samples that are of use only together."""

    nodes: tuple[Node, ...]
    with_sequels: bool  # whether the later stages are grown below them
    promise: float  # roughly, the chance that they give a pair


def undecided(tree: TaskTree, pair_sets: Sequence[PairSet], mixed: Sequence[str] = ()) -> list[Wish]:
    """`mixed` names the stages whose groups should hold two different rewards, pair or no pair."""
    stages, ledger, wishes = {stage.name: stage for stage in tree.stages}, Ledger(tree), list[Wish]()
    for rules in (each for each in pair_sets if each.stage in stages):
        stage = stages[rules.stage]
        is_own = rules.signal == "reward" or stage is tree.stages[-1]
        for group in _first_groups(ledger, rules):
            if needs_duel(ledger, group, rules):
                wishes += _for_a_duel(ledger, group, rules)
            elif not choose_pairs(group, rules, seed=0):
                wishes += _for_more_members(ledger, group, stage, with_sequels=not is_own)
    for name in (each for each in mixed if each in stages):
        for group in _first_groups(ledger, PairSet(name=name, stage=name)):
            if not is_mixed(group):
                wishes += _for_more_members(ledger, group, stages[name], with_sequels=False)
    return [wish for wish in wishes if not _is_granted(tree, wish)]


def _is_granted(tree: TaskTree, wish: Wish) -> bool:
    """Such a wish would add nothing, and so be made again for ever."""
    if wish.with_sequels:
        return all(node.path in tree.levels[node.path.count(".")] for node in wish.nodes)
    return all(node.sample_id in tree.samples for node in wish.nodes)


def _first_groups(ledger: Ledger, rules: PairSet) -> Iterator[list[ScoredSample]]:
    """A group that exists only below an extra sample asks for nothing, or the costs would multiply."""
    groups = groups_of(ledger, rules)
    return (group for group in groups if not ledger.places[group[0].sample.sample_id][0].extra)


def _for_more_members(
    ledger: Ledger, group: Sequence[ScoredSample], stage: Stage, *, with_sequels: bool
) -> Iterator[Wish]:
    eldest = {each.sample.group_id: each.sample for each in reversed(group)}
    most = stage.max_k or 0
    most = ledger.tree.task.first_draws(most) if stage is ledger.tree.stages[0] else most
    for group_id, sample in reversed(eldest.items()):
        drawn = 1 + max(each.sample.index for each in group if each.sample.group_id == group_id)
        indices = range(drawn, min(drawn + max(drawn // DRAWS_PER_STEP, 1), most))
        if indices and sample.finish_reason != "context" and any(stage.temperatures):
            nodes = tuple(extra_node(ledger.places[sample.sample_id][0], index) for index in indices)
            yield Wish(nodes, with_sequels, len(nodes) / (len(group) + 2))  # by Laplace's rule of succession


def _for_a_duel(ledger: Ledger, group: Sequence[ScoredSample], rules: PairSet) -> Iterator[Wish]:
    if (found := contest(ledger, group, rules)) and found.state == "open":
        nodes = tuple(s.following for s in found.sequels if s.following and len(s.values) <= found.draws)
        yield Wish(nodes, with_sequels=True, promise=found.promise)
