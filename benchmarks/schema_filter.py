"""For how many questions `schema_text.max_columns` keeps every table and column of the gold query.

python benchmarks/schema_filter.py SPIDER_FOLDER BIRD_FOLDER [--columns 20 30 40 60] [--signals]
"""

import argparse
import json
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

from rollmill.core.config.environments import SchemaText
from rollmill.environments.sql.schema.narrowing import WEIGHTS
from rollmill.environments.sql.schema.structure import quoted, tables_in
from rollmill.environments.sql.schema.text import with_schema_text
from rollmill.environments.sql.task import SqlTask

# Every second of BIRD's databases in order of width. The ranking was tuned on the others and on Spider.
HELD_OUT = {
    "debit_card_specializing",
    "student_club",
    "thrombosis_prediction",
    "california_schools",
    "card_games",
}
WIDE = 40


def create_empty(path, entry):
    """A database without rows, from its entry in `dev_tables.json`."""
    tables, columns = entry["table_names_original"], entry["column_names_original"]
    primary = [at for key in entry["primary_keys"] for at in (key if isinstance(key, list) else [key])]
    with closing(sqlite3.connect(path)) as connection:
        for number, table in enumerate(tables):
            own = {at: quoted(name) for at, (owner, name) in enumerate(columns) if owner == number}
            parts = [f"{name} {entry['column_types'][at]}" for at, name in own.items()]
            if key := [own[at] for at in primary if at in own]:
                parts.append(f"PRIMARY KEY ({', '.join(key)})")
            for child, parent in entry["foreign_keys"]:
                if child in own:
                    target = f"{quoted(tables[columns[parent][0]])} ({quoted(columns[parent][1])})"
                    parts.append(f"FOREIGN KEY ({own[child]}) REFERENCES {target}")
            connection.execute(f"CREATE TABLE {quoted(table)} ({', '.join(parts)})")


def bird_tasks(bird, scratch):
    shutil.copy(bird / "dev_tables.json", scratch)
    for entry in json.loads((bird / "dev_tables.json").read_text()):
        (folder := scratch / "dev_databases" / entry["db_id"]).mkdir(parents=True)
        for original in (bird / "dev_databases" / folder.name).resolve().iterdir():
            (folder / original.name).symlink_to(original)
        if not (path := folder / f"{folder.name}.sqlite").exists():
            create_empty(path, entry)
    return tasks_in(bird / "dev.json", scratch / "dev_databases")


def tasks_in(file, databases):
    return [
        SqlTask(
            task_id=str(at),
            split="dev",
            family="sql",
            question=row["question"],
            evidence=row.get("evidence", ""),
            gold_sql=row.get("SQL") or row["query"],
            db_id=row["db_id"],
            db_path=str(path),
        )
        for at, row in enumerate(json.loads(file.read_text()))
        if (path := databases / row["db_id"] / f"{row['db_id']}.sqlite").exists()
    ]


def widths_of(tasks):
    paths = {task.db_id: task.db_path for task in tasks}
    return {name: sum(len(table.columns) for table in tables_in(path)) for name, path in paths.items()}


def report(tasks, groups, limits):
    """`groups` maps a label to the names of its databases."""
    started = time.process_time()
    runs = [with_schema_text(tasks, SchemaText(max_columns=limit)) for limit in limits]
    print(f"\n{(time.process_time() - started) / len(tasks) / len(limits) * 1000:.1f} CPU ms a question\n")
    print(f"| Databases | Questions | {' | '.join(map(str, limits))} |\n|{'---|' * (len(limits) + 2)}")
    for label, names in groups.items():
        kept = [[bool(t.gold_columns_kept) for t in run if t.db_id in names] for run in runs]
        if count := len(kept[0]):
            print(f"| {label} | {count:,} | {' | '.join(f'{sum(each) / count:.1%}' for each in kept)} |")


def bird_groups(widths):
    wide, tuned = {name for name in widths if widths[name] > WIDE}, set(widths) - HELD_OUT
    groups = {}
    for label, names in (("All", set(widths)), ("Tuned on", tuned), ("Held out", HELD_OUT)):
        groups |= {label: names, f"{label}, wider than {WIDE}": names & wide}
    for name in sorted(widths, key=widths.get):
        groups[f"`{name}`, {widths[name]} columns{', held out' * (name in HELD_OUT)}"] = {name}
    return groups


def report_signals(groups, limit):
    """`groups` maps a label to its tasks."""
    print(f"\n| Signal left out, at {limit} columns | {' | '.join(groups)} |\n|{'---|' * (len(groups) + 1)}")
    for signal in ("none", *WEIGHTS):
        with mock.patch.dict(WEIGHTS, {signal: 0}):
            runs = [with_schema_text(tasks, SchemaText(max_columns=limit)) for tasks in groups.values()]
        shares = [sum(bool(task.gold_columns_kept) for task in run) / len(run) for run in runs]
        print(f"| {signal} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def on_wide_databases(tasks):
    widths = widths_of(tasks)
    return [task for task in tasks if widths[task.db_id] > WIDE]


def main(arguments, scratch):
    bird, databases = bird_tasks(arguments.bird, scratch), arguments.spider / "database"
    files = [arguments.spider / name for name in ("train_spider.json", "dev.json")]
    spider = on_wide_databases([task for file in files for task in tasks_in(file, databases)])
    if arguments.signals:
        tuned = on_wide_databases([task for task in bird if task.db_id not in HELD_OUT])
        for limit in arguments.columns:
            report_signals({"BIRD, tuned on": tuned, "Spider": spider}, limit)
        return
    report(bird, bird_groups(widths_of(bird)), arguments.columns)
    report(spider, {f"Spider, wider than {WIDE}": {task.db_id for task in spider}}, arguments.columns)
    # Spider has this database too, which shows what rows add where BIRD's file is missing.
    (path := scratch / "dev_databases/formula_1/formula_1.sqlite").unlink()
    shutil.copy(databases / "formula_1/formula_1.sqlite", path)
    races = [task for task in bird if task.db_id == "formula_1"]
    report(races, {"BIRD's `formula_1` on Spider's rows": {"formula_1"}}, arguments.columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spider", type=Path)
    parser.add_argument("bird", type=Path)
    parser.add_argument("--columns", type=int, nargs="+", default=[20, 30, 40, 60])
    parser.add_argument("--signals", action="store_true", help="leave out each signal in turn")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
