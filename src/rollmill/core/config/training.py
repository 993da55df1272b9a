"""Which files are written for trainers, the training between rounds, and the evaluation of each."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollmill.core.config.section import Section, complaint
from rollmill.core.errors import suggest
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
    rl_prompts: tuple[str, ...] = ()
    """Later stages whose prompts in each round's trees are written for an RL trainer."""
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
    A `grpo` recipe then trains only on prompts whose samples differed by its `signal`."""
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


PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
PLACEHOLDERS = ("model", "data", "output", "checkpoints", "seed", "gpus")

_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_SCRIPT_SUFFIXES = {".py", ".sh", ".yaml", ".yml", ".json", ".toml"}
_KEYS_OF_A_COMMAND = {
    "method",
    "data",
    "families",
    "gpus",
    "max_length",
    "overlong",
    "command",
    "completion_only",
}
_METHODS_BY_KEY = {
    "beta": ("orpo", "dpo", "grpo"),
    "signal": ("grpo",),
    "group_size": ("grpo",),
    "temperature": ("grpo",),
}
# Set behind rollmill's back, these would cut rows, change their tokens or defeat resuming.
_RESERVED_TRL_ARGUMENTS = {
    "learning_rate": "learning_rate",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulation",
    "beta": "beta",
    "max_length": "max_length",
    "save_steps": "checkpoint_steps",
    "num_generations": "group_size",
    "temperature": "temperature",
    "chat_template_path": None,
    "dataset_kwargs": None,
    "max_completion_length": None,
    "model_init_kwargs": None,
    "output_dir": None,
    "packing": None,
    "resume_from_checkpoint": None,
    "save_only_model": None,
}


class Recipe(Section):
    """How one stage's model is trained."""

    method: Literal["sft", "orpo", "dpo", "grpo"]
    """The objective."""
    data: str | None = None
    """For `orpo` and `dpo`, a pair set of this stage, or of another first stage with the same model and
    prompt. For `sft`, `gold` (a warm start's default) or `best`."""
    families: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Train only on the tasks of these families."""
    weights: Literal["lora", "full"] = "lora"
    """Train an adapter on every linear layer, or all weights, which no other stage can then share."""
    lora_rank: PositiveInt = 16
    """The adapter's rank."""
    lora_alpha: PositiveInt | None = None
    """The adapter's scale. By default, twice its rank."""
    learning_rate: PositiveFloat | None = None
    """By default 2e-5 for `sft`, 5e-6 for `orpo` and 1e-6 otherwise, and ten times that with LoRA."""
    epochs: PositiveFloat = 1
    """Passes over the data."""
    batch_size: PositiveInt = 2
    """Examples, pairs or GRPO samples in one forward pass."""
    accumulation: PositiveInt = 8
    """Batches in one optimizer step."""
    beta: NonNegativeFloat | None = None
    """The weight of ORPO's odds ratio, DPO's beta (0.1 by default), or GRPO's KL penalty (0 by default)."""
    completion_only: bool = True
    """`orpo`: leave the prompt out of the likelihood term, as MATS does. TRL itself scores it."""
    signal: Literal["reward", "value"] | None = None
    """`grpo`: a sample's own score, or the mean final reward below it. By default `value` for a critique, and
    otherwise `reward`."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """`grpo`: samples of each prompt. It must divide `batch_size` times `accumulation`."""
    temperature: PositiveFloat | None = None
    """`grpo`: by default the stage's temperature, or 1 where that is 0 or a list."""
    max_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply. By default, the model's context. No row is ever cut."""
    overlong: Literal["error", "drop"] = "error"
    """Stop at rows over `max_length`, or count them and leave them out."""
    checkpoint_steps: PositiveInt = 50
    """Optimizer steps between the checkpoints that an interrupted job resumes from."""
    trl: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments of TRL's config class for the method, such as `warmup_steps`."""
    command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """A program to run in place of TRL, without a shell. It reads `{model}` and `{data}` and fills the
    folder `{output}`. It may also use `{checkpoints}`, `{seed}` and `{gpus}`."""
    gpus: NonNegativeInt | None = None
    """GPUs for the training job. By default one if the model generates on any, and as many as it
    generates with for a `command`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_sft_data(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, dict) and given.get("method") == "sft" and given.get("data") is None:
            # Here the field is the one that holds this recipe.
            return given | {"data": "gold" if info.field_name == "warm_start" else "best"}
        return given

    @field_validator("command", mode="before")
    @classmethod
    def _split_words(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        words = shlex.split(given)
        if operators := [word for word in words if word in _SHELL_OPERATORS]:
            raise ValueError(f"no shell runs this, so '{operators[0]}' has no effect. Put it in a script.")
        return words

    @model_validator(mode="after")
    def _data_fits_the_method(self) -> Self:
        if self.method == "sft" and self.data not in ("best", "gold"):
            raise complaint("data", f"`sft` trains on `best` or `gold`, not '{self.data}'.")
        if self.method in ("orpo", "dpo") and self.data is None:
            raise complaint("data", f"`{self.method}` trains on pairs. Name a pair set here.")
        if self.method == "grpo" and self.data is not None:
            raise complaint("data", "`grpo` samples as it trains. Remove this key.")
        return self

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        for key in self.model_dump(exclude_defaults=True):
            if self.command and key not in _KEYS_OF_A_COMMAND:
                raise complaint(key, "a `command` brings its own settings. Move this into it.")
            if self.method not in _METHODS_BY_KEY.get(key, (self.method,)):
                raise complaint(key, f"`{self.method}` has no such setting. Remove this key.")
            if self.weights == "full" and key.startswith("lora_"):
                raise complaint(key, "`weights: full` trains no adapter. Remove this key.")
        return self

    @model_validator(mode="after")
    def _trl_can_run_it(self) -> Self:
        if self.command:
            return self
        if (self.gpus or 0) > 1:
            raise complaint("gpus", "the built-in trainers use one GPU. For more, give a `command`.")
        if self.method == "dpo" and self.beta == 0:
            raise complaint("beta", "DPO learns nothing at 0. Use a positive value, such as 0.1.")
        if self.method == "grpo" and (step := self.batch_size * self.accumulation) % self.group_size:
            raise complaint(
                "group_size",
                f"a step holds whole groups, so this must divide batch_size x accumulation, {step}.",
            )
        for argument in self.trl:
            if argument in _RESERVED_TRL_ARGUMENTS:
                own_key = _RESERVED_TRL_ARGUMENTS[argument]
                fix = f"Use the recipe's `{own_key}`." if own_key else "Remove it, or give a `command`."
                raise complaint(f"trl.{argument}", f"rollmill sets this argument itself. {fix}")
        return self

    @model_validator(mode="after")
    def _placeholders_are_known(self) -> Self:
        used = [name for word in self.command or () for name in PLACEHOLDER.findall(word)]
        for name in used:
            if name not in PLACEHOLDERS:
                raise complaint("command", f"{{{name}}} is no placeholder. {suggest(name, PLACEHOLDERS)}")
        if self.command and "output" not in used:
            raise complaint("command", "it must write the trained model to {output}. Pass that to it.")
        return self

    @property
    def is_online(self) -> bool:
        """Whether rollmill itself samples while it trains."""
        return self.method == "grpo" and not self.command

    def job_gpus(self, generating_gpus: int) -> int:
        if self.gpus is not None:
            return self.gpus
        return generating_gpus if self.command else min(generating_gpus, 1)

    def command_files(self) -> list[Path]:
        """The scripts and settings files that `command` names. Editing one trains again."""
        named = (Path(word.rpartition("=")[2]) for word in self.command or ())
        return [path for path in named if path.suffix in _SCRIPT_SUFFIXES and os.path.isfile(path)]  # noqa: PTH113


class Evaluation(Section):
    """How held-out splits are sampled."""

    greedy: bool | None = None
    """Also grow a tree with one greedy sample a stage. By default, only when something is trained, and
    never with a selector, which would have nothing to choose from."""
    sampled: bool = True
    """Grow the sampled tree, which pass@k, the vote and the oracle bound are read from."""
    k: PositiveInt | None = None
    """Replaces the first stage's `k`."""
    temperature: NonNegativeFloat | None = None
    """Replaces every stage's `temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Replaces every stage's `top_p`."""
