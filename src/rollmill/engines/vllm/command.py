"""The command line that serves a configured model."""

import json
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.generation import ModelFiles
from rollmill.engines.availability import find_program
from rollmill.engines.checkpoints import ADAPTER_CONFIG
from rollmill.engines.gpus import query_gpus

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only limits that vLLM accepts
CPU_SLOTS, GPU_SLOTS, LARGE_GPU_SLOTS, LARGE_GPU_MIB = 128, 256, 1024, 70 * 1024


def copies(model: Model) -> int:
    return (
        model.job_gpus // model.tensor_parallel_size if model.job_gpus and model.tensor_parallel_size else 1
    )


def slots(model: Model) -> int:
    """The samples that one copy decodes at once. vLLM does not say, so this follows its own defaults."""
    if (given := "".join(model.flags.get("--max-num-seqs", ()))).isdecimal():
        return int(given)
    if not model.job_gpus:
        return CPU_SLOTS
    cards = (line.rpartition(", ") for line in query_gpus("name,memory.total"))
    large = (mib.isdecimal() and int(mib) >= LARGE_GPU_MIB and "A100" not in name for name, _, mib in cards)
    return LARGE_GPU_SLOTS if any(large) else GPU_SLOTS


def serve_command(model: Model, files: ModelFiles, name: str, port: int) -> list[str]:
    """Requests for `name` reach the adapter where there is one, and the model otherwise."""
    program = find_program(model.command[0])
    if program is None:
        raise InfrastructureError(
            f"There is no program '{model.command[0]}' on this node. Correct `command`."
        )
    options: dict[str, object] = {
        "--host": "127.0.0.1",
        "--port": port,
        "--served-model-name": f"{name}-base" if files.adapter else name,
        "--generation-config": "vllm",  # the model's own may cap the length of replies
        "--dtype": model.dtype,
        "--max-model-len": model.context_length,
        "--chat-template": model.chat_template and model.chat_template.absolute(),
    }
    if model.job_gpus:
        options["--gpu-memory-utilization"] = model.gpu_memory_share
        options["--tensor-parallel-size"] = model.job_gpus // copies(model)
        options["--data-parallel-size"] = copies(model) if copies(model) > 1 else None
    if files.adapter:
        options["--max-lora-rank"] = _rank_limit(Path(files.adapter))
        options["--lora-modules"] = json.dumps({"name": name, "path": files.adapter})
    words = [program, *model.command[1:], str(files.folder), *(["--enable-lora"] if files.adapter else [])]
    for flag, value in options.items():
        if value is not None and flag not in model.flags:
            words += [flag, str(value)]
    return [*words, *model.args]


def _rank_limit(adapter: Path) -> int:
    try:
        settings = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
        rank = max([settings["r"], *(settings.get("rank_pattern") or {}).values()])
        return min(limit for limit in LORA_RANKS if limit >= rank)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            f"{adapter / ADAPTER_CONFIG} gives no LoRA rank `r` up to {LORA_RANKS[-1]}."
        ) from None
