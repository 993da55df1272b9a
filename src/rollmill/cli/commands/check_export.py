"""`rollmill check-export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollmill.cli.options import ChatFormatOption, ChatTemplateOption, ModelName, model_and_renderer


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
    chat_template: ChatTemplateOption = None,
    chat_format: ChatFormatOption = None,
) -> None:
    """Show what a trainer would drop, cut or tokenise wrongly in a file. Exits 1 if anything."""
    from rollmill.exports import check

    _, renderer = model_and_renderer(model, chat_template=chat_template, chat_format=chat_format)
    findings = check.check_export(file, check.TRAINERS[trainer], renderer, max_length)
    print("\n".join(findings.describe()))
    raise typer.Exit(1 if findings.problems else 0)
