"""The largest process of a whole run, on long episodes, prompts and replies, against a simulated server.

Usage: memory.py [episodes] [prompts] [replies]
"""

import argparse
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rollouts import measure

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.chats import TEMPLATES, smollm2_folder
from support.project import Project, question, served
from support.scripted_server import Reply, ScriptedServer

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


def replies(folder: Path) -> None:
    """The first task's reply is held back until the server has had no request for ten seconds."""
    tasks, ids, words = 800, random.Random(0).choices(range(150_000), k=16_000), prose(20_000, 0)
    asked: dict[str, float] = {}
    passed: list[int] = []

    def is_idle() -> bool:
        if not passed and time.monotonic() - max(asked.values()) > 10:
            passed.append(len(asked))
        return bool(passed)

    def reply(model: str, prompt: str, seed: int) -> Reply:
        asked[prompt] = time.monotonic()
        text = f"{words[seed % 50_000 :][:64_000]}\n```sql\nSELECT {seed % 2}\n```"
        is_late = "Is it 0?" in prompt
        return Reply(text, token_ids=ids, latency_s=1, held_until=lambda: not is_late or is_idle())

    # A process's peak starts at its parent's, so the parent must not be the server.
    with ProcessPoolExecutor(1) as parent:
        parent.submit(int).result()
        with ScriptedServer(reply, slots=256, keep_requests=False) as server:
            stage = {"name": "planner", "model": "m", "prompt": "planner", "k": 4, "max_tokens": 16_384}
            project = Project(folder, models={"m": served(server)}, stages=[stage])
            project.write_questions(
                "train", (question(1) | {"question": f"Is it {n}?"} for n in range(tasks))
            )
            for rule in ("generate", "grade", "report"):
                usage = parent.submit(measure, project.snakemake_command("--until", rule), folder).result()
                print(f"{tasks} questions with 4 replies of 16,000 tokens, up to {rule}: {usage}", flush=True)
    print(f"{passed[0]} questions were asked before the first was answered")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"episodes": episodes, "prompts": prompts, "replies": replies}
    parser.add_argument("parts", nargs="+", choices=parts)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as name:
            parts[part](Path(name))


if __name__ == "__main__":
    main()
