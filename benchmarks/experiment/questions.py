"""The experiment's three sets of Spider questions."""

import json
from pathlib import Path

from rollmill.core.ids import number

# Short prompts keep the CPU time down. The held-out limit is the lowest that leaves 600 questions.
MAX_TRAIN_COLUMNS = 18
MAX_HELD_OUT_COLUMNS = 25


def select_questions(spider: Path) -> dict[str, list[dict]]:
    """Questions on small databases. Spider's dev databases occur in neither set of train questions."""
    train = _on_small_databases(spider, "train_spider.json", MAX_TRAIN_COLUMNS)
    return {
        "warm_start": [row for row in train if _half(row) == 0],
        "rollouts": [row for row in train if _half(row) == 1],
        "held_out": _on_small_databases(spider, "dev.json", MAX_HELD_OUT_COLUMNS),
    }


def _on_small_databases(spider: Path, name: str, max_columns: int) -> list[dict]:
    small = {
        schema["db_id"]
        for schema in _read(spider / "tables.json")
        if len(schema["column_names_original"]) - 1 <= max_columns  # the first entry is `*`
        and (spider / "database" / schema["db_id"]).is_dir()
    }
    return [
        {key: row[key] for key in ("db_id", "question", "query")}
        for row in _read(spider / name)
        if row["db_id"] in small
    ]


def _half(row: dict) -> int:
    """By gold query, so that a question and its paraphrase fall on the same side."""
    return number(row["db_id"], "".join(row["query"].lower().split()).rstrip(";")) % 2


def _read(path: Path) -> list[dict]:
    return json.loads(path.read_bytes())
