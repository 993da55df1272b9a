"""Fixed and adaptive trees side by side: on real samples replayed, and in worlds with planted effects.

Usage: adaptive.py [--replay DATA_FOLDER] [--questions N]
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.project import Project, served
from support.scripted_server import ScriptedServer
from support.worlds import World, planted, summarised, true_margins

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


def replay(data: Path, scratch: Path) -> None:
    rows = [json.loads(line) for line in (data / "qwen_samples.jsonl").read_text().splitlines()]
    first_seeds: dict[str, int] = {}

    def reply(model: str, prompt: str, seed: int) -> str:
        row = max((row for row in rows if row["question"] in prompt), key=lambda row: len(row["question"]))
        return f"```sql\n{row['samples'][seed - first_seeds.setdefault(prompt, seed)]}\n```"

    with ScriptedServer(reply, keep_requests=False) as server:
        project = Project(scratch, models={"m": served(server)}, pairs=[{"name": "set", "stage": "planner"}])
        databases = next(data.glob("bird/*databases"))
        project.settings["data"] = [
            {"split": "train", "path": data / "qwen_samples.jsonl", "databases": databases}
        ]
        project.settings["audit"], paired = {"untrainable": []}, []
        for size in ({"k": 32}, {"k": 4, "max_k": 32}, {"k": 2, "max_k": 32}, {"k": 4}):
            project.settings["stages"] = [{"name": "planner", "model": "m", "prompt": "planner"} | size]
            project.grow()
            paired.append(set(project.table("round0/train/pairs/set/*")["task_id"]))
            samples = len(project.table("round0/train/stages/planner/samples/*"))
            same = "the same" if paired[-1] == paired[0] else "others"
            print(f"{size}: {samples:,} samples, {len(paired[-1])} questions paired ({same} as at k 32)")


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
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        if arguments.replay:
            replay(arguments.replay.resolve(), Path(scratch, "replay"))
        for position, name in enumerate(WORLDS if arguments.questions else ()):
            compare(name, arguments.questions, Path(scratch, str(position)))


if __name__ == "__main__":
    main()
