"""CPU time of schema text on a large generated shop, against another checkout's code if one is named.

python benchmarks/large_database.py shop.sqlite [--megabytes 1000] [--jobs 1] [--against OTHER/src]
"""

import argparse
import itertools
import json
import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, email TEXT, city TEXT, segment TEXT, joined DATE);
CREATE TABLE products (id INTEGER PRIMARY KEY, title TEXT, category TEXT, price REAL);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers,
  product_id INTEGER REFERENCES products, status TEXT, placed DATETIME, quantity INTEGER, note TEXT);
CREATE TABLE reviews (id INTEGER PRIMARY KEY, order_id INTEGER REFERENCES orders, stars INTEGER,
  headline TEXT, body TEXT);
"""
STATUSES = ("open", "paid", "shipped", "returned", "cancelled")
QUESTIONS = 200

# A process for each measurement, so that it has its own code, imports and peak memory.
MEASURE = """
import json, resource, sys, time
from rollmill.core.config.environments import SchemaText
from rollmill.core.ids import digest
from rollmill.environments.sql.task import SqlTask
from rollmill.environments.sql.schema.text import with_schema_text
path, questions, options = json.load(sys.stdin)
tasks = [SqlTask(task_id=text, split="dev", family="sql", question=text, db_path=path) for text in questions]
cpu, wall = time.process_time(), time.monotonic()
texts = [task.schema for task in with_schema_text(tasks, SchemaText(), **options)]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
print(json.dumps([time.process_time() - cpu, time.monotonic() - wall, peak, digest(texts)]))
"""


class Language:
    """Invented words, as unevenly used as real ones. A few have accents."""

    def __init__(self, rng):
        syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"] + ["né", "mü"]
        self.words = ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(30_000)]
        self.weights = list(itertools.accumulate(1 / (rank + 20) for rank in range(len(self.words))))
        self.rng = rng

    def say(self, count):
        return " ".join(self.rng.choices(self.words, cum_weights=self.weights, k=count))


def generate(path, megabytes):
    rng = random.Random(0)
    language, below = Language(rng), rng.randrange
    customers, products, orders, reviews = (megabytes * rows for rows in (1200, 200, 7000, 1150))
    cities, bodies = [language.say(1).title() for _ in range(2000)], [language.say(45) for _ in range(5000)]

    def day():
        return f"{2015 + below(10)}-{1 + below(12):02}-{1 + below(28):02}"

    def customer(at):
        name = language.say(2)
        email = f"{name.replace(' ', '.')}{below(100)}@example.com"
        return at, name.title(), email, rng.choice(cities), rng.choice(("retail", "trade")), day()

    def product(at):
        return at, language.say(4).title(), language.words[below(60)], below(100_000) / 100

    def order(at):
        placed, note = f"{day()} {below(24):02}:{below(60):02}", language.say(5) if below(3) else None
        return at, below(customers), below(products), rng.choice(STATUSES), placed, 1 + below(9), note

    def review(at):
        return at, below(orders), 1 + below(5), language.say(3).capitalize(), rng.choice(bodies)

    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(TABLES)
        for row, count in ((customer, customers), (product, products), (order, orders), (review, reviews)):
            marks = ", ".join("?" * len(row(0)))
            connection.executemany(f"INSERT INTO {row.__name__}s VALUES ({marks})", map(row, range(count)))


def questions():
    language = Language(rng := random.Random(0))
    forms = (
        "How many {status} orders did {name} place in {year}?",
        "What is the price of {name}?",
        "Which customers in {name} have an order that is {status}?",
        "List the reviews that mention {name}.",
    )
    return [
        rng.choice(forms).format(
            status=rng.choice(STATUSES), name=language.say(2).title(), year=rng.randrange(2015, 2025)
        )
        for _ in range(QUESTIONS)
    ]


def measure(label, path, source=None, **options):
    output = subprocess.check_output(
        [sys.executable, "-c", MEASURE],
        input=json.dumps([str(path), questions(), options]).encode(),
        env=os.environ | ({"PYTHONPATH": str(source)} if source else {}),
    )
    cpu, wall, peak, texts = json.loads(output)
    print(f"{label}: {cpu:.1f} CPU s, {wall:.1f} s on the clock, peak {peak} MB", flush=True)
    return cpu, texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path, help="generated when it is missing")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    if not arguments.database.exists():
        generate(arguments.database, arguments.megabytes)
    print(f"{arguments.database.stat().st_size / 1e6:,.0f} MB, {QUESTIONS} questions", flush=True)
    seconds, texts = measure("this checkout", arguments.database, jobs=arguments.jobs)
    if arguments.against:
        other_seconds, other_texts = measure("the other", arguments.database, arguments.against)
        print(f"{other_seconds / seconds:.1f} times less CPU; the same texts: {texts == other_texts}")
