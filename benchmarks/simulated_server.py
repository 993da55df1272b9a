"""A scripted model behind vLLM's protocol, in a process of its own so that its CPU time is not counted.

Each plan or fix holds the next of its question's queries, so every client gets the same.
Critiques all differ.
"""

import itertools
import multiprocessing
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.scripted_server import CHARACTERS_PER_TOKEN, Reply, ScriptedServer

Interval = tuple[float, float]
Queries = dict[str, list[str]]  # by question
PROSE = "The question names one table, so I select the columns that it asks for and apply its condition. " * 3
TOKEN_IDS = random.Random(0).choices(range(150_000), k=10_000)


class Simulation:
    def __init__(self, url: str, pipe: Connection) -> None:
        self.url, self._pipe = url, pipe

    def drain(self) -> tuple[int, list[Interval]]:
        """The generations since the last call, and when each held a slot. The queries start over."""
        self._pipe.send("drain")
        return self._pipe.recv()


@contextmanager
def simulate(
    queries: Queries, *, slots: int | None = None, latency_s: float = 0, tokens: bool = False
) -> Iterator[Simulation]:
    """With `tokens`, a client that asks gets made-up token ids and log-probabilities."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(
        target=_serve, args=(queries, slots, latency_s, tokens, theirs), daemon=True
    )
    process.start()
    try:
        yield Simulation(ours.recv(), ours)
    finally:
        process.terminate()
        process.join()


def _serve(queries: Queries, slots: int | None, latency_s: float, tokens: bool, pipe: Connection) -> None:
    unsent: dict[str, Iterator[str]] = {}

    def reply(model: str, prompt: str, seed: int) -> Reply:
        if model == "validator":
            text = f"{PROSE}Remark {seed}. Conclude: incorrect."
        else:
            question = re.search(r"^Question: (.*)$", prompt, re.MULTILINE)[1].strip()
            sql = next(unsent.setdefault(question, itertools.cycle(queries[question])))
            text = f"{PROSE}Idea {seed}.\nFinal SQL query:\n```sql\n{sql}\n```"
        ids = TOKEN_IDS[seed % 5000 :][: len(text) // CHARACTERS_PER_TOKEN] if tokens else None
        # Reply lengths, and so latencies, are roughly log-normal with a long tail.
        latency = latency_s * random.Random(seed).lognormvariate(0, 0.5) if latency_s else 0
        return Reply(text, token_ids=ids, latency_s=latency)

    with ScriptedServer(reply, slots=slots, keep_requests=False) as server:
        pipe.send(server.url)
        while pipe.recv():
            unsent.clear()
            drained, server.generations, server.busy = (server.generations, server.busy), 0, []
            pipe.send(drained)
