"""What `summary.json` holds. Shares and differences are fractions of 1."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from rollmill.core.errors import InputError
from rollmill.report.wording import counted, money
from rollmill.store.layout import Layout

SUMMARY_FORMAT = 1

Finding = Literal["better", "worse", "no_gain", "cannot_tell"]
Kind = Literal["previous", "first", "arms", "runs"]  # `runs` compares two folders, and is in no summary


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Means over tasks."""

    tasks: int
    accuracy: float
    reward: float
    vote: float | None  # None where some task has no result to vote on, as a patch has none
    oracle: float
    pass_at_k: dict[int, float]  # of the first stage


@dataclass(frozen=True, kw_only=True)
class Drafts:
    """What a later stage made of the drafts that it saw, counted in nodes."""

    right: int
    wrong: int
    repaired: int | None
    broken: int | None
    false_alarms: int | None
    misses: int | None
    no_verdict: int | None


@dataclass(frozen=True, kw_only=True)
class StageFigures:
    stage: str
    output: str
    scores: Scores | None  # None for a critique
    drafts: Drafts | None  # None for a first stage
    nodes: int
    skipped: int
    samples: int
    outcomes: dict[str, int]  # samples by status, with `ok` parted into `correct` and `wrong`
    finish_reasons: dict[str, int]
    prompt_tokens: int
    completion_tokens: int
    uncounted: int  # samples whose server gave no token count
    cached_share: float | None = None  # of the prompt tokens, by the server's count. None if it reported none
    extra_samples: int = 0  # of `samples`, those that `max_k` added. They are not among the `outcomes`
    tool_mistakes: dict[str, int] = field(default_factory=dict)  # the calls that could not be run, by kind
    flags: dict[str, int] = field(default_factory=dict)  # samples by the flags of their grades
    mistakes: dict[str, int] = field(default_factory=dict)  # wrong samples by kind; one may have several
    probed: int = 0  # right samples that were tried on altered data
    fragile: int = 0  # those of them that failed there
    gain: "Difference | None" = None  # its accuracy minus that of the stage that answered before it
    parts: dict[str, float] = field(default_factory=dict)  # of the reward: means over answers that have them


@dataclass(frozen=True, kw_only=True)
class PairFigures:
    pair_set: str
    stage: str
    signal: str
    pairs: int
    groups: int
    groups_with_pairs: int
    groups_without_signal: int
    chosen_longer: int
    chosen_characters: int
    rejected_characters: int
    single_leaf: int
    inverted: int
    cross_prompt: int = 0
    samples: int = 0  # of its stage and, for a value, of the stages below
    tokens: int = 0  # generated for those
    evidence: Literal["found", "none"] | None = None  # that values differ more than chance would make them
    chance_pairs: float | None = None  # the pairs that chance alone would give, before any are left out
    tested_groups: int | None = None
    same_length: int = 0  # pairs whose sides are equally long
    withheld: bool = False  # from the export, as luck alone may have given as many
    filtered: int = 0  # pairs that it would have had, but that fail its `where`
    substitutes: int = 0  # of its pairs, those that took their places
    dropped: int = 0  # by corrections

    @property
    def length_bias(self) -> float | None:
        """The share of pairs whose chosen reply is the longer. A tie counts as half."""
        return (self.chosen_longer + self.same_length / 2) / self.pairs if self.pairs else None


@dataclass(frozen=True)
class PositionCount:
    position: int  # in a selector's prompt, from 1
    chosen: int
    expected: float  # of a selector with no bias


@dataclass(frozen=True, kw_only=True)
class SelectorFigures:
    """Over the tasks that the selector takes."""

    stage: str
    tasks: int
    pass_at_1: float
    vote: float | None
    accuracy: float
    oracle: float
    contested: int  # tasks with two candidates or more
    rescued: int  # tasks in which it was right and the vote wrong
    spoiled: int  # and the reverse
    matches: int  # prompts
    fallbacks: int  # matches that the vote decided, as no reply named a candidate
    positions: list[PositionCount]
    favoured: int | None  # a position that is chosen more often than chance explains


