"""The flags and exclusions of SQL tasks, in plain words."""

EXPLANATIONS = {
    "missing_database": "Its database file was not found.",
    "unreadable_database": "Its database file is damaged, or is not SQLite.",
    "no_gold": "It has no gold query to compare answers with.",
    "gold_error": "Its gold query fails, so no answer could be marked right.",
    "gold_timeout": "Its gold query does not finish within the time limit.",
    "gold_too_large": "Its gold query's result is larger than the limits allow.",
    "empty_gold": "The gold query returns no rows, so any query that finds nothing counts as right.",
    "null_gold": "The gold query returns only NULL, which a wrong query easily does too.",
    "tie_at_limit": "Rows tie at the gold query's LIMIT, so a sound query may pick others and be wrong.",
    "unstable_gold": "The gold query reads the clock or draws a random number, so its result can change.",
    "heldout_sql_shape": "A held-out gold query differs from its own only in values, aliases or spelling.",
    "heldout_database": "A held-out split uses this database too.",
    "no_ready_prompt": "The file of ready-made prompts holds no usable one for it.",
    "schema_over_budget": "Its tables, columns and keys alone take more tokens than the schema's budget.",
}
