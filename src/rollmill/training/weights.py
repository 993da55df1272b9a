"""Trained weights, cached under the key of their inputs.

A folder there is always complete, and any engine loads it as it is: merged weights, tokenizer, chat template
and the settings that trainers do not save where engines look for them.
"""

import json
import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.progress import say
from rollmill.engines.checkpoints import TOKENIZER, file_names, model_config, text_settings
from rollmill.exports.tokens import end_of_turn
from rollmill.prompts.renderer import Renderer
from rollmill.store.atomic import write_json
from rollmill.store.cache import LOCK_SUFFIX, TRAINING_SUFFIX, USERS_SUFFIX, note_user
from rollmill.store.locks import locked
from rollmill.training.settings import INSTALL_COMMAND


@dataclass(frozen=True)
class TrainingFolder:
    """Where one key is trained. It outlives a killed job, so the next one finds the checkpoints."""

    root: Path
    lock: int  # a child that inherits this descriptor keeps other jobs out, even if it outlives this one

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def scratch(self) -> Path:
        """Emptied before each attempt."""
        return self.root / "scratch"

    @property
    def output(self) -> Path:
        return self.scratch / "output"


def cached_weights(
    cache: Path, key: str, train: Callable[[TrainingFolder], None], *, label: str, user: Path | None = None
) -> Path:
    """The folder of `key`. If there is none yet, `train` is called to fill its `output`.

    `user` is the results folder that will link to it.
    """
    folder = cache.absolute() / "models" / key
    root = folder.with_suffix(TRAINING_SUFFIX)
    waiting = f"{label}: another job is training the same weights. Waiting for it."
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(LOCK_SUFFIX), lambda: say(waiting)) as lock:
            if is_known := folder.is_dir():
                say(f"{label}: these weights were trained before and are reused.")
                os.utime(folder)  # pruning goes by last use
            else:
                workspace = TrainingFolder(root, lock)
                if workspace.scratch.exists():
                    shutil.rmtree(workspace.scratch)
                workspace.output.mkdir(parents=True)
                workspace.checkpoints.mkdir(exist_ok=True)
                train(workspace)
                flush(workspace.output)
                workspace.output.rename(folder)
            if user and (
                not is_known or folder.with_suffix(USERS_SUFFIX).exists()
            ):  # else it would lack some
                note_user(folder, user)
            shutil.rmtree(root, ignore_errors=True)
    except OSError as error:
        raise InfrastructureError(
            f"{label}: {error}. Any checkpoints in {root} are kept; fix this and run again."
        ) from error
    return folder


def link(path: Path, folder: Path) -> None:
    """Relative, so that it survives moving a results folder that holds its cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        path.unlink()
    try:
        path.symlink_to(os.path.relpath(folder.resolve(), path.parent.resolve()))
    except OSError as error:  # nothing in the workflow reads the link
        say(f"{path} cannot link to the weights ({error.strerror}). They are in {folder}.")


def flush(folder: Path) -> None:
    """Without this, a power cut after the rename could leave a complete name on empty files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def latest_checkpoint(folder: Path) -> Path | None:
    """Where a run resumes. Removes any that a kill cut short, which transformers would pick and fail on."""
    whole = {}
    for checkpoint in folder.glob("checkpoint-*"):
        try:
            # The trainer writes this file last.
            whole[json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]] = checkpoint
        except (FileNotFoundError, ValueError):
            shutil.rmtree(checkpoint)
    return whole[max(whole)] if whole else None


_OLDER_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor")


def load_model(folder: Path, dtype: str) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, local_files_only=True, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:  # transformers fills them at random
        raise InputError(f"Cannot load {folder}: it has no weights for {min(report['missing_keys'])}.")
    return model


def save_model(model: Any, base: Path, output: Path) -> None:
    """The weights stay in float32, since half precision rounds away much of a small update, and again in
    every round. The config keeps the base's type, so that engines run both alike."""
    model.save_pretrained(output)
    saved, original = model_config(output), model_config(base)
    dtype = original.get("dtype") or original.get("torch_dtype") or saved["dtype"]
    # transformers 5 moves these into `rope_parameters`. Older readers know the base's spelling.
    text_settings(saved).update(
        {key: value for key, value in text_settings(original).items() if key in _OLDER_ROPE_KEYS}
    )
    write_json(output / "config.json", saved | {"dtype": dtype, "use_cache": original.get("use_cache", True)})


def merge_adapter(base: Path, adapter: Path, output: Path) -> None:
    try:
        from peft import PeftModel
    except ImportError:
        raise InputError(f"Merging the adapter {adapter} needs peft. Run `{INSTALL_COMMAND}`.") from None

    model = load_model(base, "float32")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="Found missing adapter keys")
            adapted = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    except (RuntimeError, ValueError, UserWarning) as error:
        raise InputError(f"The adapter {adapter} does not fit {base}: {str(error)[:500]}") from None
    save_model(adapted.merge_and_unload(), base, output)


def add_tokenizer(folder: Path, renderer: Renderer) -> None:
    """Copies the base's files, which saving through transformers may alter, and the template in force."""
    base = renderer.files.folder
    if TOKENIZER.missing(file_names(folder)):
        for name in set(TOKENIZER.needed(file_names(base))) - {"config.json"}:
            shutil.copyfile(base / name, folder / name)
    templates = {"chat_template.jinja": renderer.template()}
    if (for_tools := renderer.template(with_tools=True)) is not renderer.template():
        templates["additional_chat_templates/tool_use.jinja"] = for_tools
    for name, template in templates.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(template.source.encode())


# These keep `rope_parameters` by type of layer, and also read their full-attention layers' from the top.
_LAYERED_ROPE_MODELS = ("gemma3_text", "gemma3n_text", "olmo3")


def prepare_for_engines(folder: Path, renderer: Renderer) -> None:
    save_stop_ids(folder, renderer)
    config = model_config(folder)
    settings = text_settings(config)
    if absent := {key: value for key, value in _older_rope_keys(settings).items() if key not in settings}:
        settings.update(absent)
        write_json(folder / "config.json", config)


def save_stop_ids(folder: Path, renderer: Renderer) -> None:
    """vLLM stops on the ids in generation_config.json, and a base model's lack the chat template's."""
    path, config = folder / "generation_config.json", model_config(folder)
    special = {key: value for key, value in (text_settings(config) | config).items() if "_token_id" in key}
    generation = json.loads(path.read_bytes()) if path.exists() else special
    declared = generation.get("eos_token_id")
    ids = stop_ids(special.get("eos_token_id") if declared is None else declared, renderer)
    if ids != _listed(declared) or not path.exists():
        write_json(path, generation | {"eos_token_id": ids or None})


def stop_ids(declared: int | list[int] | None, renderer: Renderer) -> list[int]:
    """Adds the token that ends a turn. An ordinary token will not do, as it also occurs inside replies."""
    added = renderer.files.tokenizer.get_added_tokens_decoder()
    closers = [token for token in end_of_turn(renderer) if token in added]
    return list(dict.fromkeys(_listed(declared) + closers[:1]))


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def _older_rope_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` as transformers 4 spells them. A vLLM built on it would take defaults, silently."""
    rope, older = settings.get("rope_parameters") or {}, {}
    if settings.get("model_type") in _LAYERED_ROPE_MODELS and "full_attention" in rope:
        if settings["model_type"].startswith("gemma"):
            older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    shared = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in shared}
    return older | shared
