"""A scripted model behind vLLM's protocol, in a process of its own so that its CPU time is not counted.

Four plans hold two distinct queries, critiques all differ, and fixes are one of three queries.
"""

import json
import multiprocessing
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.scripted_server import Reply, ScriptedServer

Interval = tuple[float, float]
PROSE = "The question names one table, so I select the columns that it asks for and apply its condition. " * 3


class Simulation:
    def __init__(self, url: str, pipe: Connection) -> None:
        self.url, self._pipe = url, pipe

    def drain(self) -> tuple[int, list[Interval]]:
        """The generations since the last call, and when each held a slot."""
        self._pipe.send("drain")
        return self._pipe.recv()


@contextmanager
def simulate(questions: Path, *, slots: int | None = None, latency_s: float = 0) -> Iterator[Simulation]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(questions, slots, latency_s, theirs), daemon=True)
    process.start()
    try:
        yield Simulation(ours.recv(), ours)
    finally:
        process.terminate()
        process.join()


def _serve(questions: Path, slots: int | None, latency_s: float, pipe: Connection) -> None:
    gold = {row["question"].strip(): row["sql"].rstrip("; ") for row in json.loads(questions.read_text())}

    def reply(model: str, prompt: str, seed: int) -> Reply:
        # Reply lengths, and so latencies, are roughly log-normal with a long tail.
        latency = latency_s * random.Random(seed).lognormvariate(0, 0.5) if latency_s else 0
        if model == "validator":
            return Reply(f"{PROSE}Remark {seed}. Conclude: incorrect.", latency_s=latency)
        sql = gold[re.search(r"^Question: (.*)$", prompt, re.MULTILINE)[1].strip()]
        variants = [sql, f"SELECT count(*) FROM ({sql})", f"SELECT * FROM ({sql}) LIMIT 1"]
        chosen = variants[seed % (2 if model == "planner" else 3)]
        return Reply(f"{PROSE}Idea {seed}.\nFinal SQL query:\n```sql\n{chosen}\n```", latency_s=latency)

    with ScriptedServer(reply, slots=slots, keep_requests=False) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send((server.generations, server.busy))
            server.generations, server.busy = 0, []
