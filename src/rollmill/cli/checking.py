"""The commands that check a file, and need no run: grade, parity and check-export."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollmill.cli.options import (
    ChatFormatOption,
    ChatTemplateKwargs,
    ChatTemplateOption,
    ModelName,
    blaming_flags,
    model_and_renderer,
)
from rollmill.core.errors import InfrastructureError, InputError


def grade(
    file: Annotated[
        Path,
        typer.Argument(help="Rows with db_id, gold_sql and pred_sql; or, with --data, predictions alone."),
    ],
    databases: Annotated[
        str, typer.Option(help="A SQLite or DuckDB file, a folder of them, or a PostgreSQL URL.")
    ],
    rule: Annotated[
        Literal["standard", "bird", "spider", "soft_f1"] | None,
        typer.Option(help="How results are compared.", show_default="follows the file"),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write each row here as JSONL, with its verdict.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="The benchmark's questions, or its gold .sql file.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="CPU seconds for each query.")] = 30,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Queries run at once.", show_default="one a core")
    ] = None,
    drop_distinct: Annotated[
        bool,
        typer.Option("--drop-distinct", help="Remove DISTINCT first, as Spider's grader does by default."),
    ] = False,
    max_rows: Annotated[int | None, typer.Option(help="Raise or lower the limit on a result's rows.")] = None,
    memory_mb: Annotated[
        int | None, typer.Option(help="Raise or lower the limit on a query's memory.")
    ] = None,
    extract: Annotated[
        bool, typer.Option("--extract", help="The file holds raw replies. Find the query in each.")
    ] = False,
    suite: Annotated[
        bool,
        typer.Option("--suite", help="An answer must match on every .sqlite file in its database's folder."),
    ] = False,
    probes: Annotated[
        int, typer.Option(help="Run right answers again on this many altered copies of the database.")
    ] = 3,
) -> None:
    """Grade predicted SQL by running it. BIRD's and Spider's files get their own graders' verdicts."""
    from rich.console import Console

    from rollmill.core.config.data import databases_place
    from rollmill.core.config.environments import Grading
    from rollmill.core.resources import usable_cores
    from rollmill.environments.sql.predictions.reading import read_benchmark, read_pairs
    from rollmill.environments.sql.predictions.verdicts import grade_predictions, scorecard, write_verdicts

    given = {
        "timeout_s": timeout,
        "max_rows": max_rows,
        "memory_mb": memory_mb,
        "drop_distinct": drop_distinct,
        "suite": suite,
        "probes": probes,
    }
    with blaming_flags():
        grading = Grading.model_validate({"rule": rule} | {k: v for k, v in given.items() if v is not None})
    try:
        place = databases_place(databases)
    except ValueError as error:
        raise InputError(f"--databases: {error}") from None
    if isinstance(place, Path) and not place.exists():
        raise InputError(f"--databases: {databases} does not exist.")
    if out:
        _require_writable(out, inputs=[file, Path(place), *filter(None, [data])])

    if data:
        predictions = read_benchmark(file, data, place, extract=extract, is_spider=rule == "spider")
    else:
        predictions = read_pairs(file, place, extract=extract)
    if drop_distinct and not any(grading.following(row.rule).drop_distinct for row in predictions):
        raise InputError("--drop-distinct: applies only to the spider rule. Add --rule spider.")
    verdicts = grade_predictions(predictions, grading, jobs or usable_cores())
    Console().print(scorecard(predictions, verdicts, grading))
    if out:
        write_verdicts(out, predictions, verdicts, grading)
        typer.echo(f"Wrote {out}")


def _require_writable(out: Path, inputs: list[Path]) -> None:
    """Found out before the grading rather than after it."""
    from rollmill.store.atomic import scratch_file

    if out.exists() and not out.is_file():
        raise InputError(f"--out: {out} is not a regular file. Name one, such as graded.jsonl.")
    if out.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"--out: {out} is also an input, and would be overwritten.")
    with scratch_file(out.parent) as scratch:
        scratch.touch()


def parity(
    model: ModelName,
    trace: Annotated[Path, typer.Option(help="JSONL rows of `messages` and `tools`, or verifiers' traces.")],
    chat_template: ChatTemplateOption = None,
    chat_template_kwargs: ChatTemplateKwargs = "",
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
        model, chat_template_kwargs, chat_template=chat_template, chat_format=chat_format, **server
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
    chat_template_kwargs: ChatTemplateKwargs = "",
    chat_format: ChatFormatOption = None,
) -> None:
    """Show what a trainer would drop, cut or tokenise wrongly in a file. Exits 1 if anything."""
    from rollmill.exports import check

    _, renderer = model_and_renderer(
        model, chat_template_kwargs, chat_template=chat_template, chat_format=chat_format
    )
    findings = check.check_export(file, check.TRAINERS[trainer], renderer, max_length)
    print("\n".join(findings.describe()))
    raise typer.Exit(1 if findings.problems else 0)
