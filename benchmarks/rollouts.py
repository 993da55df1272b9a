"""The workflow against a thread-pool driver at 4x2x2, with one simulated server that replays real queries.

Usage: rollouts.py DATA_FOLDER [cpu] [scale] [slots] [--questions N]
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
from qwen_questions import write_questions
from simulated_server import Interval, Queries, simulate

from rollmill.cli.workflow import snakemake_command

DRIVER = Path(__file__).with_name("thread_pool_driver.py")
STAGES = {"planner": 4, "validator": 2, "fixer": 2}
QUERY_LIMIT_S = 1.0  # as in the driver
SLOTS, LATENCY_S, TRIAL_QUESTIONS = 256, 1.0, 20


@dataclass(frozen=True)
class Usage:
    cpu_s: float  # with every descendant
    wall_s: float
    peak_mb: float  # of the largest process

    def __str__(self) -> str:
        return f"{self.cpu_s:.1f} CPU s, {self.wall_s:.0f} s, largest process {self.peak_mb:.0f} MB"


def measure(command: list[str], folder: Path) -> Usage:
    started = time.monotonic()
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "output.log").read_text()[-3000:])
    return Usage(used.ru_utime + used.ru_stime, time.monotonic() - started, used.ru_maxrss / 1024)


def settings(questions: Path, url: str) -> dict[str, object]:
    server = {"engine": "server", "url": url, "revision": "1"}
    stages = [{"name": name, "model": name, "prompt": name, "k": k} for name, k in STAGES.items()]
    stages[1]["output"] = "critique"
    signals = [("planner", "reward"), ("planner", "value"), ("validator", "value"), ("fixer", "reward")]
    return {
        "preset": "mats",
        "data": [{"split": "train", "path": str(questions)}],
        "grading": {"timeout_s": QUERY_LIMIT_S},
        "models": {name: server | {"served_name": name} for name in STAGES},
        "stages": stages,
        "pairs": [
            {"name": f"{stage}-{signal}", "stage": stage, "signal": signal} for stage, signal in signals
        ],
    }


def run_workflow(questions: Path, url: str, *targets: str, **changes: object) -> Usage:
    with tempfile.TemporaryDirectory(dir=questions.parent) as name:
        config = Path(name) / "config.yaml"
        config.write_text(yaml.safe_dump(settings(questions, url) | changes))
        return measure(snakemake_command(targets, [config]), Path(name))


def run_driver(questions: Path, url: str, threads: int) -> Usage:
    return measure(
        [sys.executable, str(DRIVER), str(questions), url, str(threads), "out.jsonl"], questions.parent
    )


def busy_share(intervals: list[Interval]) -> float:
    """From the start of the first reply to the end of the last."""
    span = max(end for _, end in intervals) - min(start for start, _ in intervals)
    return sum(end - start for start, end in intervals) / (SLOTS * span)


def cost(usage: Usage, generations: int) -> str:
    return f"{usage}, {generations:,} generations at {1000 * usage.cpu_s / generations:.2f} ms"


def compare_cpu(questions: Path, queries: Queries) -> None:
    trial = questions.with_name("trial.json")
    trial.write_text(json.dumps(json.loads(questions.read_text())[:TRIAL_QUESTIONS]))
    with simulate(queries) as server:
        trials = {}
        for threads in (1, 8, 64):
            trials[threads] = run_driver(trial, server.url, threads).cpu_s
            server.drain()
        threads = min(trials, key=trials.get)
        theirs, (nodes, _) = run_driver(questions, server.url, threads), server.drain()
        print(f"driver at {threads} threads: {cost(theirs, nodes)}")
        ours, (generations, _) = run_workflow(questions, server.url), server.drain()
        print(f"workflow: {cost(ours, generations)}")
    ratio, share = ours.cpu_s / theirs.cpu_s, generations / nodes
    print(f"workflow / driver: {ratio:.2f} in all, {ratio / share:.2f} a generation; {1 - share:.1%} shared")


def compare_scale(data: Path, questions: Path, queries: Queries) -> None:
    with simulate(queries) as server:
        small = run_workflow(questions, server.url)
    tenfold = questions.with_name("tenfold.json")
    with simulate(write_questions(data, 10 * len(queries), tenfold)) as server:
        large = run_workflow(tenfold, server.url, shards=10)
    print(f"once: {small}\ntenfold, in ten shards: {large}")
    print(
        f"tenfold / once: {large.cpu_s / small.cpu_s:.1f} in CPU, {large.wall_s / small.wall_s:.1f} in time"
    )


def compare_slots(questions: Path, queries: Queries) -> None:
    with simulate(queries, slots=SLOTS, latency_s=LATENCY_S) as server:
        for fuse in (None, False):
            ours = run_workflow(questions, server.url, "rollouts", fuse=fuse)
            print(f"fuse {fuse}: {ours}, {busy_share(server.drain()[1]):.1%} of slots busy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds qwen_samples.jsonl and bird/dev_databases")
    parser.add_argument("parts", nargs="+", choices=["cpu", "scale", "slots"])
    parser.add_argument("--questions", type=int, default=1400)
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    with tempfile.TemporaryDirectory() as name:
        questions = Path(name) / "questions.json"
        queries = write_questions(data, arguments.questions, questions)
        print(f"{len(queries):,} questions")
        if "cpu" in arguments.parts:
            compare_cpu(questions, queries)
        if "scale" in arguments.parts:
            compare_scale(data, questions, queries)
        if "slots" in arguments.parts:
            compare_slots(questions, queries)


if __name__ == "__main__":
    main()
