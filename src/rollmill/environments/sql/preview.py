"""How a result is shown to a model."""

import functools
from typing import Literal

from rollmill.environments.sql.messages import Cell, Execution, Query, decode_rows
from rollmill.environments.sql.redaction import redacted

PreviewStyle = Literal["table", "pandas"]

SHOWN_COLUMNS = 10
SHOWN_CHARACTERS = 60  # of one value
PANDAS_CHARACTERS = 300  # of the whole frame


def describe(query: Query, execution: Execution, style: PreviewStyle) -> tuple[str, str | None]:
    """The feedback, and the preview in it if the query ran."""
    if execution.status != "ok":
        return f"Error: {execution.error}", None
    execution = redacted(query, execution)
    preview = _pandas_frame(execution) if style == "pandas" else _table(execution)
    return f"OK. Result rows (preview): {preview}", preview


def _table(execution: Execution) -> str:
    rows, count, width = decode_rows(execution.head), execution.row_count, len(execution.columns)
    lines = [" | ".join(map(_cell, row[:SHOWN_COLUMNS])) for row in (execution.columns, *rows)]
    size = f"{count:,} row{'' if count == 1 else 's'}"
    if count > len(rows):
        size = f"first {len(rows)} of {size}"
    if width > SHOWN_COLUMNS:
        size += f", first {SHOWN_COLUMNS} of {width} columns"
    return "\n".join([*lines, f"({size})"])


def _cell(value: Cell) -> str:
    if value is None:
        return "NULL"
    text = f"x'{value.hex()}'" if isinstance(value, bytes) else str(value).replace("\n", "\\n")
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..."


@functools.lru_cache(128)  # it takes longer than most queries, and a task's answers give few results
def _pandas_frame(execution: Execution) -> str:
    """As pandas 2 prints it, which is what MATS checkpoints were trained on."""
    import pandas as pd

    count, width = execution.row_count, len(execution.columns)
    if execution.rows is not None:
        rows, index = decode_rows(execution.rows), None
    else:  # only the ends are printed
        head, tail = decode_rows(execution.head), decode_rows(execution.tail)
        ends = dict(enumerate(head)) | dict(enumerate(tail, count - len(tail)))
        rows, index = list(ends.values()), list(ends)
    columns = list(zip(*rows, strict=True)) or [()] * width
    frame = pd.DataFrame(
        {
            # pandas 3 would give text a type of its own, whose missing values print as NaN.
            position: pd.Series(cells, index, dtype=object if str in map(type, cells) else None)
            for position, cells in enumerate(columns)
        }
    )
    frame.columns = list(execution.columns)
    text = frame.to_string(
        max_rows=5, max_cols=10, max_colwidth=50, line_width=80, show_dimensions="truncate"
    )
    return str(text).replace(f"\n[{len(rows)} rows x ", f"\n[{count} rows x ")[:PANDAS_CHARACTERS]
