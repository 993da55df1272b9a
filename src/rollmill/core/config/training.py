"""Training between rounds, and evaluation of each."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from rollmill.core.config.section import Section


class Recipe(Section):
    """How one stage's model is trained."""

    method: Literal["sft", "orpo", "dpo", "grpo"]
    """The objective."""
    data: str | None = None
    """A pair set's name for `orpo` and `dpo`. For `sft`, `best` (the stage's best samples) or `gold`."""
    gpus: NonNegativeInt | None = None
    """GPUs for the training job. By default, as many as the model generates with."""


class Evaluation(Section):
    """How held-out splits are sampled."""

    greedy: bool | None = None
    """Also grow a tree with one greedy sample a stage. By default, only when something is trained."""
    sampled: bool = True
    """Grow the sampled tree, which pass@k, the vote and the oracle bound are read from."""
    k: PositiveInt | None = None
    """Replaces the first stage's `k`."""
    temperature: NonNegativeFloat | None = None
    """Replaces every stage's `temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Replaces every stage's `top_p`."""
