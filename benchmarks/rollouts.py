"""The workflow against a thread-pool driver, on Spider train at 4x2x2 with one simulated server.

Usage: rollouts.py SPIDER_FOLDER [cpu] [scale] [slots]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml
from simulated_server import Interval, simulate

from rollmill.cli.workflow import snakemake_command
from rollmill.core.config import parse_config
from rollmill.rollout.prepare import questions_of, tasks_of

DRIVER = Path(__file__).with_name("thread_pool_driver.py")
STAGES = {"planner": 4, "validator": 2, "fixer": 2}
SLOTS, LATENCY_S, SLOT_QUESTIONS = 256, 1.0, 2000


@dataclass(frozen=True)
class Usage:
    cpu_s: float  # with every descendant
    wall_s: float
    peak_mb: float  # of the largest process

    def __str__(self) -> str:
        return f"{self.cpu_s:.0f} CPU s, {self.wall_s:.0f} s, largest process {self.peak_mb:.0f} MB"


def measure(command: list[str], folder: Path) -> Usage:
    started = time.monotonic()
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "output.log").read_text()[-3000:])
    return Usage(used.ru_utime + used.ru_stime, time.monotonic() - started, used.ru_maxrss / 1024)


def settings(source: dict[str, object], url: str, shards: int = 1) -> dict[str, object]:
    server = {"engine": "server", "url": url, "revision": "1"}
    stages = [{"name": name, "model": name, "prompt": name, "k": k} for name, k in STAGES.items()]
    stages[1]["output"] = "critique"
    signals = [("planner", "reward"), ("planner", "value"), ("validator", "value"), ("fixer", "reward")]
    return {
        "preset": "mats",
        "shards": shards,
        "data": [{"split": "train"} | source],
        "models": {name: server | {"served_name": name} for name in STAGES},
        "stages": stages,
        "pairs": [
            {"name": f"{stage}-{signal}", "stage": stage, "signal": signal} for stage, signal in signals
        ],
    }


def write_input(spider: Path, count: int | None, copies: int, path: Path) -> Path:
    """Runnable questions with the schema text that the driver needs. Copies differ in their question."""
    source = {"path": spider / "train_spider.json", "databases": spider / "database", "sample": count}
    config = parse_config(settings(source, "http://localhost:1") | {"output": path.parent / "preparation"})
    tasks = [task for task in tasks_of(config, questions_of(config)) if not task.excluded]
    rows = [
        {
            "db_path": t.db_path,
            "schema": t.schema,
            "sql": t.gold_sql,
            "question": f"{t.question} [{copy}.{n}]",
        }
        for copy in range(copies)
        for n, t in enumerate(tasks)
    ]
    path.write_text(json.dumps(rows))
    print(f"{len(rows):,} questions")
    return path


def run_workflow(questions: Path, url: str, shards: int = 1, *targets: str, fuse: bool = False) -> Usage:
    with tempfile.TemporaryDirectory(dir=questions.parent) as name:
        config = Path(name) / "config.yaml"
        config.write_text(yaml.safe_dump(settings({"path": str(questions)}, url, shards) | {"fuse": fuse}))
        return measure(snakemake_command(targets, [config]), Path(name))


def run_driver(questions: Path, url: str, threads: int) -> Usage:
    return measure(
        [sys.executable, str(DRIVER), str(questions), url, str(threads), "out.jsonl"], questions.parent
    )


def busy_share(intervals: list[Interval]) -> float:
    """From the start of the first reply to the end of the last."""
    span = max(end for _, end in intervals) - min(start for start, _ in intervals)
    return sum(end - start for start, end in intervals) / (SLOTS * span)


def compare_cpu(spider: Path, count: int | None, scratch: Path, *, baseline: bool, scale: bool) -> None:
    questions = write_input(spider, count, 1, scratch / "once.json")
    with simulate(questions) as server:
        ours = run_workflow(questions, server.url)
        print(f"workflow: {ours}, {server.drain()[0]:,} generations")
        if baseline:
            trial = scratch / "trial.json"
            trial.write_text(json.dumps(json.loads(questions.read_text())[::100]))
            threads = min((1, 8, 64), key=lambda n: run_driver(trial, server.url, n).cpu_s)
            server.drain()
            theirs = run_driver(questions, server.url, threads)
            print(f"driver at {threads} threads: {theirs}, {server.drain()[0]:,} generations")
            print(f"CPU time, workflow / driver: {ours.cpu_s / theirs.cpu_s:.2f}")
    if scale:
        questions = write_input(spider, count, 10, scratch / "tenfold.json")
        with simulate(questions) as server:
            large = run_workflow(questions, server.url, 10)
        print(f"workflow in ten shards: {large}")
        print(
            f"tenfold / once: {large.cpu_s / ours.cpu_s:.1f} in CPU, {large.wall_s / ours.wall_s:.1f} in time"
        )


def compare_slots(spider: Path, scratch: Path) -> None:
    questions = write_input(spider, SLOT_QUESTIONS, 1, scratch / "slots.json")
    with simulate(questions, slots=SLOTS, latency_s=LATENCY_S) as server:
        for fuse in (True, False):
            ours = run_workflow(questions, server.url, 1, "rollouts", fuse=fuse)
            print(f"fuse {fuse}: {ours}, {busy_share(server.drain()[1]):.1%} of slots busy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spider", type=Path)
    parser.add_argument("parts", nargs="+", choices=["cpu", "scale", "slots"])
    parser.add_argument("--questions", type=int, help="a sample, for a quick look")
    arguments = parser.parse_args()
    spider, parts = arguments.spider.resolve(), arguments.parts
    with tempfile.TemporaryDirectory() as name:
        if "cpu" in parts or "scale" in parts:
            compare_cpu(
                spider, arguments.questions, Path(name), baseline="cpu" in parts, scale="scale" in parts
            )
        if "slots" in parts:
            compare_slots(spider, Path(name))


if __name__ == "__main__":
    main()
