"""How many requests a budget keeps in flight, in samples and in tokens, against a simulated server.

Usage: budget.py
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.project import Project, question, served
from support.scripted_server import Reply, ScriptedServer

TASKS, EXTRA_SAMPLES, REPLY_TOKENS = 256, 768, 80


def in_flight(budget: dict[str, int], max_tokens: int) -> str:
    """No answer is right, so every group keeps asking. Only the extra samples are counted."""
    reply = Reply("```sql\nSELECT 0\n```", token_ids=[0] * REPLY_TOKENS, latency_s=2)
    with ScriptedServer(lambda *_: reply) as server, tempfile.TemporaryDirectory() as folder:
        stage = {
            "name": "s",
            "model": "m",
            "prompt": "planner",
            "k": 2,
            "max_k": 32,
            "max_tokens": max_tokens,
        }
        pairs = [{"name": "plans", "stage": "s"}]
        project = Project(folder, models={"m": served(server)}, stages=[stage], pairs=pairs, budget=budget)
        project.write_questions("train", (question(1) | {"question": f"Is it {n}?"} for n in range(TASKS)))
        with contextlib.redirect_stderr(io.StringIO()):
            project.grow()
    extra = sorted(server.busy)[2 * TASKS :]
    mean = sum(end - start for start, end in extra) / (extra[-1][1] - extra[0][0])
    most = max(sum(start <= at < end for start, end in extra) for at, _ in extra)
    return f"{len(extra)} extra samples, {mean:.0f} in flight on average and {most} at most"


def main() -> None:
    samples = 2 * TASKS + EXTRA_SAMPLES
    for unit, max_tokens in [("samples", 1024), ("tokens", 1024), ("tokens", 256), ("tokens", 96)]:
        budget = {unit: samples * (REPLY_TOKENS if unit == "tokens" else 1)}
        print(f"{budget}, max_tokens {max_tokens}: {in_flight(budget, max_tokens)}", flush=True)


if __name__ == "__main__":
    main()
