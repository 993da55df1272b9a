"""The rows of the stored tree. In any run, a group's id means one prompt and a sample's one reply."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollmill.core.generation import Message, Segment, Turn

Status = Literal["ok", "error", "timeout", "too_large", "refused", "no_sql", "gold_error", "content_filter"]
Verdict = Literal["correct", "incorrect"]

UNFINISHED_THOUGHT = "unfinished_thought"  # a grade's flag
PAIR_ID = re.compile("pair-[0-9a-f]{16}")
CHARACTERS_PER_TOKEN = 3  # where a server counts none


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """One distinct prompt of a task and stage. Its samples form a group."""

    task_id: str
    stage: str
    group_id: str
    messages: list[Message]  # as the report shows them, with any tool calls written into the text
    text: str  # the messages through the chat template, ready for the reply
    indices: list[int]  # the samples that the tree needs before any extra ones
    tools: str | None = None  # their specs, as JSON
    messages_json: str | None = None  # as they were sent, where some have more than a role and content
    repeat: int = 0  # not 0 where the tree put the same text to the same weights before: it changes the seeds

    @property
    def conversation(self) -> Sequence[Mapping[str, Any]]:
        """The messages that engines and trainers get."""
        return list(json.loads(self.messages_json)) if self.messages_json else self.messages

    @property
    def tool_specs(self) -> list[dict[str, Any]]:
        return list(json.loads(self.tools or "[]"))


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """A place in a task's tree. Nodes with the same prompt share their samples."""

    task_id: str
    stage: str
    path: str  # sample indices from the root, such as "2.0.1"; "-" stands for a skipped stage
    parent: str | None  # the parent's path
    group_id: str | None  # None where `when` skipped the stage
    sample_id: str | None  # its slot, until the sample is drawn
    extra: bool = False  # it lies beyond the first `k` of its group, or below such a node
    # Of a selector's node, the answers that it shows, in order. It has no parent, and a path such as "s1".
    candidates: list[str] = field(default_factory=list, hash=False)

    @property
    def index(self) -> int:
        """Of its sample in the group."""
        return int(self.path.rpartition(".")[2])


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    task_id: str
    stage: str
    group_id: str
    sample_id: str
    index: int
    temperature: float
    model: str  # fingerprint
    cache_key: str
    text: str  # of an episode, its last reply
    finish_reason: str  # a FinishReason, or an episode's StopReason
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_share: float | None = None  # of its prompt, in the server's prefix cache; 0 if that does not say
    extra: bool = False  # it was drawn after the first `k` of its group
    open_thought: str = ""  # the mark, such as <think>, with which the prompt began the reply's reasoning

    # One-turn samples: the reply alone.
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None

    # Episodes.
    turns: list[Turn] | None = None
    segments: list[Segment] | None = None
    answer: str | None = None

    @property
    def slot(self) -> str:
        return slot(self.group_id, self.index)

    @property
    def generated_tokens(self) -> int:
        counted = self.completion_tokens
        return math.ceil(len(self.text) / CHARACTERS_PER_TOKEN) if counted is None else counted


@dataclass(frozen=True, slots=True)
class CritiqueSection:
    """A tagged part of a critique."""

    name: str
    text: str
    verdict: Verdict | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Grade:
    """What executing a sample's answer showed or, for a critique, what it concluded."""

    task_id: str
    stage: str
    group_id: str
    sample_id: str

    answer: str | None = None  # the SQL or the patch
    status: Status | None = None
    reward: float | None = None
    correct: bool | None = None
    feedback: str | None = None
    error: str | None = None
    preview: str | None = None
    result_digest: str | None = None
    rule: str | None = None
    sqlite_version: str | None = None

    verdict: Verdict | None = None
    sections: list[CritiqueSection] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # reasons to doubt the answer, whatever its reward
    fragile: bool | None = None  # of a right answer that was probed: on altered data it is not right
    mistakes: list[str] = field(default_factory=list)  # of a wrong answer: how it departs from the target
    choice: int | None = None  # the candidate, from 1, that a selector named and whose grade this repeats
    parts: dict[str, float] = field(default_factory=dict)  # the further numbers of a score, by name
    correct_assumed: bool = False  # the score did not say, so `correct` means a reward of 1 or more
    judge_replies: list[str] = field(default_factory=list)  # to what its score asked. No stage sees them


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeResult(Node):
    """A node, with the answer that stands there."""

    weight: float  # its share of the task, level by level; 0 for an extra node
    answer_id: str | None  # its own sample or, for a critique or a skipped stage, the latest answer above
    correct: bool | None
    draft_id: str | None  # the answer that stood at its parent
    draft_correct: bool | None


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskScore:
    """How one task fared after one stage that answers or chooses."""

    task_id: str
    stage: str
    is_first: bool
    is_final: bool
    accuracy: float
    reward: float
    oracle: bool  # whether any answer is right
    vote: bool | None  # whether the result with the most weight is right; None where there is no vote
    voted_id: str | None
    draws: int  # the first stage's samples at its highest temperature
    correct_draws: int
    candidates: int | None = None  # how many distinct results a selector had to choose from
    chosen_id: str | None = None  # the answer that it chose


