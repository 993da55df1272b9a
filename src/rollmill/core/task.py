"""The unit of work: one question or one issue."""

from dataclasses import dataclass, field

TRAIN_SPLIT = "train"


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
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

    # Where it runs. Paths are absolute.
    db_id: str | None = None
    db_path: str | None = None
    repo: str | None = None
    base_commit: str | None = None

    # The private target, which no template can reach.
    gold_sql: str | None = None
    test_command: str | None = None
    protected: list[str] = field(default_factory=list)
    test_patch: str | None = None
    fail_to_pass: list[str] = field(default_factory=list)
    pass_to_pass: list[str] = field(default_factory=list)

    # What the audit found.
    content_digest: str | None = None  # of the database or the repository
    excluded: str | None = None  # why it cannot run, as "<kind>: <detail>"
    flags: list[str] = field(default_factory=list)
    trainable: bool = False
    grading: str | None = None  # the settings it was audited under, as JSON, which the reward then uses
    open_thought: str = ""  # the mark, such as <think>, with which its first prompt begins the reasoning
