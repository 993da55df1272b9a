"""A warm start and one ORPO round of SmolLM2-135M on Spider. Run it again to resume.

python benchmarks/experiment/run.py SPIDER_FOLDER WORK_FOLDER [snakemake flags and targets]
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from questions import select_questions

from rollmill.report.figures import read_summary

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spider", type=Path, help="holds train_spider.json, dev.json, tables.json, database/")
    parser.add_argument("work", type=Path, help="gets the questions, the config and results/")
    options, snakemake_arguments = parser.parse_known_args()
    for name in ("train_spider.json", "dev.json", "tables.json", "database"):
        if not (options.spider / name).exists():
            parser.error(f"{options.spider} holds no {name}.")
    prepare(options.spider, options.work)
    command = [sys.executable, "-m", "rollmill", "run", *snakemake_arguments]
    if status := subprocess.run(command, cwd=options.work).returncode:
        sys.exit(status)
    if (options.work / "results/summary.json").exists():
        print_comparisons(options.work / "results")


def print_comparisons(results: Path) -> None:
    print("\n| Comparison | Difference | 95% interval | Better | Worse | Smallest detectable |")
    print("|---|---|---|---|---|---|")
    for each in read_summary(results).comparisons:
        low, high = each.interval
        detectable = f"{100 * each.detectable:.1f}" if each.detectable else "none"
        print(
            f"| {each.round} against {each.against} | {100 * each.difference:+.1f} "
            f"| {100 * low:+.1f} to {100 * high:+.1f} | {each.improved} | {each.worsened} | {detectable} |"
        )


def prepare(spider: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    for name, questions in select_questions(spider).items():
        path, text = work / f"{name}.json", json.dumps(questions, indent=1)
        if not path.exists() or path.read_text() != text:  # a newer file would rerun every job
            path.write_text(text)
    for name in ("config.yaml", "planner.jinja"):
        shutil.copy2(HERE / name, work)
    (work / "databases").unlink(missing_ok=True)
    (work / "databases").symlink_to((spider / "database").resolve())


if __name__ == "__main__":
    main()