@dataclass(frozen=True, slots=True, kw_only=True)
class Leaf:
    """One whole trajectory and the answer that it ends with."""

    task_id: str
    path: str
    sample_ids: list[str]  # root first, without skipped stages
    final_id: str | None  # the last sample that answers; None if every such stage was skipped
    reward: float
    correct: bool
    weight: float  # its share of the task, level by level; a task's weights sum to 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Credit:
    task_id: str
    stage: str
    group_id: str
    sample_id: str
    reward: float | None  # its own score; None for a critique
    value: float  # the mean, level by level, of the final rewards below it, averaged over its nodes
    draft_id: str | None  # the latest answer above its first node
    leaves: list[str]  # paths


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    pair_id: str = ""  # the same in any run whose set of this name pairs the same samples
    pair_set: str
    task_id: str
    stage: str
    group_id: str  # of the chosen sample, whose prompt the pair is exported with
    chosen_id: str
    rejected_id: str
    chosen_score: float
    rejected_score: float
    margin: float
    chosen_leaves: list[str]
    rejected_leaves: list[str]
    cross_prompt: bool  # the rejected side fixed the same draft after another critique
    chosen_draws: int | None = None  # the independent draws that the pair rests on
    chosen_total: float | None = None  # the sum of their rewards
    rejected_draws: int | None = None
    rejected_total: float | None = None
    # Of a selector's pair, the answers shown, in order. Its two sides are among them.
    candidates: list[str] = field(default_factory=list)
    single_leaf: bool | None = None  # one leaf with another outcome would undo it
    longer_by: int | None = None  # the chosen reply's characters, less the rejected one's

    def __post_init__(self) -> None:
        own = pair_id(self.pair_set, self.chosen_id, self.rejected_id, *self.candidates)
        object.__setattr__(self, "pair_id", own)


@dataclass(frozen=True, slots=True, kw_only=True)
class PairYield:
    """How one pair set fared on one shard. All are sums, so shards add up."""

    pair_set: str
    groups: int
    groups_without_signal: int  # every sample scored the same
    groups_with_pairs: int
    pairs: int
    chosen_longer: int
    chosen_characters: int
    rejected_characters: int
    single_leaf: int  # pairs that one leaf with another outcome would undo
    inverted: int  # pairs whose chosen answer is wrong while the rejected one is right
    cross_prompt: int = 0  # pairs whose sides had different prompts
    samples: int = 0  # of its stage and, for a value, of the stages below
    tokens: int = 0  # generated for those
    chance_pairs: float = 0.0  # the value pairs that luck alone would give
    tested_groups: int = 0  # with two draws below each of two members
    certain_differences: int = 0  # groups in which two members differ and chance decides nothing below them
    spread: float = 0.0  # the sum over tasks of an estimate of how far their members' true values vary
    spread_squares: float = 0.0
    noise: float = 0.0  # the same sum, of how far a draw varies around its member's true value
    spread_tasks: int = 0  # tasks whose estimate is not 0
    same_length: int = 0  # pairs whose sides are equally long
    filtered: int = 0  # pairs that the set would have had, but that fail its `where`
    substitutes: int = 0  # of its pairs, those that took their places
    dropped: int = 0  # by corrections


def before_curation(counts: Mapping[str, int]) -> int:
    """The pairs without `where` and corrections. Only these can be set against what luck would give."""
    return counts["pairs"] + counts["filtered"] - counts["substitutes"] + counts["dropped"]


def repeated_group(group_id: str, parent: str) -> str:
    """The id of a group that puts the same prompt again, below an extra node."""
    return f"{group_id}@{parent}"


def is_repeated(group_id: str) -> bool:
    """Such a group is only evidence of a value. As training data it would repeat its prompt many times."""
    return "@" in group_id


def pair_id(pair_set: str, *sample_ids: str) -> str:
    """By MD5, which DuckDB has too: the catalog gives ids to the pairs that earlier releases stored."""
    text = " ".join([pair_set, *sample_ids])
    return f"pair-{hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()[:16]}"


def slot(group_id: str, index: int) -> str:
    """A sample's place in its group, known before it is drawn. Up to 0.4, this was also its id."""
    return f"{group_id}-{index}"
