"""What a run would cost, found without starting an engine.

The tree is grown for real as far as the cache reaches. Below a sample that is still missing, every reply is
taken to differ and every `when` to hold, so those counts are upper bounds.
"""

import math
import shutil
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich.filesize import decimal

from rollmill.core.config import Config
from rollmill.core.config.models import Price
from rollmill.core.config.references import ancestors, drawn_for, mixed_stages
from rollmill.core.errors import InputError
from rollmill.core.plan import Plan, RolloutSet
from rollmill.core.progress import say
from rollmill.core.records import Sample
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.loader import Environments
from rollmill.rollout.dry_run import (
    CacheAlone,
    files_at_hand,
    grow_from_cache,
    idle_graders,
    is_placeholder,
    is_whole,
)
from rollmill.rollout.extra_draws import Allocator
from rollmill.rollout.prepare import print_audit, questions_of, tasks_of
from rollmill.rollout.tree import TaskTree

TASKS_AT_ONCE = 1000
TOKENISED_PROMPTS = 50  # of each batch and stage; the others are scaled by their length
CHARACTERS_PER_TOKEN = 3.0  # without a tokenizer
BLOCK_CHARACTERS = 64  # about the 16 tokens by which vLLM shares a prefix
BLOCKS_KEPT = 200_000


@dataclass
class Cost:
    tree: str
    stage: str
    generations: int = 0  # samples, or episodes
    cached: int = 0
    prompt_tokens: int = 0  # of the distinct prompts that are still to be sampled
    computed_tokens: int = 0  # of those, all but the starts that an earlier prompt of the same weights has
    exact: bool = True
    most: int = 0  # generations, if every group draws all the extra ones that it may
    # Of the new generations, where the model has a `price`.
    least_money: float | None = None  # for the prompts alone
    most_money: float | None = None  # if every reply fills `max_tokens` and is asked for on its own
    money_each: float = 0  # the most for a generation, on average, by which extra ones are priced

    @property
    def extra_money(self) -> float:
        return (self.most - self.generations) * self.money_each


def estimate(config: Config, jobs: int = 1) -> list[Cost]:
    plan = Plan(config)
    audited = tasks_of(config, questions_of(config), jobs, fetches=False)
    print_audit(config, audited)
    if with_images := [task for task in audited if task.has_image]:
        say(_disk_for_images(config, with_images))
    if not (tasks := [task for task in audited if not task.excluded]):
        raise InputError("No task can run. The audit above says why.")
    fetched = files_at_hand(config)
    costs = []
    with idle_graders(config, jobs) as graders:
        for tree in plan.trees:
            own = [task for task in tasks if task.split == tree.split]
            sources = [CacheAlone(plan, tree, s.name, fetched[s.model], graders) for s in config.stages]
            prefixes = _Prefixes()
            stages = [_StageEstimate(plan, tree, source, prefixes) for source in sources]
            allocator = Allocator(plan, tree, [stage.name for stage in config.stages])
            for start in range(0, len(own), TASKS_AT_ONCE):
                trees = grow_from_cache(own[start : start + TASKS_AT_ONCE], sources, allocator)
                for stage in stages:
                    stage.add(trees)
            most = _most(plan, tree, {each.cost.stage: each.unsettled for each in stages})
            costs += [
                replace(each.cost, most=max(each.settled + most[each.cost.stage], each.cost.generations))
                for each in stages
            ]
    return costs


def _disk_for_images(config: Config, tasks: Sequence[Task]) -> str:
    with Environments.of(config) as environments:
        sizes = environments[tasks[0].environment].image_sizes(tasks)
    lines = [f"Images: {sizes.stored:,} stored, which take {decimal(sizes.stored_bytes)} of disk."]
    if sizes.missing:
        cache = config.cache_folder.absolute()
        free = shutil.disk_usage(next(filter(Path.exists, (cache, *cache.parents)))).free
        need = "an unknown amount" if sizes.missing_bytes is None else f"about {decimal(sizes.missing_bytes)}"
        lines.append(
            f"{sizes.missing:,} to fetch, which need {need} of the {decimal(free)} that is free in "
            f"{config.cache_folder}. Their tasks are not audited yet."
        )
    if sizes.problems:
        lines.append(f"{len(sizes.problems):,} could not be sized, such as {sizes.problems[0]}")
    return " ".join(lines)


