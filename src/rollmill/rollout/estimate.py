"""What a run would cost, found without starting an engine.

The tree is grown for real as far as the cache reaches. Below a sample that is still missing, every reply is
taken to differ and every `when` to hold, so those counts are upper bounds.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.price import Price
from rollmill.core.config.references import ancestors, mixed_stages
from rollmill.core.errors import InputError, RollmillError
from rollmill.core.generation import ModelFiles
from rollmill.core.plan import Plan, Tree
from rollmill.core.progress import say
from rollmill.core.records import Grade, Prompt, Sample
from rollmill.engines.fetching import fetch_model, fetch_tokenizer, is_fetched
from rollmill.engines.pool import EnginePool
from rollmill.environments.judges import Judges
from rollmill.environments.loader import Environments
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import WantedSample
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.knockout import grade_choices
from rollmill.rollout.prepare import print_audit, questions_of, tasks_of
from rollmill.rollout.render import Brancher, knockout_rounds
from rollmill.rollout.sampler import Sampler, stage_cache
from rollmill.rollout.stored import model_files
from rollmill.rollout.tree import TaskTree
from rollmill.store.layout import Layout

TASKS_AT_ONCE = 1000
TOKENISED_PROMPTS = 50  # of each batch and stage; the others are scaled by their length
CHARACTERS_PER_TOKEN = 3.0  # without a tokenizer
UNKNOWN_WEIGHTS = "unknown"


@dataclass
class Cost:
    tree: str
    stage: str
    generations: int = 0  # samples, or episodes
    cached: int = 0
    prompt_tokens: int = 0  # of the distinct prompts that are still to be sampled
    exact: bool = True
    most: int = 0  # generations, if every group draws all that its `max_k` allows
    # Of the new generations, where the model has a `price`.
    least_money: float | None = None  # for the prompts alone
    most_money: float | None = None  # if every reply fills `max_tokens` and is asked for on its own
    money_each: float = 0  # the most for a generation, on average, by which those of `max_k` are priced

    @property
    def extra_money(self) -> float:
        return (self.most - self.generations) * self.money_each


def estimate(config: Config, jobs: int = 1) -> list[Cost]:
    plan = Plan(config)
    audited = tasks_of(config, questions_of(config), jobs)
    print_audit(config, audited)
    if not (tasks := [task for task in audited if not task.excluded]):
        raise InputError("No task can run. The audit above says why.")
    fetched = {name: _files(config, name) for name in dict.fromkeys(stage.model for stage in config.stages)}
    costs = []
    with Environments.of(config, jobs) as environments, Judges(environments) as judges:
        for tree in plan.trees:
            own = [task for task in tasks if task.split == tree.split]
            stages = [
                _StageEstimate(plan, tree, stage.name, fetched[stage.model], judges)
                for stage in config.stages
            ]
            for start in range(0, len(own), TASKS_AT_ONCE):
                trees = [TaskTree(task) for task in own[start : start + TASKS_AT_ONCE]]
                for stage in stages:
                    stage.grow(trees)
            costs += [replace(each.cost, most=_most(plan, tree, each.cost, len(own))) for each in stages]
    return costs


def _most(plan: Plan, tree: Tree, cost: Cost, tasks: int) -> int:
    """Extra samples above multiply this stage's only where a value is wanted of them."""
    config, stage = plan.config, plan.stage(tree, cost.stage)
    above = [plan.stage(tree, each.name) for each in ancestors(config, stage)]
    grown = [e for e in above if any(s.signal == "value" for s in plan.asking_for_more(tree, [e.name]))]
    draws_on = stage.is_adaptive and (
        plan.asking_for_more(tree, [stage.name]) or stage.name in mixed_stages(config)
    )
    own = cost.generations * (stage.max_k or 0) // stage.k if draws_on else cost.generations
    fixed = math.prod(each.k for each in (*above, stage) if not each.paired_with)
    below_extras = tasks * fixed * (math.prod((each.max_k or 0) / each.k for each in grown) - 1)
    return own if stage.selects else own + round(below_extras)


