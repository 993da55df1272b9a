"""The loop with the cache alone as its source: real as far as the cache reaches, with placeholders below."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.errors import RollmillError
from rollmill.core.generation import ModelFiles
from rollmill.core.plan import Plan, RolloutSet
from rollmill.core.progress import say
from rollmill.core.records import Grade, Node, Prompt, Sample
from rollmill.core.task import Task
from rollmill.engines.fetching import fetch_model, fetch_tokenizer, is_fetched
from rollmill.engines.pool import EnginePool
from rollmill.environments.base import Environment
from rollmill.environments.graders import Graders
from rollmill.environments.loader import UNJUDGED, Environments
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.ask import Asker, UnansweredError
from rollmill.rollout.draws import WantedSample
from rollmill.rollout.extra_draws import Allocator, SampleRequest
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.loop import Canaries, Level, grow
from rollmill.rollout.render import Brancher
from rollmill.rollout.sampler import Sampler, stage_cache
from rollmill.rollout.shard import first_of, model_files
from rollmill.rollout.tree import TaskTree
from rollmill.store.layout import Layout

UNKNOWN_WEIGHTS = "unknown"


def dry_run(
    config: Config, tree: RolloutSet, tasks: Sequence[Task], fetched: Mapping[str, ModelFiles]
) -> list[TaskTree]:
    """The trees of a few tasks, without extra samples. `fetched` has the files of each stage's model."""
    with idle_graders(config) as graders:
        sources = [CacheAlone(Plan(config), tree, s.name, fetched[s.model], graders) for s in config.stages]
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
            return thread.submit(grow_from_cache, tasks, sources).result()


@contextmanager
def idle_graders(config: Config, jobs: int = 1) -> Iterator[Graders]:
    """Their judges answer from the cache alone."""
    asker = _idle_asker(config)
    with (
        Environments.of(config, jobs) as environments,
        Graders(environments, asker) as graders,
        asker.in_background(),
    ):
        yield graders


def _idle_asker(config: Config) -> Asker:
    return Asker(config.models, lambda name: _files(config, name), config.cache_folder, config.seed)


def grow_from_cache(
    tasks: Sequence[Task], sources: Sequence["CacheAlone"], allocator: Allocator | None = None
) -> list[TaskTree]:
    """With an `allocator`, extra samples are followed up to the first that is missing."""
    trees = [TaskTree(task) for task in tasks]
    levels = [Level(source.stage, source.branch, source, source.grader) for source in sources]

    async def more(tree: TaskTree) -> list[SampleRequest]:
        return allocator.wanted(tree) if allocator and is_whole(tree) else []

    async def grow_them() -> None:
        async with asyncio.TaskGroup() as group:
            for tree in trees:
                group.create_task(grow(tree, levels, more, Canaries()))

    try:
        asyncio.run(grow_them())
    except ExceptionGroup as failures:
        first = first_of(failures)
        raise first from first.__cause__
    return trees


def is_placeholder(sample: Sample) -> bool:
    return not sample.finish_reason


def is_whole(tree: TaskTree) -> bool:
    return not any(map(is_placeholder, tree.samples.values())) and not any(
        UNJUDGED in grade.flags for grade in tree.grades.values()
    )


def idle_sampler(
    config: Config, stage: Stage, files: ModelFiles, renderer: Renderer, environment: Environment
) -> Sampler:
    """For asking the cache. Its engine is never started."""
    engine = EnginePool(1).engine(config.models[stage.model], files, Path(), "")
    cache = stage_cache(config, stage, files.fingerprint)
    return Sampler(config, stage, renderer, environment, engine, cache, _idle_asker(config))


class _IdleGrader(StageGrader):
    async def grade_soon(self, task: Task, samples: Sequence[Sample]) -> list[Grade]:
        try:
            return await super().grade_soon(task, samples)
        except UnansweredError:
            return [replace(_ungraded(sample), flags=[UNJUDGED]) for sample in samples]


class CacheAlone:
    """Below a sample that is missing, every reply is taken to differ and every `when` to hold."""

    is_backlogged = False

    def __init__(
        self, plan: Plan, tree: RolloutSet, name: str, fetched: ModelFiles, graders: Graders
    ) -> None:
        config, stage, self.files = plan.config, plan.stage(tree, name), fetched
        if plan.trained_for(tree.round, name):
            is_trained = Layout(config.output).model_for(plan, tree.round, name).exists()
            unknown = replace(fetched, fingerprint=UNKNOWN_WEIGHTS)
            self.files = model_files(config, tree.round, name) if is_trained else unknown
        model, environment = config.models[stage.model], graders.environments[stage.environment]
        has_template = self.files.folder is not None or model.chat_format is not None or model.is_chat
        # Any format is near enough in length.
        self.renderer = Renderer(
            model if has_template else Model.model_construct(chat_format="qwen"), self.files.folder
        )
        self._brancher, self._unconditional = (
            Brancher(config, each, self.renderer, self.files.fingerprint, environment)
            for each in (stage, stage.model_copy(update={"when": None}))
        )
        self._sampler = idle_sampler(config, stage, self.files, self.renderer, environment)
        self.stage, self.grader = stage, _IdleGrader(config, stage, graders)

    def branch(self, tree: TaskTree, parents: Sequence[Node] | None) -> tuple[list[Node], list[Prompt]]:
        return (self._brancher if is_whole(tree) else self._unconditional).branch(tree, parents)

    async def fill(self, tree: TaskTree, prompts: Sequence[Prompt]) -> list[Sample]:
        draws = {draw.slot: draw for draw in self._sampler.draws(tree.task, prompts)}
        cached = []
        for draw, sample in self._sampler.cached([d for d in draws.values() if d.slot not in tree.slots]):
            if sample:
                cached.append(sample)
            else:
                sample, grade = _placeholder(draw, self.files)
                tree.add_grades([grade])
            tree.add_sample(sample)
        return cached


def _placeholder(draw: WantedSample, files: ModelFiles) -> tuple[Sample, Grade]:
    """Unlike every other reply, and known by its lack of a finish reason."""
    sample = replace(draw.sample(files.fingerprint, text=draw.key[:12], finish_reason=""), open_thought="")
    return sample, _ungraded(sample)


def _ungraded(sample: Sample) -> Grade:
    ids = {"task_id": sample.task_id, "stage": sample.stage, "group_id": sample.group_id}
    return Grade(**ids, sample_id=sample.sample_id, answer=sample.text, status="ok")  # type: ignore[arg-type]


def files_at_hand(config: Config) -> dict[str, ModelFiles]:
    """Of the stages' models."""
    return {name: _files(config, name) for name in dict.fromkeys(stage.model for stage in config.stages)}


def _files(config: Config, name: str) -> ModelFiles:
    if is_fetched(model := config.models[name]):
        return fetch_model(model, config.cache_folder)
    # Weights that are not here can have few cached samples, and are not worth downloading to find out.
    try:
        return ModelFiles(folder=fetch_tokenizer(model.model or ""), fingerprint=UNKNOWN_WEIGHTS)
    except RollmillError as error:
        say(f"Warning: models.{name}: tokens are estimated from characters. {error}")
        return ModelFiles(folder=None, fingerprint=UNKNOWN_WEIGHTS)
