"""The largest process of a whole run, on long episodes and on long prompts, against a simulated server.

Usage: memory.py [episodes] [prompts]
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from rollouts import measure

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.chats import TEMPLATES, smollm2_folder
from support.project import Project, question, served
from support.scripted_server import ScriptedServer

WORDS = "order customer price region total date item supplier count name status city amount year".split()  # noqa: SIM905


def prose(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def episodes(folder: Path) -> None:
    """Qwen3's template drops earlier reasoning, so each of the 25 turns is a training sequence of its own."""

    def agent(model: str, prompt: str, seed: int) -> str:
        return f"<think>\n{prose(200, seed)}\n</think>\n\n{prose(500, seed + 1)}\n```sql\nSELECT {seed}\n```"

    tokenizer = smollm2_folder()
    with ScriptedServer(
        agent, tokenizer=tokenizer, chat_template=(TEMPLATES / "qwen3.jinja").read_text(), keep_requests=False
    ) as server:
        model = served(server, model=tokenizer, chat_format=None, chat_template=TEMPLATES / "qwen3.jinja")
        stage = {"name": "agent", "model": "m", "prompt": "sql-agent", "k": 8, "max_turns": 25}
        project = Project(folder, models={"m": model}, stages=[stage])
        project.write_questions("train", [question(1) | {"task_id": str(n)} for n in range(12)])
        usage = measure(project.snakemake_command(), folder)
    samples = project.results / "round0/train/stages/agent/samples"
    tokens = sum(each.stat().st_size for each in samples.iterdir())
    export = (project.results / "export/round0/groups/agent.jsonl").stat().st_size
    print(
        f"96 episodes of 25 turns: {usage}; {tokens / 1e6:.0f} MB of samples, {export / 1e6:.0f} MB exported"
    )


def prompts(folder: Path) -> None:
    def reply(model: str, prompt: str, seed: int) -> str:
        return f"{prose(100, seed)}\n```sql\nSELECT {seed % 2}\n```"

    with ScriptedServer(reply, keep_requests=False) as server:
        stages = [
            {"name": name, "model": "m", "prompt": name, "k": k}
            for name, k in {"planner": 4, "validator": 2, "fixer": 2}.items()
        ]
        stages[1]["output"] = "critique"
        pairs = [{"name": "plans", "stage": "planner"}]
        project = Project(folder, models={"m": served(server)}, stages=stages, pairs=pairs, fuse=True)
        rows = (question(1) | {"question": f"Is it {n}?", "schema": prose(4000, n)} for n in range(10_000))
        project.write_questions("train", rows)
        print(f"10,000 questions of 4,000 tokens at 4x2x2: {measure(project.snakemake_command(), folder)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["episodes", "prompts"])
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as name:
            {"episodes": episodes, "prompts": prompts}[part](Path(name))


if __name__ == "__main__":
    main()
