"""How answers are executed and compared."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from rollmill.core.config.section import Section


class Grading(Section):
    """How answers are executed and compared."""

    rule: Literal["bird", "spider", "soft_f1"] = "bird"
    """How a result is compared with the gold's."""
    drop_distinct: bool = False
    """Under `spider`, remove DISTINCT from both queries, as the official grader does by default."""
    timeout_s: PositiveFloat = 30
    """The time limit of one query, or of one run of a repository's tests."""
    max_rows: PositiveInt = 2_000_000
    """A result with more rows is `too_large`."""
    max_cell_bytes: PositiveInt = 16_000_000
    """A query that builds a longer value is `too_large`."""
    memory_mb: PositiveInt = 1500
    """A query that needs more memory is `too_large`."""
    preview: Literal["table", "pandas"] = "table"
    """How result rows are shown to a model."""
