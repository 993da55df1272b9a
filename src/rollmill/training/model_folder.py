"""Model folders that any engine loads as they are: merged weights, tokenizer and chat template."""

import shutil
import warnings
from pathlib import Path
from typing import Any

from rollmill.core.errors import InputError
from rollmill.engines.checkpoints import TOKENIZER, file_names, model_config, text_settings
from rollmill.prompts.renderer import Renderer
from rollmill.store.atomic import write_json
from rollmill.training.settings import INSTALL_COMMAND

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
