"""Trained weights as one adapter on the configured model, so that all roles can share that model.

Rounds of LoRA change each matrix by no more than the sum of their ranks. Factoring that change gives the
adapter of any number of rounds, on top of any configured adapter, from the merged weights alone.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rollmill.core.config.models import LORA_RANKS
from rollmill.core.errors import InfrastructureError
from rollmill.engines.adapters import is_adaptable
from rollmill.engines.checkpoints import ADAPTER_CONFIG, file_names, weight_files
from rollmill.store.atomic import write_json
from rollmill.store.cache import LOCK_SUFFIX
from rollmill.store.locks import locked
from rollmill.training.weights import flush

ADAPTERS_FOLDER = "adapters"
SPARE_RANK = 8  # with these few more directions, a randomised SVD is exact
# The factors may miss the change by float32's rounding: of the merged weights, and of the SVD.
WEIGHT_TOLERANCE, CHANGE_TOLERANCE = 1e-6, 1e-4


def cached_adapter(merged: Path, base: Path, base_digest: str, rank: int) -> Path | None:
    """The adapter that turns `base` into `merged`. None if there is none that every engine could serve."""
    if rank > LORA_RANKS[-1] or not is_adaptable(base):
        return None
    folder = merged / ADAPTERS_FOLDER / base_digest
    try:
        with locked(merged.with_suffix(LOCK_SUFFIX)):
            if not folder.is_dir() and (factors := _factors(merged, base, rank)):
                shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
                _save(factors, rank, base, draft)
                draft.rename(folder)
    except OSError as error:
        raise InfrastructureError(f"Cannot write {folder}: {error}. Fix this and run again.") from error
    return folder if folder.is_dir() else None


def _factors(merged: Path, base: Path, rank: int) -> dict[str, Any] | None:
    """It holds one matrix at a time."""
    import torch

    factors = {}
    with ExitStack() as files, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        before = _readers(base, files)
        for name, read in sorted(_readers(merged, files).items()):
            if name not in before or (new := read().float()).shape != (old := before[name]()).shape:
                return None
            change = new - old
            if not name.endswith("_proj.weight"):
                if change.any():
                    return None
                continue
            left, values, right = torch.svd_lowrank(change, q=min(rank + SPARE_RANK, *change.shape))
            # Even shares keep both factors within the range of float16.
            up, down = (
                torch.nn.functional.pad((side * values.sqrt())[:, :rank], (0, max(rank - len(values), 0)))
                for side in (left, right)
            )
            allowed = WEIGHT_TOLERANCE * new.norm() + CHANGE_TOLERANCE * change.norm()
            if not (change - up @ down.T).norm() <= allowed:
                return None
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{layer}.lora_A.weight"] = down.T.contiguous()
            factors[f"{layer}.lora_B.weight"] = up.contiguous()
    return factors


def _readers(folder: Path, files: ExitStack) -> dict[str, Callable[[], Any]]:
    import torch
    from safetensors import safe_open

    readers: dict[str, Callable[[], Any]] = {}
    for path in (folder / name for name in weight_files(file_names(folder))):
        if path.suffix == ".safetensors":
            file = files.enter_context(safe_open(path, "pt"))
            readers |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        else:
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
            readers |= {name: tensor.detach for name, tensor in tensors.items()}
    return readers


def _save(factors: dict[str, Any], rank: int, base: Path, folder: Path) -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True)
    save_file(factors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    layers = sorted({name.removeprefix("base_model.model.").rpartition(".lora_")[0] for name in factors})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base)}
    write_json(folder / ADAPTER_CONFIG, settings | {"r": rank, "lora_alpha": rank, "target_modules": layers})
    flush(folder)
