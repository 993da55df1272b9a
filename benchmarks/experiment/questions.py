"""Fills a work folder with the experiment's config and its sets of Spider questions."""

import argparse
import json
import shutil
from pathlib import Path

from rollmill.core.ids import number

# Short prompts keep the CPU time down. The held-out limit is the lowest that leaves 600 questions.
MAX_TRAIN_COLUMNS = 18
MAX_HELD_OUT_COLUMNS = 25
WARM_START, ROLLOUTS = 800, 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spider", type=Path, help="holds train_spider.json, dev.json, tables.json, database/")
    parser.add_argument("work", type=Path, help="a new folder")
    options = parser.parse_args()
    for name in ("train_spider.json", "dev.json", "tables.json", "database"):
        if not (options.spider / name).exists():
            parser.error(f"{options.spider} holds no {name}.")
    if options.work.exists():
        parser.error(f"{options.work} exists already. To resume, run rollmill in it.")
    options.work.mkdir(parents=True)
    for name, questions in select_questions(options.spider).items():
        (options.work / f"{name}.json").write_text(json.dumps(questions, indent=1))
    for name in ("config.yaml", "planner.jinja", "chat.jinja"):
        shutil.copy(Path(__file__).with_name(name), options.work)
    (options.work / "databases").symlink_to((options.spider / "database").resolve())


def select_questions(spider: Path) -> dict[str, list[dict]]:
    """Questions on small databases. Spider's dev databases occur in neither set of train questions."""
    train = _on_small_databases(spider, "train_spider.json", MAX_TRAIN_COLUMNS)
    train.sort(key=lambda row: number(row["db_id"], row["question"]))
    rollouts = [row for row in train if _half(row) == 1][:ROLLOUTS]
    return {
        "warm_start": [row for row in train if _half(row) == 0][:WARM_START],
        "fixed": rollouts,
        "adaptive": rollouts,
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


if __name__ == "__main__":
    main()
