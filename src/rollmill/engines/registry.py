"""Opens the engine that a model asks for, importing that one alone."""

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
        case "replay":
            raise ValueError("a replayed stage reads its file, and has no engine to open")
        case "vllm":
            from rollmill.engines.vllm.managed import open_vllm

            return open_vllm(model, files, log, lease)
        case "transformers":
            from rollmill.engines.local.engine import open_transformers

            return open_transformers(model, files, threads, lease)
