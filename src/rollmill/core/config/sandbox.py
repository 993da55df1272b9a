"""Where a bash agent's commands run."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints

from rollmill.core.config.section import Section

Variable = Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")]


class Sandbox(Section):
    """Where a bash agent's commands and a repository's tests run."""

    kind: Literal["bubblewrap", "host"] = "bubblewrap"
    """`host` runs model-written commands as you, with no isolation at all."""
    python: Path | None = None
    """The interpreter behind `python` and `pytest`, with its packages. By default, rollmill's own."""
    read_only: tuple[Path, ...] = ()
    """More folders to show, such as a toolchain. The agent can read everything in them."""
    env: dict[Variable, str] = Field(default_factory=dict)
    """Environment variables to set. None of yours is passed on. A `PATH` goes before the system's."""
    command_timeout_s: PositiveFloat = 60
    """The time limit of one of the agent's commands. For the graded tests, see `grading.timeout_s`."""
    memory_mb: Annotated[int, Field(ge=32)] = 2048
    """The memory of one command's processes together."""
    max_processes: Annotated[int, Field(ge=8)] = 256
    """The most processes and threads of one command."""
    disk_mb: PositiveInt = 512
    """What an episode may add to its repository, and again to each scratch folder. It is held in memory."""
    max_output_bytes: Annotated[int, Field(ge=100, le=10_000_000)] = 8000
    """Longer output is cut in the middle."""
