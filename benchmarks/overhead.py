"""The CPU time of a whole small run against a server that answers at once, beside that of other checkouts.

python benchmarks/overhead.py [--against OTHER_CHECKOUT ...] [--repeats N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT / "tests"))

from support.cast import by_seed, pipeline  # noqa: E402
from support.project import Project, question  # noqa: E402
from support.scripted_server import ScriptedServer  # noqa: E402


def run(project, checkout):
    """CPU seconds of all the run's processes, and the lines that it printed."""
    before = sum(os.times()[2:4])
    done = project.rollmill(
        "run", "--configfile", project.write_config(), env={"PYTHONPATH": str(checkout / "src")}
    )
    return sum(os.times()[2:4]) - before, len(done.stdout.splitlines())


def measure(server, checkout):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder, train=4, dev=1, **pipeline(server))
        for pair_set in project.settings["pairs"]:
            pair_set.pop("confidence", None)
        first = run(project, checkout)
        more = [
            question(n % 4 + 1) | {"question": f"What does item {n % 4 + 1} cost? ({n})"} for n in range(100)
        ]
        with (project.folder / "train.jsonl").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in more)
        return (*first, run(project, checkout)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", type=Path, nargs="*", default=[])
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    cases = [*(each.resolve() for each in given.against), CHECKOUT]
    runs = defaultdict(list)
    for checkout in cases:
        subprocess.run([sys.executable, "-m", "compileall", "-q", checkout / "src"], check=True)
    with ScriptedServer(by_seed) as server:
        for _ in range(given.repeats):  # they take turns, so that a noisy spell hits them all
            for case in cases:
                runs[case].append(measure(server, case))
    best = {case: [min(each) for each in zip(*found, strict=True)] for case, found in runs.items()}
    print("| Checkout | Five questions, CPU s | Ratio | Lines | 100 more, CPU s |\n|---|---|---|---|---|")
    for checkout, (cpu_s, lines, more_s) in best.items():
        share = cpu_s / best[cases[0]][0]
        print(f"| {checkout.name} | {cpu_s:.1f} | {share:.2f} | {lines} | {more_s:.1f} |")


if __name__ == "__main__":
    main()
