"""Grows trees without an engine: for real as far as the cache reaches, and with placeholders below."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.errors import RollmillError
from rollmill.core.generation import ModelFiles
from rollmill.core.plan import Plan, Tree
from rollmill.core.progress import say
from rollmill.core.records import Grade, Prompt, Sample
from rollmill.core.task import Task
from rollmill.engines.fetching import fetch_model, fetch_tokenizer, is_fetched, note_served_models
from rollmill.engines.pool import EnginePool
from rollmill.environments.base import Environment
from rollmill.environments.judges import Judges
from rollmill.environments.loader import Environments
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import WantedSample
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.knockout import grade_choices
from rollmill.rollout.render import Brancher, knockout_rounds
from rollmill.rollout.sampler import Sampler, stage_cache
from rollmill.rollout.stored import model_files
from rollmill.rollout.tree import TaskTree
from rollmill.store.layout import Layout

UNKNOWN_WEIGHTS = "unknown"


@dataclass
class Demand:
    """What some trees want of one stage."""

    asked: Counter[str] = field(default_factory=Counter)  # generations by prompt
    unsent: Counter[str] = field(default_factory=Counter)  # those of them that the cache lacks
    exact: bool = True  # no prompt holds a placeholder


def rehearse(
    config: Config, tree: Tree, tasks: Sequence[Task], fetched: Mapping[str, ModelFiles]
) -> list[TaskTree]:
    """The trees of a few tasks, with their prompts. `fetched` has the files of each stage's model."""
    trees = [TaskTree(task) for task in tasks]
    with Environments.of(config) as environments, Judges(environments) as judges:
        for stage in config.stages:
            StageRehearsal(Plan(config), tree, stage.name, fetched[stage.model], judges).grow(
                trees, keeps_prompts=True
            )
    return trees


def is_placeholder(sample: Sample) -> bool:
    return not sample.finish_reason


def idle_sampler(
    config: Config, stage: Stage, files: ModelFiles, renderer: Renderer, environment: Environment
) -> Sampler:
    """For asking the cache. Its engine is never started."""
    engine = EnginePool(1).engine(config.models[stage.model], files, Path(), "")
    return Sampler(
        config, stage, renderer, environment, engine, stage_cache(config, stage, files.fingerprint)
    )


class StageRehearsal:
    """Below a sample that is missing, every reply is taken to differ and every `when` to hold."""

    def __init__(self, plan: Plan, tree: Tree, name: str, fetched: ModelFiles, judges: Judges) -> None:
        config, stage, self.files = plan.config, plan.stage(tree, name), fetched
        if plan.trained_for(tree.round, name):
            is_trained = Layout(config.output).model_for(plan, tree.round, name).exists()
            unknown = replace(fetched, fingerprint=UNKNOWN_WEIGHTS)
            self.files = model_files(config, tree.round, name) if is_trained else unknown
        model, environment = config.models[stage.model], judges.environments[stage.environment]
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
        self.stage, self._grader = stage, StageGrader(config, stage, judges)

    def grow(self, trees: Sequence[TaskTree], *, keeps_prompts: bool = False) -> Demand:
        stage, demand = self.stage, Demand()
        cached: list[tuple[TaskTree, Sample]] = []
        for tree in (each for each in trees if stage.applies_to(each.task.environment, each.task.family)):
            known = not any(map(is_placeholder, tree.samples.values()))
            demand.exact &= known
            if stage.selects:
                for nodes, prompts in knockout_rounds(tree, stage, self._brancher.branch):
                    found = {each.sample_id for each in self._look_up(tree, prompts, demand)}
                    tree.add_grades(grade_choices(tree, (each for each in nodes if each.sample_id in found)))
            else:
                nodes, prompts = (self._brancher if known else self._unconditional).branch(tree)
                tree.add_nodes(stage, nodes, prompts if keeps_prompts else ())
                cached += [(tree, sample) for sample in self._look_up(tree, prompts, demand)]
        grades = self._grader.grade((tree.task, sample) for tree, sample in cached)
        for (tree, _), grade in zip(cached, grades, strict=True):
            tree.add_grades([grade])
        return demand

    def _look_up(self, tree: TaskTree, prompts: Sequence[Prompt], demand: Demand) -> list[Sample]:
        """Returns the samples that are cached. The others get placeholders."""
        cached, seen = [], set()
        for draw, sample in self._sampler.cached(self._sampler.draws(tree.task, prompts)):
            is_new = draw.key not in seen
            seen.add(draw.key)
            demand.asked[draw.prompt.text] += is_new
            if sample:
                cached.append(sample)
            else:
                demand.unsent[draw.prompt.text] += is_new
                sample, tree.grades[draw.sample_id] = _placeholder(draw, self.files)
            tree.samples[draw.sample_id] = sample
        return cached


def _placeholder(draw: WantedSample, files: ModelFiles) -> tuple[Sample, Grade]:
    """Unlike every other reply, and known by its lack of a finish reason."""
    sample = replace(draw.sample(files.fingerprint, text=draw.key[:12], finish_reason=""), open_thought="")
    ids = {"task_id": sample.task_id, "stage": sample.stage, "group_id": sample.group_id}
    return sample, Grade(**ids, sample_id=sample.sample_id, answer=sample.text, status="ok")  # type: ignore[arg-type]


def files_at_hand(config: Config) -> dict[str, ModelFiles]:
    note_served_models(config)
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
