"""The smallest real model that a test can sample from."""

import json
import warnings
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from rollmill.core.config.models import Model
from rollmill.core.errors import RollmillError
from rollmill.engines.fetching import fetch_model

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
FILES = ["*.json", "*.safetensors", "*.txt"]
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ' ' + message.content + eos_token if message.role == 'assistant' "
    "else 'Question: ' + message.content + '\\nAnswer:' }}"
    "{% endfor %}"
)


def small_real_model(folder):
    """The manual's model. Where the hub does not offer it, its base model, with a template, in `folder`."""
    try:
        fetch_model(Model(engine="transformers", model=INSTRUCT), folder.with_name("digests"))
        return INSTRUCT
    except RollmillError:
        warnings.warn(f"{INSTRUCT} cannot be downloaded, so {BASE} stands in.", stacklevel=2)
    folder.mkdir()
    for file in Path(snapshot_download(BASE, allow_patterns=FILES)).iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    # A base model never stops by itself, so its reply ends with its first line.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = [tokenizer.encode(text).ids[0] for text in ("<|endoftext|>", "\n", "\n\n")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    (folder / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    return str(folder)
