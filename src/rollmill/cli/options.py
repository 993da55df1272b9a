"""Flags that several commands share, and what they stand for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from rollmill.core.errors import InfrastructureError, InputError

if TYPE_CHECKING:
    from rollmill.core.config.models import Model
    from rollmill.prompts.renderer import Renderer

ConfigFile = Annotated[Path | None, typer.Option(help="By default config.yaml, if there is one.")]
ResultsFolder = Annotated[Path, typer.Option("--results", "-r", help="The results folder.")]
ModelName = Annotated[str, typer.Option(help="The tokenizer and chat template: a hub name or a folder.")]
ChatTemplateOption = Annotated[
    Path | None, typer.Option(help="A Jinja file in place of the model's own template.")
]
ChatTemplateKwargs = Annotated[
    str, typer.Option(metavar="YAML", help="The template's arguments, such as '{enable_thinking: false}'.")
]
ChatFormatOption = Annotated[
    Literal["qwen", "llama3"] | None,
    typer.Option(help="A bare chat format in place of the model's template."),
]


def config_path(given: Path | None) -> Path | None:
    from rollmill.core.config.loading import DEFAULT_CONFIG

    return given or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None)


@contextmanager
def blaming_flags() -> Iterator[None]:
    """Where flags fill a config section, its complaint names the flag and not the key."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first.get("ctx", {}).get("key") or first["loc"][0])
        raise InputError(f"--{key.removesuffix('_s').replace('_', '-')}: {first['msg']}") from None


def model_and_renderer(name: str, arguments: str, **options: Any) -> tuple["Model", "Renderer"]:
    """Only the tokenizer is fetched. With a `url`, the model is a server's."""
    import yaml

    from rollmill.core.config.models import Model
    from rollmill.engines.fetching import fetch_tokenizer
    from rollmill.prompts.renderer import Renderer

    served: dict[str, Any] = {"engine": "server", "revision": "any"} if options.get("url") else {}
    try:
        options["chat_template_kwargs"] = yaml.safe_load(arguments) or {}
    except yaml.YAMLError:
        raise InputError("--chat-template-kwargs: expected the like of '{enable_thinking: false}'.") from None
    with blaming_flags():
        model = Model(model=name, **served, **options)
    try:
        return model, Renderer(model, fetch_tokenizer(name))
    except InfrastructureError as error:
        raise InputError(f"--model: {error}") from None
