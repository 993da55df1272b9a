"""A recipe before training, without importing torch: whether it can run here, and its defaults filled in."""

import shutil
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError
from rollmill.core.generation import Sampling
from rollmill.engines.gpus import visible_gpus
from rollmill.engines.toolchain import training_shortcomings

INSTALL_COMMAND = "pip install 'rollmill[train]'"


def check_training(key: str, recipe: Recipe) -> None:
    if recipe.command:
        if shutil.which(recipe.command[0]) is None:
            raise ConfigError(
                f"{key}.command: '{recipe.command[0]}' is not an executable file or a program on PATH."
            )
    elif missing := [name for name in ("trl", "peft", "torch") if find_spec(name) is None]:
        raise ConfigError(f"{key}: training needs {', '.join(missing)}. Run `{INSTALL_COMMAND}`.")


def gpus_taken(recipe: Recipe, model: Model) -> int:
    """Where no key asks for any, one if this machine shows one, as the transformers engine does."""
    if recipe.gpus is None and model.gpus is None and not model.job_gpus:
        return min(len(visible_gpus()), 1)
    return recipe.job_gpus(model.job_gpus)


def check_training_gpus(config: Config, *, on_cluster: bool) -> list[str]:
    """Raises for what would stop training on a GPU. On a cluster, returns what only this machine may lack."""
    compiles = False
    for key, recipe in config.recipes.items():
        model = config.models[config.stage(key.rpartition(".")[2]).model]
        asked, is_cpu_build = recipe.job_gpus(model.job_gpus), not recipe.command and _is_cpu_build()
        if asked and is_cpu_build:
            raise ConfigError(
                f"{key}.gpus: torch {version('torch')} is built for the CPU alone. "
                "Install its CUDA build, or set `gpus: 0`."
            )
        if asked and not on_cluster and (seen := len(visible_gpus())) < asked:
            raise ConfigError(
                f"{key}.gpus: training needs {asked} and this machine shows {seen}. "
                "Use a cluster profile, or set `gpus: 0`."
            )
        if not (recipe.command or is_cpu_build):
            compiles |= bool(asked if on_cluster else gpus_taken(recipe, model))
    lacking = training_shortcomings() if compiles else []
    if lacking and not on_cluster:
        raise ConfigError(f"Training on a GPU would fail. {' '.join(lacking)}")
    return lacking


def _is_cpu_build() -> bool:
    return version("torch").endswith("+cpu")


_FULL_LEARNING_RATES = {"sft": 2e-5, "orpo": 5e-6, "dpo": 1e-6, "grpo": 1e-6}
_LORA_LEARNING_RATES = {"sft": 2e-4, "orpo": 5e-5, "dpo": 1e-5, "grpo": 1e-5}
_BETAS = {"orpo": 0.1, "dpo": 0.1, "grpo": 0.0}


@dataclass(frozen=True, kw_only=True)
class Settings:
    method: str
    arguments: dict[str, Any]  # of TRL's config class
    lora: dict[str, Any] | None  # arguments of peft's `LoraConfig`
    completion_only: bool
    sampling: Sampling | None  # GRPO's


def resolve(recipe: Recipe, stage: Stage, *, seed: int, format_stops: tuple[str, ...]) -> Settings:
    rates = _LORA_LEARNING_RATES if recipe.weights == "lora" else _FULL_LEARNING_RATES
    arguments: dict[str, Any] = {
        "learning_rate": recipe.learning_rate or rates[recipe.method],
        "num_train_epochs": float(recipe.epochs),
        "per_device_train_batch_size": recipe.batch_size,
        "gradient_accumulation_steps": recipe.accumulation,
        "seed": seed % 2**32,  # numpy's range
    }
    if recipe.method in _BETAS:
        arguments["beta"] = _BETAS[recipe.method] if recipe.beta is None else recipe.beta
    sampling = None
    if recipe.method == "grpo":
        temperature = float(recipe.temperature or stage.policy_temperature)
        sampling = replace(stage.sampling(0, format_stops), temperature=temperature)
        arguments |= {
            "num_generations": recipe.group_size,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "max_completion_length": sampling.max_tokens,
        }
    lora = {
        "r": recipe.lora_rank,
        "lora_alpha": recipe.lora_alpha or 2 * recipe.lora_rank,
        "target_modules": "all-linear",
    }
    return Settings(
        method=recipe.method,
        arguments=arguments | recipe.trl,
        lora=lora if recipe.weights == "lora" else None,
        completion_only=recipe.method == "orpo" and recipe.completion_only,
        sampling=sampling,
    )
