"""What identifies a model in the row cache. These values are stored, so they must never change."""

import re
from collections.abc import Iterable
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.ids import digest
from rollmill.store.digests import remembered_digest

# The vLLM flags that alter what the weights compute. The rest only change speed.
_NUMERIC_FLAGS = ("--quantization", "-q", "--kv-cache-dtype", "--hf-overrides", "--rope-scaling")


def server_fingerprint(model: Model) -> str:
    return digest("server", model.served_name or model.model, model.revision)


def local_fingerprint(model: Model, weights: str, adapter: str | None) -> str:
    flags = {flag: values for flag, values in model.flags.items() if flag in _NUMERIC_FLAGS}
    return digest("local", weights, adapter, model.dtype, flags)


def files_digest(files: Iterable[Path], cache: Path, *, from_hub: bool) -> str:
    """Of names and contents alone, so a checkpoint keeps its samples when it is moved or copied."""
    return digest(
        {file.name: (from_hub and _blob_digest(file)) or remembered_digest(file, cache) for file in files}
    )


def _blob_digest(file: Path) -> str | None:
    """The hub's cache links each large file to a blob named by its SHA-256."""
    name = file.readlink().name if file.is_symlink() else ""
    return name[:32] if re.fullmatch(r"[0-9a-f]{64}", name) else None
