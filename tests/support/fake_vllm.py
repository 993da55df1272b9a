#!/usr/bin/env python3
"""Stands in for `vllm serve`, with a worker process that ignores SIGTERM as a stuck one would.

Set a model's `command` to COMMAND, and put any of the --fake options below in its `args`. Where there is no
GPU, set `gpus: 0` or name imaginary ones in CUDA_VISIBLE_DEVICES.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

COMMAND = [sys.executable, __file__, "serve"]


def read_journal(path, event):
    """The entries of one kind: "start", "ready" or "choice"."""
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def parse_options():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("verb", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--served-model-name")
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--lora-modules", type=json.loads, nargs="+", default=[])
    parser.add_argument("--fake-reply", default="SELECT {seed}")
    parser.add_argument("--fake-journal", help="a JSONL file that gets every start and every choice")
    parser.add_argument("--fake-latency", type=float, default=0)
    parser.add_argument("--fake-slots", type=int)
    parser.add_argument("--fake-startup", type=float, default=0, help="seconds before it listens")
    parser.add_argument("--fake-fault", choices=["start", "request", "other_model", "deaf"])
    return parser.parse_known_args()[0]


def start_worker():
    default = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if (worker := os.fork()) == 0:
        time.sleep(600)
        os._exit(0)
    signal.signal(signal.SIGTERM, default)
    return worker


def main():
    options, worker = parse_options(), start_worker()

    def note(event, **facts):
        if options.fake_journal:
            with Path(options.fake_journal).open("a") as journal:
                journal.write(json.dumps({"event": event, "time": time.time(), **facts}) + "\n")

    def crash():
        print("WARNING 01-02 10:00:00 [optional.py:7] ImportError: a library that it can do without")
        worker_said = ["    raise SomeError: in quoted source", "torch.OutOfMemoryError: CUDA out of memory."]
        for line in (*worker_said, *["  a traceback line"] * 6000):
            print(f"(EngineCore pid=7) ERROR 01-02 10:00:01 [core.py:9] {line}")
        print("RuntimeError: Engine core failed.", flush=True)
        os._exit(3)

    def reply(model, prompt, seed):
        if options.fake_fault == "request":
            crash()
        stop_ids = next(each for each in server.requests if each["model"] == model).get("stop_token_ids")
        asked = {"adapter": adapters.get(model), "stop_ids": stop_ids, "rank": server.ranks[-1]}
        note("choice", model=model, prompt=prompt, seed=seed, **asked)
        return options.fake_reply.replace("{seed}", str(seed))

    if options.fake_fault == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    ninja = shutil.which("ninja")
    note(
        "start",
        ninja=ninja,
        pids=[os.getpid(), worker],
        parent=os.getppid(),
        argv=sys.argv[1:],
        devices=devices,
    )
    time.sleep(options.fake_startup)
    if options.fake_fault == "start":
        crash()

    from scripted_server import ScriptedServer

    adapters = {module["name"]: module["path"] for module in options.lora_modules}
    note("ready")
    server = ScriptedServer(
        reply,
        tokenizer=options.model,
        models=["another"] if options.fake_fault == "other_model" else [options.served_model_name, *adapters],
        latency_s=options.fake_latency,
        slots=options.fake_slots,
        context_length=options.max_model_len,
        api_key=os.environ.get("VLLM_API_KEY"),
        port=options.port,
    )
    with server:
        threading.Event().wait()


if __name__ == "__main__":
    main()