@dataclass(frozen=True, kw_only=True)
class TreeFigures:
    tree: str
    round: str
    arm: str | None
    seed: int | None = None  # one of `train_seeds`
    split: str
    greedy: bool
    scores: Scores | None  # of the final answers; None if no task ran
    interval: tuple[float, float] | None  # 95%, of the accuracy
    accuracy_of_all: float | None  # with the split's excluded tasks counted as wrong
    stages: list[StageFigures]
    by: dict[str, dict[str, Scores]]  # family, difficulty and database
    pair_sets: list[PairFigures]
    selectors: list[SelectorFigures] = field(default_factory=list)
    disputed: int = 0  # tasks on which most samples agree on a wrong result


@dataclass(frozen=True, kw_only=True)
class Difference:
    difference: float
    interval: tuple[float, float]
    p_value: float
    detectable: float | None  # the least true difference found four times in five; None if none would be
    finding: Finding
    tasks: int
    clusters: int
    improved: int
    worsened: int


@dataclass(frozen=True, kw_only=True)
class Comparison(Difference):
    """The accuracy of `round` minus that of `against`, each as a mean over its seeds."""

    kind: Kind
    round: str
    against: str
    split: str
    greedy: bool
    by_seed: dict[int, float] = field(default_factory=dict)  # the accuracy of `round` under each seed
    against_by_seed: dict[int, float] = field(default_factory=dict)
    adjusted_p_value: float | None = None  # for the number of comparisons. The finding rests on it


@dataclass(frozen=True, kw_only=True)
class SplitAudit:
    split: str
    tasks: int
    runnable: int
    trainable: int
    excluded: dict[str, int]
    flagged: dict[str, int]
    gold_columns_checked: int = 0  # tasks whose schema text `max_columns` limits, and whose gold was read
    gold_columns_kept: int = 0


@dataclass(frozen=True, kw_only=True)
class Headline:
    finding: Finding | Literal["mixed", "single_round", "no_held_out", "nothing_ran"]
    title: str
    details: list[str]
    tree: str | None  # the one that the title is about


@dataclass(frozen=True, kw_only=True)
class Bill:
    """What all runs into this folder have bought from one chat API. A reused sample is not bought again."""

    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    uncounted: int  # requests whose tokens were estimated from their text
    cost: float | None  # None without a `price`
    dropped: list[str]  # the fields that the API would not take

    @property
    def sentence(self) -> str:
        verb = "has taken" if self.cost is None else f"has cost {money(self.cost)}, for"
        guessed = f" The tokens of {self.uncounted:,} are estimates." if self.uncounted else ""
        return (
            f"{self.model} {verb} {self.input_tokens:,} input and {self.output_tokens:,} output tokens "
            f"in {counted(self.requests, 'request')}.{guessed}"
        )


@dataclass(frozen=True, kw_only=True)
class RewardScale:
    """Of scores that do not say what is correct, where 1 is evidently not their full marks."""

    lowest: float
    highest: float

    @property
    def span(self) -> float:
        """Differences are shares of this."""
        return max(self.highest, 1) - min(self.lowest, 0)


@dataclass(frozen=True, kw_only=True)
class Summary:
    format: int = SUMMARY_FORMAT
    rollmill: str
    rule: str
    headline: Headline
    comparisons: list[Comparison]
    audit: list[SplitAudit]
    trees: list[TreeFigures]
    notes: list[str] = field(default_factory=list)  # what a reader should know before trusting the figures
    bills: list[Bill] = field(default_factory=list)
    cost: float | None = None  # of the bills that have a price
    scale: RewardScale | None = None  # with one, accuracy means little, and differences are of the reward

    @property
    def part_names(self) -> list[str]:
        return sorted({name for tree in self.trees for stage in tree.stages for name in stage.parts})

    @property
    def shows_rewards(self) -> bool:
        """Whether they tell more than the accuracy does."""
        scores = [stage.scores for tree in self.trees for stage in tree.stages if stage.scores]
        return bool(self.scale or self.part_names) or any(each.reward != each.accuracy for each in scores)


@dataclass(frozen=True)
class _Stamp:
    format: int


def read_summary(output: Path) -> Summary:
    path = Layout(output).summary
    try:
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=_Stamp).format) > SUMMARY_FORMAT:
            raise InputError(f"{path} is in format {found}. Upgrade rollmill to read it.")
        return msgspec.json.decode(content, type=Summary)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} cannot be read ({error}). `rollmill run report` writes it.") from None
