"""A task as the SQL environment sees it, and its flags, exclusions and mistakes in plain words."""

from dataclasses import dataclass, field
from typing import Any

from rollmill.core.task import DEFAULT_DIALECT, TypedTask


@dataclass(frozen=True, slots=True, kw_only=True)
class SqlTask(TypedTask):
    INPUTS = ("schema", "question", "issue", "evidence", "db_id", "ready_prompt")
    TARGET = ("gold_sql", "other_golds")
    METADATA = ("db_path", "gold_columns_kept")

    environment: str = "sql"
    evidence: str = ""
    schema: str = ""
    ready_prompt: str | None = None
    dialect: str = DEFAULT_DIALECT
    db_id: str | None = None
    db_path: str | None = None  # absolute, or a URL
    gold_sql: str | None = None
    other_golds: list[str] = field(default_factory=list)  # further queries whose result is right too
    gold_columns_kept: bool | None = None  # by `schema_text.max_columns`; None where that was not checked

    @property
    def inputs(self) -> dict[str, Any]:
        """The default dialect is left out, as stored digests hold these."""
        named = {} if self.dialect == DEFAULT_DIALECT else {"dialect": self.dialect}
        return super(SqlTask, self).inputs | named

    @property
    def issue(self) -> str:
        return self.question

    @property
    def golds(self) -> list[str]:
        return [self.gold_sql, *self.other_golds] if self.gold_sql else []

    @property
    def target_key(self) -> object:
        return self.golds if self.other_golds else self.gold_sql


EXPLANATIONS = {
    "missing_database": "Its database was not found.",
    "unreadable_database": "Its database file is damaged, or is neither SQLite nor DuckDB.",
    "no_gold": "It has no gold query to compare answers with.",
    "gold_error": "Its gold query fails, so no answer could be marked right.",
    "gold_timeout": "Its gold query does not finish within the time limit.",
    "gold_too_large": "Its gold query's result is larger than the limits allow.",
    "empty_gold": "The gold query returns no rows, so any query that finds nothing counts as right.",
    "null_gold": "The gold query returns only NULL, which a wrong query easily does too.",
    "zero_gold": "The gold query returns only zeros or blanks, which a wrong query easily does too.",
    "tie_at_limit": "Rows tie at the gold query's LIMIT, so a sound query may pick others and be wrong.",
    "unstable_gold": "The gold query reads the clock or draws a random number, so its result can change.",
    "broken_alternative": "One of its gold queries fails, so answers are compared with the others alone.",
    "hard_coded": "The answer is right, but its result is written into it and not read from the data.",
    "heldout_sql_shape": "A held-out gold query differs from its own only in values, aliases or spelling.",
    "heldout_database": "A held-out split uses this database too.",
    "wrong_table": "It reads another table in place of one that the gold query reads.",
    "missing_join": "It leaves out a table that the gold query needs.",
    "wrong_join": "It joins on other columns, in another way, or to a further table that changes the rows.",
    "wrong_filter_value": "It tests the right column against another value, or another spelling of it.",
    "wrong_condition": "A condition is missing or added, or has another column, comparison or logic.",
    "wrong_aggregate": "It counts, sums, averages or groups differently.",
    "wrong_calculation": "Its arithmetic, rounding or formatting differs.",
    "extra_columns": "It returns more columns than the gold query.",
    "missing_columns": "It returns fewer columns than the gold query.",
    "wrong_columns": "It returns as many columns as the gold query, but other ones.",
    "column_order": "It returns the right columns in another order.",
    "order_or_limit": "It sorts differently, or keeps other rows from the top.",
    "duplicates": "It repeats or counts again what the gold query takes once, or the reverse.",
    "other_mistake": "Its result differs in a way that none of the other kinds describes.",
    "no_ready_prompt": "The file of ready-made prompts holds no usable one for it.",
    "schema_over_budget": "Its tables, columns and keys alone take more tokens than the schema's budget.",
    "gold_column_dropped": "Its schema text leaves out a table or a column that the gold query uses.",
}
