"""Pairs from a fixed tree against pairs from `max_k`, for the same tokens. Run it again to resume.

python benchmarks/experiment/run.py SPIDER_FOLDER WORK_FOLDER [snakemake flags]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import yaml
from questions import select_questions

from rollmill.report.figures import read_summary

HERE = Path(__file__).parent
ADAPTIVE_STAGE = {"k": 2, "max_k": 32}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spider", type=Path, help="holds train_spider.json, dev.json, tables.json, database/")
    parser.add_argument("work", type=Path, help="gets the questions, the configs and the results")
    options, flags = parser.parse_known_args()
    for name in ("train_spider.json", "dev.json", "tables.json", "database"):
        if not (options.spider / name).exists():
            parser.error(f"{options.spider} holds no {name}.")
    work = options.work
    prepare(options.spider, work)
    rollmill(work, "run", "warm_start/models/round0/planner.json", "--configfile", "warm_start.yaml", *flags)
    rollmill(work, "run", "--configfile", "fixed.yaml", *flags)
    write(work / "adaptive.yaml", yaml.safe_dump(adaptive_config(work)))
    rollmill(work, "run", "--configfile", "adaptive.yaml", *flags)
    rollmill(work, "compare", "fixed", "adaptive")


def prepare(spider: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    for name, questions in select_questions(spider).items():
        write(work / f"{name}.json", json.dumps(questions, indent=1))
    for name in ("warm_start.yaml", "fixed.yaml", "planner.jinja", "chat.jinja"):
        write(work / name, (HERE / name).read_text())
    (work / "databases").unlink(missing_ok=True)
    (work / "databases").symlink_to((spider / "database").resolve())


def adaptive_config(work: Path) -> dict:
    """The fixed run's config, with the tokens that its tree took as the budget."""
    config = yaml.safe_load((work / "fixed.yaml").read_text())
    (tree,) = (tree for tree in read_summary(work / "fixed").trees if tree.split == "train")
    return config | {
        "output": "adaptive",
        "stages": [config["stages"][0] | ADAPTIVE_STAGE],
        "budget": {"tokens": tree.stages[0].completion_tokens},
    }


def write(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:  # a newer file would rerun every job
        path.write_text(text)


def rollmill(work: Path, *arguments: str) -> None:
    if status := subprocess.run([sys.executable, "-m", "rollmill", *arguments], cwd=work).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main()
