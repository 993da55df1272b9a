"""Which tasks to read, and which to train on."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote

from pydantic import AfterValidator, Field, PositiveInt, field_validator

from rollmill.core.config.environments import UNTRAINABLE, Flag
from rollmill.core.config.section import Name, Place, Section

URL = re.compile(r"(postgres(?:ql)?|mysql|mariadb|mssql|oracle|snowflake|bigquery|duckdb)(?:\+\w+)?:/", re.I)
_PASSWORD = re.compile(r"://.*:.*@|password\s*=", re.IGNORECASE | re.DOTALL)


def databases_place(given: Path | str) -> Path | str:
    """A server stays text. No message repeats a URL, as it may hold a password."""
    text = str(given).strip()
    if _PASSWORD.search(unquote(text)):
        raise ValueError(
            "the URL holds a password, which results and logs would keep. Leave it out, and put it in "
            "~/.pgpass or in the variable PGPASSWORD."
        )
    if not (url := URL.match(text)):
        return Path(os.path.expanduser(given))  # noqa: PTH111, never raises
    if not url[1].lower().startswith("postgres"):
        raise ValueError(
            f"this is a {url[1]} URL, and the `sql` environment runs SQLite, DuckDB and PostgreSQL. "
            "For any other, write an environment of your own (see docs/environments.md)."
        )
    if not text.startswith("/", url.end()):
        raise ValueError("a URL starts with postgresql://, and must be given as text and not as a Path.")
    return f"postgresql:/{text[url.end() :]}"


Databases = Annotated[Path | str, AfterValidator(databases_place)]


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
    databases: Databases | None = None
    """A SQLite or DuckDB file, a folder of them, or a PostgreSQL URL, as in `postgresql://reader@host:5432`.
    With `/name` after it, all tasks use that database. The password goes in `~/.pgpass` or `PGPASSWORD`."""
    repos: Place | None = None
    """A folder of local clones. A task's `owner/name` is found as that, as `owner__name` or as `name`.
    With it, SWE-bench and SWE-smith rows do not use their published images."""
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
    """A file whose rows have a `task_id`, and a corrected `sql` or a reason to `drop` the task.
    A row with a `pair_id` drops only that pair."""
