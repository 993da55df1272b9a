"""The whole configuration."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from rollmill.core.config.data import Audit, DataSource
from rollmill.core.config.environments import Grading, Sandbox, SchemaText
from rollmill.core.config.models import Model
from rollmill.core.config.section import Name, Place, Section
from rollmill.core.config.stages import Budget, PairSet, Stage
from rollmill.core.config.training import Evaluation, Exports, Recipe


class Config(Section):
    """Relative paths start at the working directory."""

    data: Annotated[tuple[DataSource, ...], Field(min_length=1)]
    """The task files."""
    models: dict[Name, Model]
    """Models by name."""
    stages: Annotated[tuple[Stage, ...], Field(min_length=1)]
    """The levels of the tree, from the root down."""
    pairs: tuple[PairSet, ...] = ()
    """The pair sets to build."""
    environments: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Your own environments by name. `class` is `file.py:Class` or `module:Class`; other keys go to it."""
    fuse: bool | None = None
    """Whether one job grows every stage of its shard, so that no stage waits for the one before it. By
    default it does if the stages' models can be held at once."""
    budget: Budget | None = None
    """A limit on the draws beyond `k`, which is then spent on the groups most likely to give a pair."""
    preset: Literal["mats"] | None = None
    """Defaults that suit MATS-style checkpoints."""
    output: Place = Path("results")
    """The results folder."""
    cache: Place | None = None
    """The row cache, which experiments may share. By default `<output>/cache`."""
    seed: int = 100
    """Seeds sampling, `sample` and every other random choice."""
    shards: PositiveInt = 1
    """Jobs per stage and split. Each generate job loads its model once."""
    schema_text: SchemaText = Field(default_factory=SchemaText)
    """How a database is described in prompts."""
    audit: Audit = Field(default_factory=Audit)
    """Which flagged tasks stay out of training."""
    grading: Grading = Field(default_factory=Grading)
    """How answers are executed and compared."""
    sandbox: Sandbox = Field(default_factory=Sandbox)
    """Where a bash agent's commands run."""
    exports: Exports = Field(default_factory=Exports)
    """Which files are written for trainers."""
    rounds: PositiveInt = 1
    """Round r samples from the models trained on round r-1. The last of several only evaluates."""
    warm_start: dict[str, Recipe] = Field(default_factory=dict)
    """SFT before round 0, by stage."""
    train: dict[str, Recipe] = Field(default_factory=dict)
    """Training after each round but the last, by stage."""
    arms: dict[Name, dict[str, Recipe]] = Field(default_factory=dict)
    """Variants to compare, by name. Each one's recipes replace those of `train`, stage by stage."""
    train_seeds: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] = ()
    """Each recipe under `train` and `arms` is trained once for each of these, on the same samples of round 0.
    By default it is trained once, with `seed`."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """How held-out splits are sampled."""

    @property
    def cache_folder(self) -> Path:
        return self.cache or self.output / "cache"

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(source.split for source in self.data))

    @property
    def recipes(self) -> dict[str, Recipe]:
        """Every recipe, by its key in the configuration."""
        sections = {"warm_start": self.warm_start, "train": self.train}
        sections |= {f"arms.{arm}": own for arm, own in self.arms.items()}
        return {f"{key}.{stage}": recipe for key, own in sections.items() for stage, recipe in own.items()}

    @property
    def selectors(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.selects]

    def stage(self, name: str) -> Stage:
        return {stage.name: stage for stage in self.stages}[name]

    def stages_for(self, environment: str, family: str) -> list[Stage]:
        """The stages that such a task passes through, in order, up to any selector."""
        return [each for each in self.stages if each.applies_to(environment, family) and not each.selects]
