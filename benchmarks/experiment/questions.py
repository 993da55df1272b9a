"""The experiment's three sets of Spider questions."""

import json
from pathlib import Path

from rollmill.core.ids import number

MAX_COLUMNS = 18


def select_questions(spider: Path) -> dict[str, list[dict]]:
    """Questions on small databases. Spider's dev databases occur in neither set of train questions."""
    small = {
        schema["db_id"]
        for schema in _read(spider / "tables.json")
        if len(schema["column_names_original"]) - 1 <= MAX_COLUMNS  # the first entry is `*`
        and (spider / "database" / schema["db_id"]).is_dir()
    }
    train, dev = (
        [{key: row[key] for key in ("db_id", "question", "query")} for row in rows if row["db_id"] in small]
        for rows in (_read(spider / "train_spider.json"), _read(spider / "dev.json"))
    )
    return {
        "warm_start": [row for row in train if _half(row) == 0],
        "rollouts": [row for row in train if _half(row) == 1],
        "held_out": dev,
    }


def _half(row: dict) -> int:
    """By gold query, so that a question and its paraphrase fall on the same side."""
    return number(row["db_id"], "".join(row["query"].lower().split()).rstrip(";")) % 2


def _read(path: Path) -> list[dict]:
    return json.loads(path.read_bytes())