class _StageEstimate:
    def __init__(self, plan: Plan, tree: Tree, name: str, fetched: ModelFiles, judges: Judges) -> None:
        config, stage, self._files = plan.config, plan.stage(tree, name), fetched
        if plan.trained_for(tree.round, name):
            is_trained = Layout(config.output).model_for(plan, tree.round, name).exists()
            unknown = replace(fetched, fingerprint=UNKNOWN_WEIGHTS)
            self._files = model_files(config, tree.round, name) if is_trained else unknown
        model, environment = config.models[stage.model], judges.environments[stage.environment]
        has_template = self._files.folder is not None or model.chat_format is not None or model.is_chat
        # Any format is near enough in length.
        self._renderer = Renderer(
            model if has_template else Model.model_construct(chat_format="qwen"), self._files.folder
        )
        self._brancher, self._unconditional = (
            Brancher(config, each, self._renderer, self._files.fingerprint, environment)
            for each in (stage, stage.model_copy(update={"when": None}))
        )
        never_started = EnginePool(1).engine(model, self._files, Path(), tree.round.name)
        cache = stage_cache(config, stage, self._files.fingerprint)
        self._sampler = Sampler(config, stage, self._renderer, environment, never_started, cache)
        self._price, self._money_for_all = model.price, 0.0  # cached or not
        self._stage, self._grader, self.cost = (
            stage,
            StageGrader(config, stage, judges),
            Cost(tree.name, name),
        )

    def grow(self, all_trees: Sequence[TaskTree]) -> None:
        stage, asked, unsent = self._stage, Counter[str](), Counter[str]()  # generations by prompt
        cached: list[tuple[TaskTree, Sample]] = []
        for tree in (each for each in all_trees if stage.applies_to(each.task.environment, each.task.family)):
            known = all(sample.finish_reason for sample in tree.samples.values())
            self.cost.exact &= known
            if stage.selects:
                for nodes, prompts in knockout_rounds(tree, stage, self._brancher.branch):
                    found = {each.sample_id for each in self._look_up(tree, prompts, asked, unsent)}
                    tree.add_grades(grade_choices(tree, (each for each in nodes if each.sample_id in found)))
            else:
                nodes, prompts = (self._brancher if known else self._unconditional).branch(tree)
                tree.add_nodes(stage, nodes)
                cached += [(tree, sample) for sample in self._look_up(tree, prompts, asked, unsent)]
        self.cost.prompt_tokens += self._tokens(list(unsent))
        self._add_money(asked, unsent)
        grades = self._grader.grade((tree.task, sample) for tree, sample in cached)
        for (tree, _), grade in zip(cached, grades, strict=True):
            tree.add_grades([grade])

    def _look_up(
        self, tree: TaskTree, prompts: Sequence[Prompt], asked: Counter[str], unsent: Counter[str]
    ) -> list[Sample]:
        """Returns the samples that are cached. The others are counted, and get placeholders."""
        cached, is_cached = [], {}
        for draw, sample in self._sampler.cached(self._sampler.draws(tree.task, prompts)):
            is_new = draw.key not in is_cached
            is_cached[draw.key] = sample is not None
            asked[draw.prompt.text] += is_new
            if sample:
                cached.append(sample)
            else:
                unsent[draw.prompt.text] += is_new
                sample, tree.grades[draw.sample_id] = _placeholder(draw, self._files)
            tree.samples[draw.sample_id] = sample
        self.cost.generations += len(is_cached)
        self.cost.cached += sum(is_cached.values())
        return cached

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
        if not texts or self._files.folder is None:
            return round(characters / CHARACTERS_PER_TOKEN)
        some = list(texts[:: math.ceil(len(texts) / TOKENISED_PROMPTS)])
        return round(characters * sum(map(len, self._renderer.encode_batch(some))) / sum(map(len, some)))


def _placeholder(draw: WantedSample, files: ModelFiles) -> tuple[Sample, Grade]:
    """Unlike every other reply, and known by its lack of a finish reason."""
    sample = replace(draw.sample(files.fingerprint, text=draw.key[:12], finish_reason=""), open_thought="")
    ids = {"task_id": sample.task_id, "stage": sample.stage, "group_id": sample.group_id}
    return sample, Grade(**ids, sample_id=sample.sample_id, answer=sample.text, status="ok")  # type: ignore[arg-type]


def _files(config: Config, name: str) -> ModelFiles:
    if is_fetched(model := config.models[name]):
        return fetch_model(model, config.cache_folder)
    # Weights that are not here can have few cached samples, and are not worth downloading to find out.
    try:
        return ModelFiles(folder=fetch_tokenizer(model.model or ""), fingerprint=UNKNOWN_WEIGHTS)
    except RollmillError as error:
        say(f"Warning: models.{name}: tokens are estimated from characters. {error}")
        return ModelFiles(folder=None, fingerprint=UNKNOWN_WEIGHTS)
