"""`rollmill parity` and `rollmill check-export`: do other programs see the tokens that were sampled?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from rollmill.core.errors import InfrastructureError, InputError

if TYPE_CHECKING:
    from rollmill.core.config.models import Model
    from rollmill.core.generation import ModelFiles

ModelName = Annotated[str, typer.Option(help="The tokenizer and chat template: a hub name or a folder.")]
ChatTemplate = Annotated[Path | None, typer.Option(help="A Jinja file in place of the model's own template.")]
ChatFormat = Annotated[
    Literal["qwen", "llama3"] | None,
    typer.Option(help="A bare chat format in place of the model's template."),
]


def parity(
    model: ModelName,
    trace: Annotated[Path, typer.Option(help="JSONL rows of `messages` and `tools`, or verifiers' traces.")],
    chat_template: ChatTemplate = None,
    chat_format: ChatFormat = None,
    url: Annotated[str | None, typer.Option(help="A running vLLM server, to ask its /tokenize too.")] = None,
    served_name: Annotated[str | None, typer.Option(help="The server's name for the model.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable that holds the server's key.")] = None,
    renderer: Annotated[
        str | None, typer.Option(help="A renderer of the renderers package, such as qwen3.")
    ] = None,
) -> None:
    """Check that every path renders a trace to the same tokens. Exits 0 if so and 1 if not."""
    import asyncio
    import os

    from rollmill.engines.registry import open_engine
    from rollmill.prompts.parity.comparison import Comparison, Report
    from rollmill.prompts.parity.trace import read_conversations
    from rollmill.prompts.renderer import Renderer

    if url is None and (served_name or api_key_env):
        raise InputError("--served-name and --api-key-env describe a server. Give its address with --url.")
    conversations = read_conversations(trace)
    server = {"url": url, "served_name": served_name, "api_key_env": api_key_env}
    configured, files = _tokenizer(model, chat_template=chat_template, chat_format=chat_format, **server)
    comparison = Comparison(configured, Renderer(configured, files.folder), renderer)

    async def run() -> Report:
        if url is None:
            return await comparison.run(conversations)
        async with open_engine(configured, files, log=Path(os.devnull), threads=1) as engine:
            return await comparison.run(conversations, getattr(engine, "tokenize"))  # noqa: B009

    try:
        report = asyncio.run(run())
    except InfrastructureError as error:  # exit status 1 is kept for a mismatch
        raise InputError(f"--url: {error}") from None
    print("\n".join(report.describe()))
    raise typer.Exit(0 if report.agrees else 1)


def check_export(
    file: Annotated[Path, typer.Argument(help="An exported JSONL or parquet file.")],
    model: ModelName,
    trainer: Annotated[
        Literal["sft", "dpo", "orpo", "kto", "grpo", "verl"],
        typer.Option(help="One of TRL's trainers, or verl."),
    ],
    max_length: Annotated[
        int | None, typer.Option(min=1, help="In tokens. By default, the trainer's.")
    ] = None,
    chat_template: ChatTemplate = None,
    chat_format: ChatFormat = None,
) -> None:
    """Show what a trainer would drop, cut or tokenise wrongly in a file. Exits 1 if anything."""
    from rollmill.prompts.renderer import Renderer
    from rollmill.signals.exports import check
    from rollmill.signals.exports.trainers import TRAINERS

    configured, files = _tokenizer(model, chat_template=chat_template, chat_format=chat_format)
    findings = check.check_export(file, TRAINERS[trainer], Renderer(configured, files.folder), max_length)
    print("\n".join(findings.describe()))
    raise typer.Exit(1 if findings.problems else 0)


def _tokenizer(name: str, **options: Any) -> tuple["Model", "ModelFiles"]:
    """Described as a server's model, of which only the tokenizer is fetched."""
    from pydantic import ValidationError

    from rollmill.core.config.models import Model
    from rollmill.engines.fetching import fetch_model

    try:
        if options.get("url") is None:
            model = Model(model=name, **options).model_copy(update={"engine": "server"})
        else:
            model = Model(engine="server", model=name, revision="any", **options)
    except ValidationError as error:
        first = error.errors()[0]
        key = first.get("ctx", {}).get("key") or first["loc"][0]
        raise InputError(f"--{str(key).replace('_', '-')}: {first['msg']}") from None
    try:
        return model, fetch_model(model, Path())
    except InfrastructureError as error:
        raise InputError(f"--model: {error}") from None
