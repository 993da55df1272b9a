"""The models that stages sample from."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from rollmill.core.config.section import Section


class Model(Section):
    """One model and the engine that runs it."""

    engine: Literal["transformers", "vllm", "server"] = "transformers"
    """In process, a `vllm serve` that each job starts, or a server that is already running."""
    model: str | None = None
    """A hub name or a folder. For a `server` it names only the tokenizer and chat template."""
    revision: str | None = None
    """A hub revision. For a `server`, any label, which must change with the weights."""
    adapter: str | None = None
    """A LoRA adapter: a hub name or a folder."""
    chat_template: Path | None = None
    """A Jinja file that overrides the model's own chat template."""
    chat_format: Literal["qwen", "llama3"] | None = None
    """A bare chat format with no system prompt. With it, a `server` needs no `model`."""
    context_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply. By default, the model's own limit."""
    gpus: NonNegativeInt | None = None
    """GPUs for each generate job."""
    url: str | tuple[str, ...] | None = None
    """`server`: one base URL, or several that serve the same weights."""
    served_name: str | None = None
    """`server`: the name in requests. By default, `model`."""
