"""Whether a model can run, as far as can be told in milliseconds and without a network."""

import os
import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError, InstallationError
from rollmill.engines import checkpoints
from rollmill.engines.adapters import check_for_vllm

VLLM_PROGRAM = "vllm-env/bin/vllm"
INSTALL_VLLM = (
    "vLLM needs an environment of its own: run "
    "`python3 -m venv vllm-env && vllm-env/bin/pip install 'vllm>=0.32,<0.36'`, "
    f"and give the model `command: {VLLM_PROGRAM} serve`."
)


def check_model_files(key: str, model: Model) -> None:
    """`key` is the model's place in the config, such as `models.coder`."""
    for field, name, part in checkpoints.sources(model):
        if folder := checkpoints.local_folder(name):
            if not folder.is_dir():
                raise ConfigError(f"{key}.{field}: there is no folder {folder}. Give a folder or a hub name.")
            if missing := part.missing(checkpoints.file_names(folder)):
                raise ConfigError(f"{key}.{field}: {folder} holds no {missing}.")
    if model.path and not model.path.is_file():  # nor will a pipe do, as several jobs read it
        raise ConfigError(f"{key}.path: there is no file {model.path.absolute()}.")
    if model.chat_template and not model.chat_template.is_file():
        raise ConfigError(f"{key}.chat_template: there is no file {model.chat_template.absolute()}.")


def check_model(key: str, model: Model, *, on_cluster: bool) -> None:
    check_model_files(key, model)
    match model.engine:
        case "server":
            api_key(model, key)
        case "transformers":
            for package in ("torch", "peft") if model.adapter else ("torch",):
                if find_spec(package) is None:
                    raise ConfigError(
                        f"{key}.engine: `transformers` needs {package}. Run `pip install 'rollmill[local]'`."
                    )
        case "vllm":
            _check_vllm(key, model, on_cluster)


def require_gpu_build() -> None:
    if (installed := version("torch")).endswith("+cpu"):
        raise InstallationError(
            f"`gpus` is 1, but torch {installed} sees no GPU, as it is built for the CPU alone. "
            "Install its CUDA build, or set `gpus: 0`."
        )


def api_key(model: Model, key: str = "model") -> str | None:
    if model.api_key_env is None:
        return None
    value = os.environ.get(model.api_key_env, "").strip()
    if not value:
        # Some keys look like names, and one may have been pasted here by mistake.
        name = model.api_key_env if model.api_key_env.isupper() else "that this key names"
        raise ConfigError(f"{key}.api_key_env: the variable {name} is not set. Export it with the API key.")
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{key}.api_key_env: {model.api_key_env} holds characters that no API key has.")
    return value


def find_program(name: str) -> str | None:
    """An absolute path. Also looks beside this Python, whose environment need not be activated."""
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    found = shutil.which(os.path.expanduser(name), path=path)  # noqa: PTH111 (a Path would drop "./")
    return found and str(Path(found).absolute())


def _check_vllm(key: str, model: Model, on_cluster: bool) -> None:
    if model.adapter and (adapter := checkpoints.local_folder(model.adapter)):
        check_for_vllm(key, model, adapter)
    program = model.command[0]
    # A command that the user spelt out may exist on the compute nodes alone, unless it is in a shared folder.
    is_shared = program == "vllm" or ("/" in program and not program.startswith("/"))
    if find_program(program) is None and (is_shared or not on_cluster):
        raise ConfigError(
            f"{key}.command: there is no program '{program}'. {INSTALL_VLLM} Or set `engine: transformers`."
        )
    if model.job_gpus and not on_cluster:
        from rollmill.engines.gpus import visible_gpus

        if (visible := len(visible_gpus())) < model.job_gpus:
            raise ConfigError(
                f"{key}.gpus: vLLM needs {model.job_gpus} and this machine shows {visible}. Use a cluster "
                "profile, set `engine: transformers`, or set `gpus: 0` for a CPU build of vLLM."
            )
