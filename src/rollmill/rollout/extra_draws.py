"""Where to draw beyond `k`: `undecided` asks for samples, and the `Allocator` grants what the budget allows.

Both read samples by their index, never by their arrival, so a config gives the same tree on any machine.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rollmill.core.config.references import mixed_stages
from rollmill.core.config.stages import PairSet, Stage
from rollmill.core.ids import number
from rollmill.core.plan import Plan, RolloutSet
from rollmill.core.records import Node
from rollmill.rollout.credit import CreditAssignment
from rollmill.rollout.groups import (
    ScoredSample,
    contest,
    groups_of,
    independent_pairs,
    is_mixed,
    margin,
    needs_test,
)
from rollmill.rollout.tree import TaskTree, extra_node

# One at a time wastes nothing. A long run of failures earns larger steps, which save round trips.
DRAWS_PER_STEP = 16
FEWEST_GRANTED, SHARE_GRANTED = 256, 0.25  # at once: enough to fill an engine, few enough to be choosy
MARGIN = 2  # a budget in tokens sets aside this many usual replies for each one that it grants
_PLACE = ("task_id", "stage", "path", "parent", "group_id", "sample_id", "extra")


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """Extra samples that are of use only together."""

    nodes: tuple[Node, ...]
    with_descendants: bool  # whether the later stages are grown below them
    chance: float  # roughly, that they give a pair
    is_mixed: bool  # whether the group's members already differ, which a budget serves first
    further: int = 0  # the most samples that the group may ask for after these


def undecided(tree: TaskTree, pair_sets: Sequence[PairSet], mixed: Sequence[str] = ()) -> list[SampleRequest]:
    """`mixed` names the stages whose groups should hold two different rewards, pair or no pair."""
    stages, assignment, requests = (
        {stage.name: stage for stage in tree.stages},
        CreditAssignment(tree),
        list[SampleRequest](),
    )
    for rules in (each for each in pair_sets if each.stage in stages):
        stage = stages[rules.stage]
        is_own = rules.signal == "reward" or stage is tree.stages[-1]
        for group in _first_groups(assignment, rules):
            if needs_test(assignment, group, rules):
                requests += _for_a_test(assignment, group, rules)
            elif (pairs := independent_pairs(group, rules)) < rules.max_per_group:
                requests += _for_more_members(assignment, group, stage, pairs, with_descendants=not is_own)
    for name in (each for each in mixed if each in stages):
        for group in _first_groups(assignment, PairSet(name=name, stage=name)):
            if not is_mixed(group):
                requests += _for_more_members(assignment, group, stages[name], 0, with_descendants=False)
    return [request for request in requests if not _is_granted(tree, request)]


def _is_granted(tree: TaskTree, request: SampleRequest) -> bool:
    """Such a request would add nothing, and so be made again for ever."""
    if request.with_descendants:
        return all(node.path in tree.levels[node.path.count(".")] for node in request.nodes)
    return all(node.sample_id in tree.slots for node in request.nodes)


def _first_groups(assignment: CreditAssignment, rules: PairSet) -> Iterator[list[ScoredSample]]:
    """A group that exists only below an extra sample asks for nothing, or the costs would multiply."""
    groups = groups_of(assignment, rules)
    return (group for group in groups if not assignment.places[group[0].sample.sample_id][0].extra)


def _for_more_members(
    assignment: CreditAssignment,
    group: Sequence[ScoredSample],
    stage: Stage,
    pairs: int,
    *,
    with_descendants: bool,
) -> Iterator[SampleRequest]:
    eldest = {each.sample.group_id: each.sample for each in reversed(group)}
    most = stage.max_k or 0
    most = assignment.tree.task.first_draws(most) if stage is assignment.tree.stages[0] else most
    for group_id, sample in reversed(eldest.items()):
        drawn = 1 + max(each.sample.index for each in group if each.sample.group_id == group_id)
        indices = range(drawn, min(drawn + max(drawn // DRAWS_PER_STEP, 1), most))
        if indices and sample.finish_reason != "context" and any(stage.temperatures):
            nodes = tuple(extra_node(assignment.places[sample.sample_id][0], index) for index in indices)
            # By Laplace's rule of succession: the scarcer side has shown one new text for each pair.
            chance = len(nodes) * (pairs + 1) / (len(group) + 2)
            yield SampleRequest(nodes, with_descendants, chance, pairs > 0, further=most - indices.stop)


def _for_a_test(
    assignment: CreditAssignment, group: Sequence[ScoredSample], rules: PairSet
) -> Iterator[SampleRequest]:
    if (found := contest(assignment, group, rules)) and found.state == "open":
        nodes = tuple(s.following for s in found.descendants if s.following and len(s.values) <= found.draws)
        yield SampleRequest(
            nodes, with_descendants=True, chance=found.chance, is_mixed=margin(*found.sides) > 0
        )


@dataclass(frozen=True)
class _Waiting:
    tree: TaskTree
    requests: list[SampleRequest]
    usual_tokens: dict[str, float]  # of a reply, by stage
    granted: asyncio.Future[list[SampleRequest]]


class Allocator:
    """Under a budget it decides only when all `tasks` have ended or wait, so that timing has no say."""

    def __init__(self, plan: Plan, tree: RolloutSet, names: Collection[str], tasks: int = 0) -> None:
        self._names, self._pair_sets = names, plan.asking_for_more(tree, names)
        self._mixed = [n for n in mixed_stages(plan.config) if n in names and plan.stage(tree, n).is_adaptive]
        self.is_adaptive = bool(self._pair_sets or self._mixed)
        self.budget = plan.config.budget if self.is_adaptive else None
        self.spent = self.refused = 0  # `refused` counts the requests that were left when it ran out
        self._tasks, self._ended, self._waiting = tasks, set[str](), list[_Waiting]()
        self._spent_by_task: dict[str, int] = {}

    def wanted(self, tree: TaskTree) -> list[SampleRequest]:
        if not self.is_adaptive or not tree.task.trainable:  # a task in no export would pay for nothing
            return []
        requests = undecided(tree, self._pair_sets, self._mixed)
        return [each for each in requests if any(node.stage in self._names for node in each.nodes)]

    async def grant(self, tree: TaskTree) -> list[SampleRequest]:
        """Some of what the tree wants, or nothing once no more can be paid for."""
        requests = self.wanted(tree)
        if not self.budget or not requests:
            self.end(tree)
            return requests
        lengths = defaultdict(list)
        for sample in tree.samples.values():
            lengths[sample.stage].append(sample.generated_tokens)
        usual = {stage: fmean(each) for stage, each in lengths.items()}
        self._waiting.append(waiting := _Waiting(tree, requests, usual, asyncio.Future()))
        self._charge(tree)
        return await waiting.granted

    def end(self, tree: TaskTree) -> None:
        """The tree asks for no more, so nobody need wait for it."""
        if self.budget and tree.task.task_id not in self._ended:
            self._ended.add(tree.task.task_id)
            self._charge(tree)

    def _charge(self, tree: TaskTree) -> None:
        assert self.budget
        cost = sum(each.generated_tokens if self.budget.tokens else 1 for each in tree.samples.values())
        self.spent += cost - self._spent_by_task.get(tree.task.task_id, 0)
        self._spent_by_task[tree.task.task_id] = cost
        if self._waiting and len(self._waiting) + len(self._ended) == self._tasks:
            self._decide(self.budget.limit - self.spent)

    def _decide(self, left: float) -> None:
        waiting, self._waiting = self._waiting, []
        overall = {
            stage: fmean(each.usual_tokens[stage] for each in waiting if stage in each.usual_tokens)
            for stage in {stage for each in waiting for stage in each.usual_tokens}
        }
        priced = []
        for each in waiting:
            likely = {stage: MARGIN * max(own, overall[stage]) for stage, own in each.usual_tokens.items()}
            priced += [
                (request, self._cost(each.tree, request, {}), self._cost(each.tree, request, likely))
                for request in each.requests
            ]
        priced.sort(key=lambda each: (not each[0].is_mixed, -each[0].chance / each[1], _lot(each[0])))
        chosen, most = set[SampleRequest](), max(FEWEST_GRANTED, SHARE_GRANTED * len(priced))
        held_back = 0.0  # for the next draws of the mixed groups
        for request, at_most, set_aside in priced:
            # Setting aside `max_tokens` for each would leave a server nearly idle. The last must fit whole.
            fits = at_most <= (left if request.is_mixed else left - held_back)
            if fits and request not in chosen and len(chosen) < most:
                left -= set_aside
                held_back += request.is_mixed * set_aside * request.further / len(request.nodes)
                chosen.add(request)
        self.refused = 0 if chosen else self.refused + len(priced)
        for each in waiting:
            if (own := [request for request in each.requests if request in chosen]) or not chosen:
                each.granted.set_result(own)
            else:
                self._waiting.append(each)

    def _cost(self, tree: TaskTree, request: SampleRequest, lengths: Mapping[str, float]) -> float:
        """If each reply has its stage's length in `lengths`, or else is as long as it may be."""
        assert self.budget
        total = 0.0
        for node in request.nodes:
            depth, count = node.path.count("."), 1
            for at, stage in enumerate(tree.stages[depth : None if request.with_descendants else depth + 1]):
                count *= stage.k if at and not stage.paired_with else 1
                tokens = min(
                    stage.turn_limit * stage.max_tokens,
                    (stage.many_turn and stage.max_episode_tokens) or math.inf,
                    lengths.get(stage.name, math.inf),
                )
                total += count * (tokens if self.budget.tokens else 1)
        return total


def _lot(request: SampleRequest) -> int:
    """Breaks ties. The fields are named, so that a new column of `Node` cannot change what is drawn."""
    places = [{name: getattr(node, name) for name in _PLACE} for node in request.nodes]
    return number(places, request.with_descendants)
