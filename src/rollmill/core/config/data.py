"""Which tasks to read, how to describe their databases, and which to train on."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from rollmill.core.config.section import Name, Place, Section

Flag = Literal[
    "empty_gold",
    "null_gold",
    "zero_gold",
    "tie_at_limit",
    "unstable_gold",
    "broken_alternative",
    "corrected_gold",
    "repeated_question",
    "heldout_question",
    "heldout_gold",
    "heldout_sql_shape",
    "heldout_database",
    "no_ready_prompt",
    "schema_over_budget",
    "gold_column_dropped",
    "tests_hit_limit",
    "pass_to_pass_fails",
    "missing_import",
    "missing_program",
    "missing_file",
    "fail_to_pass_missing",
]


class DataSource(Section):
    """One file of tasks."""

    split: Name
    """Only `train` is exported. Every other split is held out."""
    path: Place
    """The task file. Its format is recognised from the content."""
    encoding: str = "utf-8"
    """For a task file that is not Unicode, such as `cp1250`. A byte-order mark overrides it."""
    environment: Name | None = None
    """The environment of all its rows. By default each row's own, or the only one that the stages use."""
    databases: Place | None = None
    """A folder of `<db_id>/<db_id>.sqlite`, a flat folder of SQLite files, or the one file all tasks use."""
    repos: Place | None = None
    """A folder of local clones. A task's `owner/name` is found as that, as `owner__name` or as `name`."""
    fields: dict[str, str] = Field(default_factory=dict)
    """The file's own name for any of our fields, with dots for nested ones, as in `{sql: label.text}`."""
    family: str | None = None
    """The family of tasks that name none. By default, their environment."""
    limit: PositiveInt | None = None
    """Take the first N questions of the file."""
    sample: PositiveInt | None = None
    """Take the N runnable questions with the lowest seeded id hash."""
    prompts: str | None = None
    """Ready-made user prompts: a file, a folder, or a Hugging Face data set as `owner/name[@revision]`."""
    missing_prompt: Literal["exclude", "fall_back"] = "exclude"
    """What happens to a task that `prompts` lacks. `fall_back` builds the usual prompt and flags the task."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError(
                f"unknown encoding {encoding!r}. Use one of Python's names, such as cp1252 for Windows in "
                "western Europe and the Americas, or cp1250 in central Europe."
            ) from None
        return encoding


class SchemaText(Section):
    """How a database is described in prompts."""

    style: Literal["create_table", "mats", "compact"] = "create_table"
    """The layout."""
    values: NonNegativeInt = 2
    """Example values per column, the best matches to the question first."""
    descriptions: bool = True
    """Use BIRD's description files and `tables.json` where they exist."""
    max_tokens: PositiveInt | None = None
    """A budget in estimated tokens, met by dropping values and then descriptions."""
    # Left out of dumps when unset, so that the digests of runs without it stay what they were.
    max_columns: PositiveInt | None = Field(default=None, exclude_if=lambda limit: limit is None)
    """Show at most this many columns, keys included: those that the question most likely needs."""


class Audit(Section):
    """What follows from the audit's flags, and from your own review."""

    untrainable: tuple[Flag | Name, ...] = (
        "empty_gold",
        "null_gold",
        "zero_gold",
        "tie_at_limit",
        "unstable_gold",
        "heldout_question",
        "heldout_gold",
        "missing_import",
        "missing_program",
        "missing_file",
        "fail_to_pass_missing",
    )
    """Flags that keep a task out of every export. Those that your own environment sets may be listed too."""
    corrections: Place | None = None
    """A file whose rows have a `task_id`, and a corrected `sql` or a reason to `drop` the task."""
