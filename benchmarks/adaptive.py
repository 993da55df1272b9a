"""Fixed and adaptive trees side by side: on real samples replayed, and in worlds with planted effects.

Usage: adaptive.py [--replay DATA_FOLDER] [--orders N] [--questions N]
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.project import Project, served
from support.scripted_server import ScriptedServer
from support.worlds import World, planted, summarised, true_margins

SIZES = [  # of the stage, and the budget for each question
    ({"k": 5}, None),
    ({"k": 4, "max_k": 16}, 5),
    ({"k": 2, "max_k": 16}, 5),
    ({"k": 8}, None),
    ({"k": 4, "max_k": 16}, None),
]
WORLDS = {
    "strong critiques": (World(critique=0.6), "validator", 2),
    "strong, even odds": (World(critique=0.4, base=0.5), "validator", 2),
    "weaker critiques": (World(critique=0.35), "validator", 2),
    "weak critiques": (World(critique=0.15), "validator", 2),
    "four critiques": (World(critique=0.6), "validator", 4),
    "no effect": (World(), "validator", 2),
    "no effect, even odds": (World(base=0.5), "validator", 2),
    "three stages": (World(plan=0.6, critique=0.3), "planner", 2),
    "three stages, only critiques matter": (World(critique=0.5, base=0.5), "planner", 2),
}


def replay(data: Path, scratch: Path, orders: int) -> None:
    rows = [json.loads(line) for line in (data / "qwen_samples.jsonl").read_text().splitlines()]
    first_seeds: dict[tuple[str, str], int] = {}

    def reply(model: str, prompt: str, seed: int) -> str:
        """The model's name picks the order in which a question's samples come."""
        row = max((row for row in rows if row["question"] in prompt), key=lambda row: len(row["question"]))
        samples = random.Random(model + row["question"]).sample(row["samples"], len(row["samples"]))
        return f"```sql\n{samples[seed - first_seeds.setdefault((model, prompt), seed)]}\n```"

    with ScriptedServer(reply, keep_requests=False) as server:
        project = Project(scratch, pairs=[{"name": "set", "stage": "planner"}], audit={"untrainable": []})
        databases = next(data.glob("bird/*databases"))
        project.settings["data"] = [
            {"split": "train", "path": data / "qwen_samples.jsonl", "databases": databases}
        ]
        for size, each in SIZES:
            project.settings["stages"] = [{"name": "planner", "model": "m", "prompt": "planner"} | size]
            project.settings["budget"] = each and {"samples": each * len(rows)}
            samples, pairs = [], []
            for order in range(orders):
                project.settings["models"] = {"m": served(server, f"order{order}")}
                project.grow()
                drawn = project.table("round0/train/stages/planner/samples/*")
                samples.append(len(drawn))
                pairs.append(independent(project.table("round0/train/pairs/set/*"), drawn))
            print(
                f"{size}, budget {each}: {fmean(samples):,.0f} samples, {fmean(pairs):.1f} independent pairs "
                f"{pairs}, {1000 * sum(pairs) / sum(samples):.0f} a thousand samples",
                flush=True,
            )


def independent(pairs, samples) -> int:
    """The pairs that share no text with an earlier pair of their question."""
    texts, used = dict(samples.select("sample_id", "text").rows()), set()
    for task, *sides in pairs.select("task_id", "chosen_id", "rejected_id").rows():
        if used.isdisjoint(own := {(task, texts[side]) for side in sides}):
            used |= own
    return len(used) // 2


def compare(name: str, questions: int, scratch: Path) -> None:
    world, stage, members = WORLDS[name]

    def run(label: str, confidence: float | None = None):
        project = planted(
            scratch / label,
            server,
            questions,
            stage=stage,
            confidence=confidence,
            **{stage: {"k": members}},
        )
        project.settings["cache"] = scratch / "cache"
        (figures,) = summarised(project)["trees"][0]["pair_sets"]
        return figures, true_margins(project, world, stage)

    def describe(figures: dict, margins: list[tuple[float, float]]) -> str:
        true = sum(real > 0 for _, real in margins)
        return (
            f"{len(margins) / figures['groups']:.1%} paired, {true / max(len(margins), 1):.1%} true, "
            f"{1000 * true / figures['samples']:.1f} true pairs a thousand"
        )

    with ScriptedServer(world, keep_requests=False) as server:
        today, today_margins = run("fixed", confidence=0)
        ours, margins = run("default")
        print(f"{name}: evidence {today['evidence']}, {today['chance_pairs']} of {today['pairs']} by chance")
        print(f"  k 2: {describe(today, today_margins)}\n  adaptive: {describe(ours, margins)}")
        print(f"  {ours['samples'] / today['samples']:.1f} times the samples, withheld: {ours['withheld']}")
        if any(real > 0 for _, real in margins):
            print("  mean margin {:.2f}, truly {:.2f}".format(*map(fmean, zip(*margins, strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replay", type=Path, help="the folder that holds qwen_samples.jsonl and bird/")
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--orders", type=int, default=5, help="how often the replay is shuffled")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        if arguments.replay:
            replay(arguments.replay.resolve(), Path(scratch, "replay"), arguments.orders)
        for position, name in enumerate(WORLDS if arguments.questions else ()):
            compare(name, arguments.questions, Path(scratch, str(position)))


if __name__ == "__main__":
    main()
