"""Opens the engine that a model asks for, importing that one alone."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.generation import ModelFiles
from rollmill.engines.gpus import Lease
from rollmill.engines.protocol import Engine, Storage


def open_engine(
    model: Model,
    files: ModelFiles,
    *,
    log: Path,
    threads: int,
    lease: Lease | None = None,
    storage: Storage | None = None,
) -> AbstractAsyncContextManager[Engine]:
    """Entering loads or reaches the model. A managed server appends its output to `log`.

    Without a `lease`, the engine waits for GPUs of its own. Without `storage`, it keeps nothing.
    """
    match model.engine:
        case "server" if model.is_chat:
            from rollmill.engines.server.chat import open_chat

            return open_chat(model, files.fingerprint, storage)
        case "server":
            from rollmill.engines.server.client import open_server

            return open_server(model, files.folder)
        case "vllm":
            from rollmill.engines.vllm.managed import open_vllm

            return open_vllm(model, files, log, lease)
        case _:
            from rollmill.engines.local.engine import open_transformers

            return open_transformers(model, files, threads, lease)


def known_context_length(model: Model) -> int | None:
    """It opens no engine. 0 for a server whose length nothing states, and None for one that is down."""
    if model.engine != "server":
        return model.context_length or sys.maxsize  # the model's own limit, which nothing exceeds
    from rollmill.engines.server.client import ask_context_length

    with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop
        return thread.submit(asyncio.run, ask_context_length(model)).result()
