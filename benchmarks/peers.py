"""CPU time a sample of rollmill, datatrove and distilabel, on the same prompts and one instant server.

Usage: peers.py DATA_FOLDER PEERS_PYTHON [--questions N] [--repeats N]

PEERS_PYTHON is that of another environment, made with:
    pip install datatrove==0.10.1 aiofiles aiosqlite httpx orjson requests "distilabel[openai]==1.5.3"
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import yaml
from qwen_questions import write_questions
from rollouts import Usage, measure, settings
from simulated_server import Simulation, simulate

from rollmill.cli.workflow import snakemake_command
from rollmill.core.records import Prompt
from rollmill.store.atomic import write_jsonl
from rollmill.store.tables import read_rows

K = 4
SAMPLING = {"temperature": 0.7, "max_tokens": 1024}  # as in the peers' scripts


def run_workflow(questions: Path, url: str, folder: Path) -> Usage:
    """Keeps its jobs' scripts, so that one can be run again by itself."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    whole, config = settings(questions, url), folder / "config.yaml"
    planner = {
        "models": {"planner": whole["models"]["planner"]},
        "stages": [whole["stages"][0] | SAMPLING | {"k": K}],
        "pairs": whole["pairs"][:1],
    }
    config.write_text(yaml.safe_dump(whole | planner | {"cache": "cache"}))
    return measure(snakemake_command(["--skip-script-cleanup"], [config]), folder)


def run_generate_job(folder: Path) -> Usage:
    """The very process that Snakemake started, with no sample in the cache."""
    (script,) = folder.glob(".snakemake/scripts/*.generate.py")
    shutil.rmtree(folder / "cache/samples")
    return measure([sys.executable, str(script)], folder)


def run_peer(python: Path, peer: str, prompts: Path, url: str, *more: str) -> Usage:
    script = Path(__file__).resolve().with_name(f"peer_{peer}.py")
    with tempfile.TemporaryDirectory(dir=prompts.parent) as name:
        return measure([str(python), str(script), str(prompts), url, str(K), *more], Path(name))


def write_prompts(folder: Path, path: Path) -> None:
    """The peers get the very text that the generate job reads, and so render nothing either."""
    (table,) = folder.glob("results/round0/train/stages/planner/prompts/*.parquet")
    write_jsonl(path, ({"id": each.task_id, "text": each.text} for each in read_rows(table, Prompt)))


def compare(runs: dict[str, Callable[[], Usage]], server: Simulation, samples: int, repeats: int) -> None:
    """The programs take turns, so that a busy spell of the machine falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            times[name].append(run().cpu_s)
            if (served := server.drain()[0]) != samples:
                sys.exit(f"{name} drew {served:,} samples, not {samples:,}")
    for name, each in times.items():
        spread = f"{min(each):.2f} to {max(each):.2f}"
        print(f"{name}: {median(each):.2f} CPU s ({spread}), {1000 * median(each) / samples:.2f} ms a sample")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="holds qwen_samples.jsonl and bird/dev_databases")
    parser.add_argument("python", type=Path, help="of the environment that holds the peers")
    parser.add_argument("--questions", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        questions, prompts, folder = (Path(name, each) for each in ("questions.json", "prompts.jsonl", "run"))
        queries = write_questions(arguments.data.resolve(), arguments.questions, questions)
        os.environ["OMP_NUM_THREADS"] = "1"  # as Snakemake sets it for a job
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=name)  # distilabel loads its result through `datasets`
        peer, samples = partial(run_peer, arguments.python.absolute()), K * len(queries)
        with simulate(queries, tokens=True) as server:
            compare(
                {"rollmill's workflow": partial(run_workflow, questions, server.url, folder)},
                server,
                samples,
                1,
            )
            write_prompts(folder, prompts)
            runs = {
                "rollmill's generate job": partial(run_generate_job, folder),
                "datatrove": partial(peer, "datatrove", prompts, server.url),
                "datatrove with checkpoints": partial(peer, "datatrove", prompts, server.url, "checkpoints"),
                "distilabel": partial(peer, "distilabel", prompts, server.url),
            }
            compare(runs, server, samples, arguments.repeats)


if __name__ == "__main__":
    main()
