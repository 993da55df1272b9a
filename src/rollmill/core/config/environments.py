"""The built-in environments' names, defaults, flags and sections: SQL's first, and then bash's.

A config is checked before any environment is imported, so these cannot live with their code.
A user's environment shares `grading.timeout_s` and `sandbox`.
"""

import functools
import operator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints, model_validator

from rollmill.core.config.section import Section, complaint

BuiltIn = Literal["sql", "bash"]
BUILT_IN: tuple[str, ...] = get_args(BuiltIn)
DEFAULT_ENVIRONMENT = "sql"
AGENT_TURNS = {"bash": 20}  # the default `max_turns` of those whose answers only an episode can give
MATS_SECTIONS: dict[str, dict[str, object]] = {
    "schema_text": {"style": "mats"},
    "grading": {"rule": "bird", "probes": 0, "preview": "pandas"},
}
MAX_PROBES = 100

Rule = Literal["standard", "bird", "spider", "soft_f1"]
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
UNTRAINABLE = (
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


class SchemaText(Section):
    """How a database is described in prompts."""

    style: Literal["create_table", "mats", "compact"] = "create_table"
    """The layout."""
    values: NonNegativeInt = 2
    """Example values per column, and the most that a column gives of those that match the question."""
    matches: Literal["after", "inline"] = "after"
    """Where the values that match the question go. `after` the schema, all of a database's prompts begin
    alike, and a server computes that part once. `inline`, the default under `mats`, they replace examples."""
    descriptions: bool = True
    """Use BIRD's description files and `tables.json` where they exist."""
    max_tokens: PositiveInt | None = None
    """A budget in estimated tokens, met by dropping values and then descriptions."""
    # Left out of dumps when unset, so that the digests of runs without it stay what they were.
    max_columns: PositiveInt | None = Field(default=None, exclude_if=lambda limit: limit is None)
    """Show at most this many columns, keys included: those that the question most likely needs."""

    @model_validator(mode="before")
    @classmethod
    def _mats_keeps_its_layout(cls, given: Any) -> Any:
        is_mats = isinstance(given, dict) and given.get("style") == "mats"
        return {"matches": "inline", **given} if is_mats else given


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


Variable = Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")]


class Sandbox(Section):
    """Where a bash agent's commands and a repository's tests run."""

    kind: Literal["bubblewrap", "host"] = "bubblewrap"
    """`host` runs model-written commands as you, with no isolation at all."""
    python: Path | None = None
    """The interpreter behind `python` and `pytest`, in tasks without an image. By default, rollmill's own."""
    read_only: tuple[Path, ...] = ()
    """More folders to show without an image, such as a toolchain. The agent can read everything in them."""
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
