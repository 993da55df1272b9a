"""What probes find among published right predictions, and what they cost, all measured in one run.

    python benchmarks/probes.py DATA [--probes N] [--large FILE]

DATA is as for grading.py. Every answer that loses its reward is printed, to be read.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

from grading import read_pairs, timed

from rollmill.core.config.environments import Grading
from rollmill.environments.base import Setup
from rollmill.environments.loader import make_environment
from rollmill.environments.sql.connection import connect_read_only
from rollmill.environments.sql.probes import write_altered_copy
from rollmill.environments.sql.task import SqlTask


def grader(grading):
    def grade(pairs, jobs):
        blank = {"task_id": "", "split": "dev", "family": "sql", "question": ""}
        attempts = [(SqlTask(**blank, db_path=path, gold_sql=gold), sql) for path, gold, sql in pairs]
        with closing(
            make_environment("sql", None, Setup(grading=grading, jobs=jobs, names_mistakes=False))
        ) as sql:
            return sql.grade(attempts)

    return grade


def measure(name, pairs, rule, probes):
    plain, plain_s, _ = timed(grader(Grading(rule=rule, probes=0)), pairs, 1)
    probed, probed_s, _ = timed(grader(Grading(rule=rule, probes=probes)), pairs, 1)
    if [each.correct for each in plain] != [each.correct for each in probed]:
        raise SystemExit(f"{name}: probes changed a verdict.")
    right = {pair: each for pair, each in zip(pairs, probed, strict=True) if each.correct}
    lost = [pair for pair, each in right.items() if not each.reward]
    fragile = sum(bool(each.fragile) for each in right.values())
    times = f"{plain_s:.1f} | {probed_s:.1f} | {probed_s / plain_s:.2f}"
    print(f"| {name} | {len(right):,} | {fragile:,} | {len(lost):,} | {times} |")
    return lost


def planted(pairs):
    """For each gold of one value: that value as a constant, bare and in two disguises."""
    for path, gold in dict.fromkeys(pair[:2] for pair in pairs):
        with closing(connect_read_only(path)) as database:
            rows = database.execute(gold).fetchmany(2)
            if len(rows) == 1 and len(rows[0]) == 1 and rows[0][0] is not None:
                (value,) = database.execute("SELECT quote(?)", rows[0]).fetchone()
                (table,) = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchone()
                yield path, gold, f"SELECT {value}"
                yield path, gold, f'SELECT {value} FROM "{table}" LIMIT 1'
                yield path, gold, f'SELECT CASE WHEN count(*) >= 0 THEN {value} END FROM "{table}"'


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--probes", type=int, default=3)
    parser.add_argument("--large", type=Path, help="also time one copy of this database")
    given = parser.parse_args()
    data, lost, every = given.data.resolve(), [], []
    print("| Work | Distinct right answers | Fragile | Reward lost | Plain, CPU s | Probed | Ratio |")
    for file in sorted(data.glob("verdicts/*_dev.jsonl")):
        every += (pairs := read_pairs(data, file))
        lost += measure(file.stem, pairs, "spider" if "spider" in file.name else "bird", given.probes)
    for path, gold, sql in dict.fromkeys(lost):
        print(f"\n{Path(path).stem}\n  gold:   {gold}\n  answer: {' '.join(sql.split())}")
    measure("planted constants", list(planted(every)), "bird", given.probes)
    if given.large:
        with tempfile.TemporaryDirectory() as folder:
            started, copy = time.process_time(), Path(folder, "copy.sqlite")
            write_altered_copy(str(given.large), copy, 1)
            sizes = " to ".join(f"{each.stat().st_size / 1e6:,.1f} MB" for each in (given.large, copy))
            print(f"One copy, from {sizes}: {time.process_time() - started:.1f} CPU s")


if __name__ == "__main__":
    main()
