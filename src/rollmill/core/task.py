"""The unit of work: one question or one issue."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

TRAIN_SPLIT = "train"
COLUMN_INPUTS = ("schema", "question", "issue", "evidence", "db_id", "ready_prompt")
COLUMN_TARGET = (
    "gold_sql",
    "other_golds",
    "test_command",
    "protected",
    "test_patch",
    "fail_to_pass",
    "pass_to_pass",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """The built-in environments have a column for each field. A user's has its fields as JSON."""

    task_id: str
    split: str
    family: str
    environment: str = "sql"
    source: str = ""  # the file it was read from
    position: int = 0  # among that file's tasks, from 0
    difficulty: str | None = None

    # What a model may see.
    question: str  # of a bash task, its issue
    evidence: str = ""
    schema: str = ""
    ready_prompt: str | None = None
    inputs_json: str | None = None

    # Where it runs. Paths are absolute.
    db_id: str | None = None
    db_path: str | None = None
    repo: str | None = None
    base_commit: str | None = None

    # The private target, which no template can reach.
    gold_sql: str | None = None
    other_golds: list[str] = field(default_factory=list)  # further queries whose result is right too
    test_command: str | None = None
    protected: list[str] = field(default_factory=list)
    test_patch: str | None = None
    fail_to_pass: list[str] = field(default_factory=list)
    pass_to_pass: list[str] = field(default_factory=list)
    target_json: str | None = None

    # What the audit found.
    content_digest: str | None = None  # of the database or the repository
    excluded: str | None = None  # why it cannot run, as "<kind>: <detail>"
    flags: list[str] = field(default_factory=list)
    gold_columns_kept: bool | None = None  # by `schema_text.max_columns`; null where that was not checked
    trainable: bool = False
    grading: str | None = None  # the settings it was audited under, as JSON, which the reward then uses
    reply_keys: list[str] = field(default_factory=list)  # of its replies, if its first stage is replayed
    open_thought: str = ""  # the mark, such as <think>, with which its first prompt begins the reasoning
    definition: str | None = None  # of a user's environment, as JSON, from which the reward makes it again
    gold_result: str | None = None  # a preview for the report's reader, which no template or export gets

    def first_draws(self, wanted: int) -> int:
        """How many of the samples that are wanted of its first stage can be had."""
        return min(wanted, len(self.reply_keys) or wanted)

    @property
    def golds(self) -> list[str]:
        return [self.gold_sql, *self.other_golds] if self.gold_sql else []

    @property
    def target_key(self) -> object:
        """Changes with what counts as a right answer. Stored keys hold it."""
        return self.golds if self.other_golds else self.gold_sql or self.target_json

    @property
    def inputs(self) -> dict[str, Any]:
        """What templates see."""
        if self.inputs_json is not None:
            return msgspec.json.decode(self.inputs_json, type=dict[str, Any])
        shown = {"issue": self.question, "ready_prompt": (self.ready_prompt or "").rstrip()}
        return {name: shown[name] if name in shown else getattr(self, name) or "" for name in COLUMN_INPUTS}

    @property
    def target(self) -> dict[str, Any]:
        """What only the environment sees."""
        if self.target_json is not None:
            return msgspec.json.decode(self.target_json, type=dict[str, Any])
        return {name: value for name in COLUMN_TARGET if (value := getattr(self, name))}
