"""How answers are executed and compared."""

import functools
import operator
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from rollmill.core.config.section import Section, complaint

MAX_PROBES = 100

Rule = Literal["standard", "bird", "spider", "soft_f1"]


class Grading(Section):
    """How answers are executed and compared."""

    rule: Rule | None = None
    """How a result is compared with the gold's. By default it follows the file: `bird` for BIRD's, `spider`
    for Spider's, and otherwise `standard`. `soft_f1` gives partial rewards, and BIRD's verdicts."""
    drop_distinct: bool = False
    """Under `spider`, remove DISTINCT from both queries, as the official grader does by default."""
    timeout_s: float = Field(default=30.0, ge=0.001, le=1_000_000)
    """The limit on one query's CPU time. A repository's tests get this on top of three times what they take
    without a patch, and ten times this where that is not known."""
    max_rows: PositiveInt = 2_000_000
    """A result with more rows is `too_large`."""
    max_cell_bytes: PositiveInt = 16_000_000
    """A query that builds a longer value is `too_large`."""
    memory_mb: int = Field(default=1500, ge=16, le=1_000_000_000)
    """A query that needs more memory is `too_large`."""
    preview: Literal["table", "pandas"] = "table"
    """How result rows are shown to a model."""
    # These are left out of a dump at their defaults, as keys of stored rows hold this section.
    pick: Literal["final", "first"] = Field(default="final", exclude_if=lambda pick: pick == "final")
    """Which of a reply's queries is graded: the one it settles on, or the first, as older drivers do."""
    suite: bool = Field(default=False, exclude_if=operator.not_)
    """An answer must match on every `.sqlite` file in its database's folder, as in Spider's test suite."""
    probes: int = Field(default=3, ge=0, le=MAX_PROBES)
    """Run right answers again on this many altered copies of the database. One that differs from the gold
    there is `fragile`, and one that ignores the data gets no reward. 0 turns this off."""

    @model_validator(mode="after")
    def _only_spider_drops_distinct(self) -> Self:
        if self.drop_distinct and self.rule not in ("spider", None):
            raise complaint("drop_distinct", f"applies only to the spider rule, and the rule is {self.rule}.")
        return self

    def following(self, own: Rule | None) -> Self:
        """With the rule settled, for a task whose file has the rule `own`."""
        if self.rule:
            return self
        dropping = self.drop_distinct and own == "spider"
        return self.model_copy(update={"rule": own or "standard", "drop_distinct": dropping})

    @property
    def rule_label(self) -> str:
        """The rule as results record it."""
        return "spider_drop_distinct" if self.drop_distinct else self.rule or "standard"


@functools.lru_cache(64)
def stored_grading(stored: str | None) -> Grading:
    """The settings that a task carries."""
    return Grading.model_validate_json(stored or "{}")


def rules_in_use(stored: Iterable[str | None]) -> str:
    """The rules of these tasks' settings, as in "bird, standard"."""
    return ", ".join(sorted({stored_grading(each).rule_label for each in stored}))
