"""`rollmill parity`."""

from pathlib import Path
from typing import Annotated

import typer

from rollmill.cli.options import ChatFormatOption, ChatTemplateOption, ModelName, model_and_renderer
from rollmill.core.errors import InfrastructureError, InputError


def parity(
    model: ModelName,
    trace: Annotated[Path, typer.Option(help="JSONL rows of `messages` and `tools`, or verifiers' traces.")],
    chat_template: ChatTemplateOption = None,
    chat_format: ChatFormatOption = None,
    url: Annotated[str | None, typer.Option(help="A running vLLM server, to ask its /tokenize too.")] = None,
    served_name: Annotated[str | None, typer.Option(help="The server's name for the model.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable that holds the server's key.")] = None,
    renderer: Annotated[
        str | None, typer.Option(help="A renderer of the renderers package, such as qwen3.")
    ] = None,
) -> None:
    """Check that every path renders a trace to the same tokens. Exits 0 if so and 1 if not."""
    import asyncio

    from rollmill.engines.server.client import open_server
    from rollmill.prompts.parity.comparison import ParityCheck, Report
    from rollmill.prompts.parity.trace import read_conversations

    if url is None and (served_name or api_key_env):
        raise InputError("--served-name and --api-key-env describe a server. Give its address with --url.")
    conversations = read_conversations(trace)
    server = {"url": url, "served_name": served_name, "api_key_env": api_key_env}
    configured, ours = model_and_renderer(
        model, chat_template=chat_template, chat_format=chat_format, **server
    )
    comparison = ParityCheck(configured, ours, renderer)

    async def run() -> Report:
        if url is None:
            return await comparison.run(conversations)
        async with open_server(configured) as client:
            return await comparison.run(conversations, client.tokenize)

    try:
        report = asyncio.run(run())
    except InfrastructureError as error:  # exit status 1 is kept for a mismatch
        raise InputError(f"--url: {error}") from None
    print("\n".join(report.describe()))
    raise typer.Exit(0 if report.agrees else 1)
