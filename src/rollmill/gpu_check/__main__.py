"""Runs the steps and prints a line for each. It needs the standard library alone, to name what is missing."""

import argparse
import io
import os
import shlex
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from shutil import which

from rollmill.core.errors import InfrastructureError
from rollmill.engines.gpus import visible_gpus

ENGINE_PACKAGES = ("torch", "transformers", "accelerate", "pydantic", "msgspec", "jinja2", "yaml")
TRAINING_PACKAGES = (*ENGINE_PACKAGES, "trl", "peft", "datasets")
USUAL_VLLMS = ("vllm-env/bin/vllm", str(Path(sys.executable).with_name("vllm")), "vllm")


@dataclass(frozen=True)
class CheckStep:
    name: str
    packages: tuple[str, ...]
    check: Callable[[], str]  # returns what it found, or raises


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m rollmill.gpu_check")
    parser.add_argument("only", nargs="*", help="run the steps whose names start so, such as `orpo`")
    parser.add_argument("--vllm", help="what starts vLLM, such as 'vllm-env/bin/vllm serve'")
    options = parser.parse_args()
    vllm = options.vllm or next((shlex.join([path, "serve"]) for path in USUAL_VLLMS if which(path)), None)
    gpus = visible_gpus()[:1]  # a trainer would spread over all that it sees
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(gpus), HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory(prefix="rollmill-gpu-check-") as scratch:
        device, *steps = _steps(Path(scratch), "cuda" if gpus else "cpu", vllm)
        steps = [step for step in steps if step.name.startswith(tuple(options.only) or "")]
        if not steps:
            parser.error(f"no step's name starts with {' or '.join(options.only)}")
        log = io.StringIO()
        passed = [_passes(step, log) for step in (device, *steps)]
    if not (vllm or options.only):
        print(f"skip  {'vllm':<18}vLLM is not installed. To name one: VLLM='env/bin/vllm serve'")
    print(f"{sum(passed)} of {len(passed)} steps passed on the {'GPU' if gpus else 'CPU'}.")
    return 0 if all(passed) else 1


def _steps(scratch: Path, device: str, vllm: str | None) -> list[CheckStep]:
    def step(name: str, packages: tuple[str, ...], module: str, function: str, *arguments: str) -> CheckStep:
        return CheckStep(name, packages, partial(_call, module, function, scratch / name, device, *arguments))

    return [
        CheckStep("device", ("torch",), partial(_check_device, device)),
        *(
            step(f"engine-{dtype}", ENGINE_PACKAGES, "sampling", "check_transformers", dtype)
            for dtype in ("float32", "bfloat16")
        ),
        *(
            step(f"{method}-{weights}", TRAINING_PACKAGES, "training", "check_method", method, weights)
            for method in ("sft", "dpo", "orpo", "grpo")
            for weights in ("lora", "full")
        ),
        step("trained-model", TRAINING_PACKAGES, "training", "check_trained_model"),
        step("adapters", TRAINING_PACKAGES, "training", "check_adapters"),
        *(
            step(name, (*TRAINING_PACKAGES, "aiohttp"), "training", function, vllm)
            for name, function in (("vllm", "check_trained_model"), ("vllm-adapters", "check_adapters"))
            if vllm
        ),
    ]


def _check_device(device: str) -> str:
    import torch

    torch.set_num_threads(1)  # more only slow so small a model down
    if device == "cpu":
        return f"there is no GPU, so the same steps run on the CPU, with torch {torch.__version__}"
    if not torch.cuda.is_available():
        raise InfrastructureError(f"There is a GPU, but torch {torch.__version__} cannot use it.")
    gibibytes = torch.cuda.mem_get_info()[1] / 2**30
    return f"{torch.cuda.get_device_name()}, {gibibytes:.0f} GiB, with torch {torch.__version__}"


def _call(module: str, function: str, *arguments: object) -> str:
    return str(getattr(import_module(f"rollmill.gpu_check.{module}"), function)(*arguments))


def _passes(step: CheckStep, log: io.StringIO) -> bool:
    """What a step prints is shown only if it fails. Steps share `log`, as libraries keep their first one."""
    started, passed, details = time.monotonic(), False, ""
    log.seek(0)
    log.truncate()
    if missing := [package for package in step.packages if find_spec(package) is None]:
        found = f"not run: it needs {', '.join(missing)}"
    else:
        try:
            with redirect_stdout(log), redirect_stderr(log):
                found, passed = step.check(), True
        except Exception as error:
            found = f"{type(error).__name__}: {error}".splitlines()[0]
            details = log.getvalue() + traceback.format_exc()
    seconds = time.monotonic() - started
    print(f"{'ok' if passed else 'FAIL':<6}{step.name:<18}{found} ({seconds:.0f} s)", flush=True)
    print(details, end="", file=sys.stderr)
    return passed


if __name__ == "__main__":
    sys.exit(main())
