"""What a run would cost, found without starting an engine.

The tree is grown for real as far as the cache reaches. Below a sample that is still missing, every reply is
taken to differ and every `when` to hold, so those counts are upper bounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.errors import InputError, RollmillError
from rollmill.core.generation import ModelFiles
from rollmill.core.plan import Plan, Tree
from rollmill.core.progress import say
from rollmill.core.records import Grade, Node, Prompt, Sample
from rollmill.core.task import Task
from rollmill.engines.fetching import fetch_model, fetch_tokenizer, is_fetched
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import Draw
from rollmill.rollout.grade import grade_samples
from rollmill.rollout.prepare import audited_tasks, print_audit
from rollmill.rollout.render import Brancher
from rollmill.rollout.sampler import open_sampler
from rollmill.rollout.stored import model_files
from rollmill.rollout.tree import ByTask, TaskTree
from rollmill.store.layout import Layout
from rollmill.tasks.loading import read_tasks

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


def estimate(config: Config, jobs: int = 1) -> list[Cost]:
    plan = Plan(config)
    audited = audited_tasks(config, read_tasks(config.data), jobs)
    print_audit(config, audited)
    if not (tasks := [task for task in audited if not task.excluded]):
        raise InputError("No task can run. The audit above says why.")
    fetched = {name: _files(config, name) for name in dict.fromkeys(stage.model for stage in config.stages)}
    costs = []
    for tree in plan.trees:
        own = [task for task in tasks if task.split == tree.split]
        stages = [
            _StageEstimate(plan, tree, stage.name, fetched[stage.model], jobs) for stage in config.stages
        ]
        for start in range(0, len(own), TASKS_AT_ONCE):
            trees = [TaskTree(task) for task in own[start : start + TASKS_AT_ONCE]]
            for stage in stages:
                stage.grow(trees)
        costs += [stage.cost for stage in stages]
    return costs


class _StageEstimate:
    def __init__(self, plan: Plan, tree: Tree, name: str, fetched: ModelFiles, jobs: int) -> None:
        self._config, self._stage, self._jobs = plan.config, plan.stage(tree, name), jobs
        self._files = fetched
        if plan.trained_for(tree.round, name):
            is_trained = Layout(plan.config.output).model_for(plan, tree.round, name).exists()
            unknown = replace(fetched, fingerprint=UNKNOWN_WEIGHTS)
            self._files = model_files(plan.config, tree.round, name) if is_trained else unknown
        model = plan.config.models[self._stage.model]
        if self._files.folder is None and model.chat_format is None:  # any format is near enough in length
            model = Model.model_construct(chat_format="qwen")
        self._renderer = Renderer(model, self._files.folder)
        self._brancher = Brancher(plan.config, self._stage, self._renderer, self._files.fingerprint)
        self._unconditional = Brancher(
            plan.config,
            self._stage.model_copy(update={"when": None}),
            self._renderer,
            self._files.fingerprint,
        )
        self.cost = Cost(tree.name, name)

    def grow(self, all_trees: Sequence[TaskTree]) -> None:
        stage = self._stage
        trees = [tree for tree in all_trees if stage.applies_to(tree.task.environment, tree.task.family)]
        nodes: list[list[Node]] = []
        prompts: list[Prompt] = []
        for tree in trees:
            known = all(sample.finish_reason for sample in tree.samples.values())
            self.cost.exact &= known
            own_nodes, own_prompts = (self._brancher if known else self._unconditional).branch(tree)
            nodes.append(own_nodes)
            prompts += own_prompts
        samples, grades = self._sample({tree.task.task_id: tree.task for tree in trees}, prompts)
        for tree, own_nodes in zip(trees, nodes, strict=True):
            tree.grow(stage, own_nodes, samples.take(tree.task.task_id), grades.take(tree.task.task_id))

    def _sample(self, tasks: dict[str, Task], prompts: list[Prompt]) -> tuple[ByTask[Sample], ByTask[Grade]]:
        config, stage = self._config, self._stage
        with open_sampler(config, stage, self._files, self._renderer, tasks, prompts) as (sampler, draws):
            missing = {draw.key: draw for draw in sampler.missing(draws)}
            cached = list(sampler.samples([draw for draw in draws if draw.key not in missing]))
        keys = {draw.key for draw in draws}
        self.cost.generations += len(keys)
        self.cost.cached += len(keys) - len(missing)
        self.cost.prompt_tokens += self._tokens(list(dict.fromkeys(d.prompt.text for d in missing.values())))
        known = zip(cached, grade_samples(config, stage, tasks, cached, self._jobs), strict=True)
        rows = [_placeholder(draw, self._files) if draw.key in missing else next(known) for draw in draws]
        return ByTask(sample for sample, _ in rows), ByTask(grade for _, grade in rows)

    def _tokens(self, texts: Sequence[str]) -> int:
        characters = sum(map(len, texts))
        if not texts or self._files.folder is None:
            return round(characters / CHARACTERS_PER_TOKEN)
        some = list(texts[:: math.ceil(len(texts) / TOKENISED_PROMPTS)])
        return round(characters * sum(map(len, self._renderer.encode_batch(some))) / sum(map(len, some)))


def _placeholder(draw: Draw, files: ModelFiles) -> tuple[Sample, Grade]:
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
