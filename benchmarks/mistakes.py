"""How often the kinds of mistake agree with labels on real wrong predictions, and what they cost.

    python benchmarks/mistakes.py DATA [--unlabelled]

DATA holds spider/database, bird/dev_databases and verdicts/*_dev.jsonl. `--unlabelled` prints the drawn
predictions with both results and without their kinds, which is what the labels were written from.
"""

import argparse
import json
import random
import sqlite3
import time
from collections import Counter
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rollmill.core.config.environments import Grading
from rollmill.environments.sql.connection import Execution, Query, decode_rows
from rollmill.environments.sql.databases import locate
from rollmill.environments.sql.executor import Executor
from rollmill.environments.sql.mistakes import Names, find_mistakes

LABELS = Path(__file__).with_name("mistake_labels.json")
SEED, DRAWN = 17, 100


class Wrong(NamedTuple):
    gold_sql: str
    sql: str
    gold: Execution
    answer: Execution
    names: Names


@cache
def column_names(path):
    query = "SELECT lower(t.name), lower(c.name) FROM sqlite_master AS t, pragma_table_info(t.name) AS c"
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        return frozenset(connection.execute(query))


def wrong_predictions(data):
    """By id, each distinct prediction that ran and that its own benchmark's grader calls wrong."""
    rows = {}
    for file in sorted(data.glob("verdicts/*_dev.jsonl")):
        is_spider = file.name.startswith("spider")
        folder = data / ("spider/database" if is_spider else "bird/dev_databases")
        for row in map(json.loads, file.read_text().splitlines()):
            if not row["spider_exec" if is_spider else "bird_ex"]:
                path = folder / row["db_id"] / f"{row['db_id']}.sqlite"
                rows.setdefault((path, row["gold_sql"], row["pred_sql"]), row["id"])
    queries = {key: [Query(locate(str(key[0])), sql) for sql in key[1:]] for key in rows}
    with closing(Executor(Grading(), cache=None, jobs=1)) as executor:
        ran = executor.run(query for both in queries.values() for query in both)
    return {
        rows[path, gold, sql]: Wrong(gold, sql, *(ran[query] for query in both), column_names(path))
        for (path, gold, sql), both in queries.items()
        if all(ran[query].status == "ok" for query in both)
    }


def draw(predictions):
    return random.Random(SEED).sample(sorted(predictions), DRAWN)


def shown(wrong):
    return "\n".join(
        f"  {name} {' '.join(sql.split())}\n    {ran.row_count} rows: {str(decode_rows(ran.head)[:2])[:100]}"
        for name, sql, ran in (("gold", wrong.gold_sql, wrong.gold), ("pred", wrong.sql, wrong.answer))
    )


def print_agreement(pairs):
    """Each pair is a prediction's labels and the kinds found, as sets."""
    print(f"The same kinds: {sum(labels == found for labels, found in pairs)} of {len(pairs)}")
    print(f"At least one kind in common: {sum(bool(labels & found) for labels, found in pairs)}")
    labelled = Counter(kind for labels, _ in pairs for kind in labels)
    named = Counter(kind for _, found in pairs for kind in found)
    both = Counter(kind for labels, found in pairs for kind in labels & found)
    print("\n| Kind | Labelled | Found | Both |\n|---|---|---|---|")
    for kind, _ in (labelled | named).most_common():
        print(f"| `{kind}` | {labelled[kind]} | {named[kind]} | {both[kind]} |")
    print(f"| All | {labelled.total()} | {named.total()} | {both.total()} |\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--unlabelled", action="store_true")
    given = parser.parse_args()
    if not (predictions := wrong_predictions(given.data.resolve())):
        parser.error(f"{given.data} holds no verdicts/*_dev.jsonl")
    if given.unlabelled:
        for name in draw(predictions):
            print(name, shown(predictions[name]), sep="\n")
        return

    started = time.process_time()
    found = {name: set(find_mistakes(*wrong)) for name, wrong in predictions.items()}
    each = (time.process_time() - started) / len(found)
    print_agreement([(set(kinds), found[name]) for name, kinds in json.loads(LABELS.read_text()).items()])
    print(f"{len(found):,} wrong predictions, {1000 * each:.2f} ms of CPU each, with parsing")
    print(f"Unanalysed: {sum(not kinds for kinds in found.values())}")
    print(f"Only other_mistake: {sum(kinds == {'other_mistake'} for kinds in found.values())}")


if __name__ == "__main__":
    main()
