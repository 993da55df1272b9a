"""What vLLM and TRL need of a machine with a GPU, where they compile their kernels as they start."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from rollmill.engines.gpus import query_gpus

# The oldest NVIDIA driver for each major version of CUDA.
OLDEST_DRIVERS = {12: 525, 13: 580}
# Reads torch's CUDA version from the names of its dependencies, as importing it takes many seconds.
_DESCRIBE = """
import importlib.metadata as metadata, json, sys, sysconfig
versions = {(each.metadata["Name"] or "").lower().replace("_", "-"): each.version
            for each in metadata.distributions()}
runtimes = [version for name, version in versions.items() if name.startswith("nvidia-cuda-runtime")]
print(json.dumps({
    "python": "%d.%d" % sys.version_info[:2],
    "include": sysconfig.get_path("include"),
    "cuda": max((int(version.split(".")[0]) for version in runtimes), default=None),
}))
"""


class _Interpreter(msgspec.Struct):
    python: str
    include: str
    cuda: int | None


def search_path(program: str) -> str:
    """vLLM runs tools of its own environment, such as `ninja`, and that is not activated."""
    own = [Path(program).parent, Path(program).resolve().parent]
    inherited = os.get_exec_path()
    added = [folder for folder in dict.fromkeys(map(str, own)) if folder not in inherited]
    return os.pathsep.join([*added, *inherited])


def vllm_shortcomings(program: str) -> list[str]:
    """What would stop `program` from starting on this machine's GPUs, each with its remedy."""
    script = Path(program).resolve()
    # The Python of a wrapper, such as a container's launcher, cannot be seen from here.
    python = script.with_name("python3") if script.name == "vllm" else None
    return _shortcomings("vLLM", python, search_path(program), compilers=["gcc"])


def training_shortcomings() -> list[str]:
    """The same for the built-in trainers, whose loss runs in Triton."""
    return _shortcomings("torch", Path(sys.executable), None, compilers=["gcc", "clang"])


def _shortcomings(name: str, python: Path | None, path: str | None, compilers: list[str]) -> list[str]:
    found = []
    compilers = os.environ.get("CC", "").split()[:1] or compilers
    if not any(shutil.which(compiler, path=path) for compiler in compilers):
        found.append(f"{name} compiles kernels with `{compilers[0]}`, which is not on PATH. Install it.")
    if not (interpreter := python and _describe(python)):
        return found
    if not (header := Path(interpreter.include) / "Python.h").is_file():
        found.append(
            f"{name}'s Python has no {header}. Install its headers, such as python{interpreter.python}-dev."
        )
    drivers = query_gpus("driver_version")
    needed = OLDEST_DRIVERS.get(interpreter.cuda or 0, 0)
    if drivers and (major := drivers[0].partition(".")[0]).isdecimal() and int(major) < needed:
        found.append(
            f"The NVIDIA driver is {drivers[0]}, and this {name}'s CUDA {interpreter.cuda} needs {needed} or "
            f"later. Update the driver, or install a {name} built for an older CUDA."
        )
    return found


def _describe(python: Path) -> _Interpreter | None:
    try:
        command = [str(python), "-I", "-c", _DESCRIBE]
        described = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
        return msgspec.json.decode(described, type=_Interpreter)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError):
        return None
