"""What it saves and what it costs that a database's prompts begin alike.

python benchmarks/prefixes.py DATA tokens speed [--against OTHER_CHECKOUT ...]
python benchmarks/prefixes.py DATA values accuracy [--questions N] [--replies FILE]
"""

import argparse
import asyncio
import json
import math
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from rollmill import read_tasks
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.generation import ModelFiles, Request, Sampling
from rollmill.core.ids import digest
from rollmill.engines.pool import open_engine
from rollmill.environments.graders import Submission
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.templates import StageTemplate
from rollmill.report.statistics import compare_scores
from rollmill.reward.rewarder import grade_replies

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT / "tests"))

from support.project import Project, served  # noqa: E402
from support.scripted_server import ScriptedServer  # noqa: E402

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "model.safetensors")
DATABASES = {"spider": "spider/database", "bird": "bird/dev_databases"}
LAYOUTS = ("inline", "after")
QUOTED = re.compile(r"""(['"])((?:\1\1|(?!\1).)*)\1""")
K, BLOCK_TOKENS = 4, 16
TIMED_QUESTIONS, TIMED_REPLY_TOKENS = 40, 64
LONGEST_PROMPT = 1000  # tokens, for `accuracy`, whose time goes to the `inline` schemas


def folder_of(model):
    for name in MODEL_FILES:
        hf_hub_download(model, name)
    return str(Path(hf_hub_download(model, "config.json")).parent)


def shuffled_bird(data):
    """The questions whose databases are at hand."""
    rows = json.loads((data / "bird/dev.json").read_text())
    rows = [
        row for row in rows if (data / DATABASES["bird"] / row["db_id"] / f"{row['db_id']}.sqlite").exists()
    ]
    random.Random(0).shuffle(rows)
    return rows


def run_workflow(checkout, data, rows, model, **stage):
    """The seconds and CPU seconds from prepared tasks to graded samples, on one core and with no cache."""
    paths = filter(None, [str(checkout / "src"), os.environ.get("PYTHONPATH")])
    env = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        project = Project(
            folder,
            data=[{"split": "train", "path": "train.jsonl", "databases": data / DATABASES["bird"]}],
            models={"small": model},
            stages=[{"name": "planner", "model": "small", "prompt": "planner", "k": K, **stage}],
            grading={"probes": 0},
        )
        project.write_questions("train", rows)
        command = ["--configfile", project.write_config(), "--cores", 1]
        project.rollmill("run", "prepare", *command, env=env)
        started, cpu_s = time.monotonic(), sum(os.times()[2:4])
        project.rollmill("run", "rollouts", *command, env=env)
        return time.monotonic() - started, sum(os.times()[2:4]) - cpu_s


def computed(prompts, capacity):
    """Tokens, under vLLM's rule: blocks that were used longest ago go first, and a prompt's from its end."""
    cache, total = OrderedDict(), 0
    for ids in prompts:
        blocks = [hash(tuple(ids[:end])) for end in range(BLOCK_TOKENS, len(ids), BLOCK_TOKENS)]
        total += len(ids) - BLOCK_TOKENS * sum(block in cache for block in blocks)
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) * BLOCK_TOKENS > capacity:
            cache.popitem(last=False)
    return total