def _most(plan: Plan, tree: RolloutSet, generations: Mapping[str, int]) -> Counter[str]:
    """Each stage's generations with the extra ones: its own, and those below an extra one that needs them."""
    config, own, grown = plan.config, Counter[str](), Counter[str]()
    for rules in plan.asking_for_more(tree, generations):
        groups = math.ceil(generations[rules.stage] / config.stage(rules.stage).k)
        for stage in drawn_for(config, rules):
            is_below = stage.name != rules.stage
            extra = 2 * (stage.most_draws - stage.k) if is_below else stage.most_draws - stage.k
            if rules.signal == "value":
                grown[stage.name] += groups * extra
            else:  # sets by reward share their draws
                own[stage.name] = groups * extra
    for name in mixed_stages(config) if tree.split == TRAIN_SPLIT else ():
        stage = config.stage(name)
        own[name] = math.ceil(generations[name] / stage.k) * (stage.most_draws - stage.k)
    for stage in (each for each in config.stages if not each.selects):
        above = max((grown[each.name] for each in ancestors(config, stage)), default=0)
        grown[stage.name] += above * (1 if stage.paired_with else stage.k)
    return Counter(generations) + own + grown


def _first_samples(tree: TaskTree) -> dict[str, Sample]:
    """Those that are drawn in any case, by id."""
    nodes = (node for level in (*tree.levels, tree.matches) for node in level.values() if not node.extra)
    return {node.sample_id: tree.samples[node.sample_id] for node in nodes if node.sample_id}


class _Prefixes:
    """A server's prefix cache, with a hash in place of each block."""

    def __init__(self) -> None:
        self._blocks = OrderedDict[int, None]()

    def unshared(self, weights: Hashable, prompt: str) -> str:
        """The end of the prompt, which is never empty, from the first block that is new."""
        key, shared = hash(weights), 0
        for end in range(BLOCK_CHARACTERS, len(prompt), BLOCK_CHARACTERS):
            key = hash((key, prompt[end - BLOCK_CHARACTERS : end]))
            if key in self._blocks:
                self._blocks.move_to_end(key)
                shared = end
            else:
                self._blocks[key] = None
        while len(self._blocks) > BLOCKS_KEPT:
            self._blocks.popitem(last=False)
        return prompt[shared:]


class _StageEstimate:
    def __init__(self, plan: Plan, tree: RolloutSet, source: CacheAlone, prefixes: _Prefixes) -> None:
        config, self._prefixes = plan.config, prefixes
        self._source, self._stage, self.cost = source, source.stage, Cost(tree.name, source.stage.name)
        is_trained = plan.trained_for(tree.round, self._stage.name) is not None
        self._weights = (self._stage.model, self._stage.name if is_trained else None)
        self._above = {stage.name for stage in ancestors(config, self._stage)}
        self._price, self._money_for_all = config.models[self._stage.model].price, 0.0  # cached or not
        # Generations: all those of the trees that are whole in the cache, and the first `k` of the others.
        self.settled = self.unsettled = 0

    def add(self, trees: Sequence[TaskTree]) -> None:
        asked, unsent, cost = Counter[str](), Counter[str](), self.cost  # generations by prompt
        for tree in trees:
            first = _first_samples(tree)
            own = {
                sample.cache_key: sample
                for sample in tree.samples.values()
                if sample.stage == cost.stage and (sample.sample_id in first or not is_placeholder(sample))
            }
            asked.update(tree.prompts[sample.group_id].text for sample in own.values())
            unsent.update(tree.prompts[each.group_id].text for each in own.values() if is_placeholder(each))
            if is_whole(tree):
                self.settled += len(own)
                continue
            self.unsettled += len({each.cache_key for each in first.values() if each.stage == cost.stage})
            cost.exact &= not any(
                is_placeholder(each) and each.stage in self._above for each in first.values()
            )
        cost.generations += asked.total()
        cost.cached += asked.total() - unsent.total()
        cost.prompt_tokens += self._tokens(list(unsent))
        cost.computed_tokens += self._tokens(
            [self._prefixes.unshared(self._weights, text) for text in unsent]
        )
        self._add_money(asked, unsent)

    def _add_money(self, asked: Counter[str], unsent: Counter[str]) -> None:
        if price := self._price:
            cost = self.cost
            cost.least_money = price.of(cost.prompt_tokens, 0)
            cost.most_money = (cost.most_money or 0) + self._most_money(price, unsent)
            self._money_for_all += self._most_money(price, asked)
            cost.money_each = self._money_for_all / max(cost.generations, 1)

    def _most_money(self, price: Price, generations: Counter[str]) -> float:
        """Each turn of an episode pays again for its prompt and its earlier replies."""
        turns = self._stage.turn_limit
        replies = generations.total() * turns * self._stage.max_tokens
        read = turns * self._tokens(list(generations.elements())) + replies * (turns - 1) / 2
        return price.of(read, replies)

    def _tokens(self, texts: Sequence[str]) -> int:
        characters = sum(map(len, texts))
        if not texts or self._source.files.folder is None:
            return round(characters / CHARACTERS_PER_TOKEN)
        some = list(texts[:: math.ceil(len(texts) / TOKENISED_PROMPTS)])
        return round(
            characters * sum(map(len, self._source.renderer.encode_batch(some))) / sum(map(len, some))
        )
