"""`rollmill grade`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollmill.cli.options import blaming_flags
from rollmill.core.errors import InputError


def grade(
    file: Annotated[
        Path,
        typer.Argument(help="Rows with db_id, gold_sql and pred_sql; or, with --data, predictions alone."),
    ],
    databases: Annotated[Path, typer.Option(help="A folder of <db_id>/<db_id>.sqlite.")],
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

    from rollmill.core.config.grading import Grading
    from rollmill.core.resources import usable_cores
    from rollmill.environments.sql.predictions.reading import read_benchmark, read_pairs
    from rollmill.environments.sql.predictions.verdicts import judge, scorecard, write_verdicts
    from rollmill.environments.sql.rows import refusal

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
    if not databases.exists():
        reason = refusal(databases)
        raise InputError(f"--databases {reason}" if reason else f"--databases: {databases} does not exist.")
    if out:
        _require_writable(out, inputs=[file, databases, *filter(None, [data])])

    if data:
        predictions = read_benchmark(file, data, databases, extract=extract, is_spider=rule == "spider")
    else:
        predictions = read_pairs(file, databases, extract=extract)
    if drop_distinct and not any(grading.following(row.rule).drop_distinct for row in predictions):
        raise InputError("--drop-distinct: applies only to the spider rule. Add --rule spider.")
    verdicts = judge(predictions, grading, jobs or usable_cores())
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
