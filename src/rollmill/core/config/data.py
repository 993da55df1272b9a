"""Which tasks to read, and which to train on."""

from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from rollmill.core.config.environments import UNTRAINABLE, Flag
from rollmill.core.config.section import Name, Place, Section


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


class Audit(Section):
    """What follows from the audit's flags, and from your own review."""

    untrainable: tuple[Flag | Name, ...] = UNTRAINABLE
    """Flags that keep a task out of every export. Those that your own environment sets may be listed too."""
    corrections: Place | None = None
    """A file whose rows have a `task_id`, and a corrected `sql` or a reason to `drop` the task."""