def tokens(given):
    """Prompts go through a simulated cache in the order in which the workflow's requests arrive."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMALL, "tokenizer.json"))
    print("| Checkout | Prompts | Tokens | Cache | Computed | With no limit |\n|---|---|---|---|---|---|")
    for checkout in given.checkouts:
        with ScriptedServer(lambda *_: "SELECT 1") as server:
            run_workflow(checkout, given.data, shuffled_bird(given.data), served(server))
        prompts = [tokenizer.encode(request["prompt"]).ids for request in server.requests]
        count, longest = len(prompts), max(map(len, prompts))
        print(
            f"| {checkout.name} | {count} | {sum(map(len, prompts)) / count:,.0f} | {longest:,} | "
            f"{computed(prompts, longest) / count:,.0f} | {computed(prompts, math.inf) / count:,.0f} |"
        )


def speed(given):
    rows = shuffled_bird(given.data)[:TIMED_QUESTIONS]
    model = {"engine": "transformers", "model": folder_of(SMALL), "gpus": 0}
    print("| Checkout | Samples a second | Samples a CPU second |\n|---|---|---|")
    for checkout in given.checkouts:
        times = run_workflow(checkout, given.data, rows, model, max_tokens=TIMED_REPLY_TOKENS)
        print(f"| {checkout.name} |", *(f"{K * len(rows) / seconds:.2f} |" for seconds in times), flush=True)


def values(given):
    """How many of the texts that the gold queries quote each layout shows."""
    for benchmark in DATABASES:
        pairs, counts = in_both_layouts(given.data, benchmark), []
        for tasks in zip(*pairs, strict=True):
            quoted = ((task, {text for _, text in QUOTED.findall(task.gold_sql)}) for task in tasks)
            counts.append(sum(f"'{text}'" in task.schema for task, texts in quoted for text in texts))
        print(f"{benchmark}, {len(pairs)} questions:", dict(zip(LAYOUTS, counts, strict=True)))


def in_both_layouts(data, benchmark):
    """Each task that can run, as it is under each of `LAYOUTS`."""
    path, databases = data / benchmark / "dev.json", data / DATABASES[benchmark]
    settings = {"databases": databases, "split": "dev", "grading": {"probes": 0}}
    read = (read_tasks(path, schema_text={"matches": layout}, **settings) for layout in LAYOUTS)
    return list(zip(*read, strict=True))


def accuracy(given):
    """Greedy replies that are begun with a code fence, so that none is spent on prose."""
    model = Model(engine="transformers", model=LARGE, gpus=0)
    renderer = Renderer(model, folder := folder_of(LARGE))
    template = StageTemplate(Stage(name="planner", model="large", prompt="planner"))

    def prompt(task):
        return renderer.render(template.messages(task.inputs)) + "```sql\n"

    pairs = [
        (inline, after)
        for inline, after in in_both_layouts(given.data, "spider")
        if inline.schema != after.schema and len(renderer.encode(prompt(inline))) <= LONGEST_PROMPT
    ]
    print(f"The two prompts differ and are short enough for {len(pairs)} questions.", flush=True)
    random.Random(0).shuffle(pairs)
    pairs = pairs[: given.questions]
    given.replies.touch()
    replies = dict(map(json.loads, given.replies.read_text().splitlines()))
    wanted = sorted({prompt(task) for pair in pairs for task in pair})  # so that each shares with the last
    if missing := [text for text in wanted if digest(LARGE, text) not in replies]:
        replies |= asyncio.run(sample(model, folder, missing, given.replies))
    scores = []
    for layout, tasks in zip(LAYOUTS, zip(*pairs, strict=True), strict=True):
        answered = [
            Submission(task, f"```sql\n{replies[digest(LARGE, prompt(task))]}\n```") for task in tasks
        ]
        scores.append([float(outcome.correct) for outcome in grade_replies(answered, jobs=1)])
        print(f"{layout}: {sum(scores[-1]):.0f} of {len(tasks)} right, {statistics.mean(scores[-1]):.1%}")
    change = compare_scores(zip((task.cluster for task, _ in pairs), *scores, strict=True))
    low, high = change.interval
    print(
        f"after - inline: {change.difference:+.1%} (95%: {low:+.1%} to {high:+.1%}), "
        f"{change.improved} gained and {change.worsened} lost"
    )


async def sample(model, folder, prompts, path):
    from rollmill.engines.local import runners

    runners.CPU_MEMORY_BYTES = 3 << 30  # for a full batch of this model
    sampling, replies = Sampling(temperature=0, max_tokens=100, stop=("```", ";")), {}
    async with open_engine(model, ModelFiles(folder=folder, fingerprint=""), log=Path(), threads=1) as local:

        async def ask(text):
            (completion,) = await local.complete(Request(text, sampling, seed=0))
            replies[key := digest(LARGE, text)] = completion.text
            with path.open("a") as file:
                print(json.dumps([key, completion.text]), file=file)

        await asyncio.gather(*map(ask, prompts))
    return replies


def main():
    parts = {part.__name__: part for part in (tokens, speed, values, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--against", type=Path, nargs="*", default=[])
    parser.add_argument("--questions", type=int, default=200, help="for `accuracy`")
    parser.add_argument("--replies", type=Path, default=Path("replies.jsonl"), help="`accuracy` resumes here")
    given = parser.parse_args()
    given.checkouts = [*(each.resolve() for each in given.against), CHECKOUT]
    for name in given.parts:
        parts[name](given)


if __name__ == "__main__":
    main()
