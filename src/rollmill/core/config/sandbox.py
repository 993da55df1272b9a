"""Where a bash agent's commands run."""

from typing import Literal

from rollmill.core.config.section import Section


class Sandbox(Section):
    """Where a bash agent's commands and a repository's tests run."""

    kind: Literal["bubblewrap", "host"] = "bubblewrap"
    """`host` runs model-written commands with no isolation at all."""
