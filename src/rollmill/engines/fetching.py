"""From a configured model to files on disk, so that no later job needs a network, and to its fingerprint.

A fingerprint identifies a model in the row cache. These values are stored, so they must never change.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.errors import InputError
from rollmill.core.generation import ModelFiles
from rollmill.core.ids import digest
from rollmill.engines import checkpoints
from rollmill.engines.adapters import check_for_vllm
from rollmill.engines.checkpoints import ADAPTER, MODEL, TOKENIZER, Part, file_names, local_folder
from rollmill.store.atomic import write_json
from rollmill.store.digests import remembered_digest
from rollmill.store.layout import Layout
from rollmill.store.legacy import former_fingerprint

# The vLLM flags that alter what the weights compute. The rest only change speed.
_NUMERIC_FLAGS = ("--quantization", "-q", "--kv-cache-dtype", "--hf-overrides", "--rope-scaling")


def fetch_model(model: Model, cache: Path) -> ModelFiles:
    """Of a server's model it fetches the tokenizer alone."""
    if model.engine == "server":
        tokenizer = fetch_tokenizer(model.model) if model.model else None
        former = model.model and former_fingerprint(model, local_folder(model.model), cache)
        return ModelFiles(folder=tokenizer, fingerprint=former or server_fingerprint(model))
    if model.path:
        tokenizer = fetch_tokenizer(model.model) if model.model else None
        return ModelFiles(
            folder=tokenizer, fingerprint=digest("replay", remembered_digest(model.path, cache))
        )
    assert model.model is not None
    folder = _fetch(model.model, model.revision, MODEL)
    adapter = adapter_digest = None
    if model.adapter is not None:
        adapter = _fetch(model.adapter, None, ADAPTER)
        adapter_digest = files_digest(_files(adapter, ADAPTER), cache, from_hub=False)
    return ModelFiles(
        folder=str(folder),
        adapter=str(adapter) if adapter else None,
        fingerprint=local_fingerprint(model, weights_digest(model, folder, cache), adapter_digest),
    )


def weights_digest(model: Model, folder: Path, cache: Path) -> str:
    """`folder` is where `model` was fetched to."""
    weights = [folder / name for name in checkpoints.output_files(file_names(folder))]
    return files_digest(weights, cache, from_hub=local_folder(model.model or "") is None)


def write_model_files(config: Config, name: str, *, output: Path | None = None) -> None:
    model = config.models[name]
    files = fetch_model(model, config.cache_folder)
    if model.engine == "vllm" and files.adapter:
        check_for_vllm(f"models.{name}", model, Path(files.adapter))
    write_json(output or Layout(config.output).fetched_model(name), files)


def fetch_tokenizer(name: str) -> str:
    """The folder of a model's tokenizer and chat template. No weights are downloaded."""
    return str(_fetch(name, None, TOKENIZER))


def fetch_template(model: Model) -> str:
    """A folder with the model's chat template. Any earlier download serves, so the hub is seldom asked."""
    assert model.model is not None
    return template_at_hand(model) or str(_fetch(model.model, _template_revision(model), TOKENIZER))


def template_at_hand(model: Model) -> str | None:
    """The same, if it takes no network."""
    if model.model is None or local_folder(model.model):
        return model.model and str(_fetch(model.model, None, TOKENIZER))
    from rollmill.engines.hub import downloaded

    folder = downloaded(model.model, _template_revision(model), TOKENIZER)
    return str(folder) if folder else None


def fetch_adapter(model: Model) -> Path:
    """Any earlier download serves."""
    assert model.adapter is not None
    return adapter_at_hand(model) or _fetch(model.adapter, None, ADAPTER)


def adapter_at_hand(model: Model) -> Path | None:
    """The same, if there is one and it takes no network."""
    if model.adapter is None:
        return None
    if folder := local_folder(model.adapter):
        return folder
    from rollmill.engines.hub import downloaded

    return downloaded(model.adapter, None, ADAPTER)


def _template_revision(model: Model) -> str | None:
    return None if model.engine == "server" else model.revision


def local_model(folder: Path, model: Model, cache: Path) -> ModelFiles:
    """Trained weights, to be run as `model` is: a whole checkpoint, or an adapter that replaces `model`'s."""
    names, path = file_names(folder), str(folder.absolute())
    if MODEL.missing(names) and not ADAPTER.missing(names):
        return fetch_model(model.model_copy(update={"adapter": path}), cache)
    return fetch_model(model.model_copy(update={"model": path, "revision": None, "adapter": None}), cache)


def is_fetched(model: Model) -> bool:
    """Whether fetching would download no weights, short of a new revision on the hub."""
    if not model.loads_weights or model.model is None or local_folder(model.model):
        return True
    from rollmill.engines.hub import downloaded

    return downloaded(model.model, model.revision, MODEL) is not None


def watched_files(model: Model) -> list[Path]:
    """The local files whose change calls for fetching and rendering again."""
    files = [path for path in (model.chat_template, model.path) if path]
    for _, name, part in checkpoints.sources(model):
        if folder := local_folder(name):
            files += _files(folder, part)
    return files


def _files(folder: Path, part: Part) -> list[Path]:
    return [folder / name for name in part.needed(file_names(folder))]


def _fetch(name: str, revision: str | None, part: Part) -> Path:
    folder = local_folder(name)
    if folder is None:
        from rollmill.engines.hub import download

        return download(name, revision, part)
    if missing := part.missing(file_names(folder)):
        raise InputError(f"{folder} holds no {missing}." if folder.is_dir() else f"{folder} is not a folder.")
    return folder


def server_fingerprint(model: Model) -> str:
    if model.is_chat:
        return digest("chat", model.served_name, model.revision, model.request_fields)
    if model.model and model.served_name not in (None, model.model):
        return digest("server", model.served_name, model.revision, os.path.normpath(model.model))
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
