"""Which files are written for trainers."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from rollmill.core.config.section import Section, complaint
from rollmill.core.task import TRAIN_SPLIT

SQL_PLACEHOLDER = "{sql}"


def held_out_refusal(split: str) -> str:
    return (
        f"only the `{TRAIN_SPLIT}` split can be exported. '{split}' is held out, "
        "and training on it would void its scores."
    )


class Exports(Section):
    """Which files are written for trainers. Pairs, RL prompts and what a recipe needs are always written."""

    split: str = TRAIN_SPLIT
    """The split to export. Any other than `train` is refused."""
    sft: tuple[str, ...] = ()
    """Stages whose best samples become SFT rows."""
    sft_per_group: PositiveInt = 1
    """The most SFT samples from one group. For a selector, the most sets of candidates from one task."""
    gold_sft: tuple[str, ...] = ()
    """First stages whose prompts, answered with the gold SQL, become SFT rows. This needs no sampling."""
    gold_reply: str = "```sql\n{sql}\n```"
    """The reply in those rows, with `{sql}` for the gold query."""
    kto: tuple[str, ...] = ()
    """Stages whose samples are labelled desirable or not, for KTO."""
    tinker: bool = False
    """Also write each pair set as Tinker's labelled comparisons, unless its sides are episodes."""
    rendered: bool = False
    """Also write pairs, SFT and KTO rows as rendered strings. Always on for a stage whose model has a
    `chat_format` or `chat_template`."""
    groups: tuple[str, ...] | None = None
    """Stages whose groups are written with advantages and token ids. By default the many-turn stages, and
    first stages that have a tokenizer and a `k` above 1."""
    scale_advantages: bool = False
    """Divide each advantage by its group's standard deviation."""
    extra_draws: bool = False
    """A group whose first `k` rewards are equal draws on, up to `max_k`, until one differs. It is then
    written with all of those draws."""
    drop_constant_groups: bool = False
    """Leave out the groups whose advantages are all zero. They are counted either way."""
    families: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Keep only these families in the RL prompts."""
    mixed_only: bool = False
    """Also write each round's RL prompts, keeping the tasks on which its first-stage rewards differed.
    A `grpo` recipe then trains on those."""
    max_length: PositiveInt = 1024
    """The trainer's `max_length`; the default is TRL's. Longer rows are counted and reported, never cut."""
    check: tuple[Literal["sft", "dpo", "orpo", "kto"], ...] = ()
    """Trainers for which each round's files are put through `rollmill check-export`."""

    @model_validator(mode="after")
    def _can_be_written(self) -> Self:
        if self.split != TRAIN_SPLIT:
            raise complaint("split", held_out_refusal(self.split))
        if SQL_PLACEHOLDER not in self.gold_reply:
            raise complaint("gold_reply", f"it must hold {SQL_PLACEHOLDER}, where the gold query goes.")
        return self
