"""People's files of rows: JSON, JSONL, CSV, TSV, parquet, Excel or lines, as records that know their place.

The `csv` and `json` modules do the parsing. DuckDB's `read_csv` would also find a table's header, but it
takes the header and the rows above a too wide one for a title, and drops them without a word.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rollmill.core.errors import InputError
from rollmill.core.names import column_key
from rollmill.core.text import decode

MAX_TEXT_BYTES = 1 << 30
MAX_CELL_CHARACTERS = 1 << 26
HEADER_WITHIN_LINES = 50

Dialect = type[csv.Dialect]
Rows = Iterator[tuple[int, list[Any]]]  # a table's cells, with the line on which each row starts
Form = TypeVar("Form")

_PARQUET, _GZIP = b"PAR1", b"\x1f\x8b"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NOT_RECORDS = {
    b"SQLite format 3": "a SQLite database, not a file of rows",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
# Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
_GAP = re.compile(r"(?:[\s\ufeff\x1a]+|(?:#|//)[^\n]*)*+")
_JSON_START = re.compile(r'\{\s*["\'}]|\[\s*(?:[\[\]{"\d/]|(?:null|NaN|true|false)\s*[,\]]|$)|\{\s*$')
_MARKDOWN_FENCE = re.compile(r"(\s*+)```\w*(\n.*\n)```\s*+", re.DOTALL)
_DIALECTS = [type("Spaced", (csv.excel,), {"delimiter": each, "skipinitialspace": True}) for each in ",\t;|"]
_NAME = re.compile(r"[^\W\d][\w -]{0,63}")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


class NoHeaderError(InputError):
    """Its catcher may know a way out."""


class _Object(dict[str, Any]):
    """A JSON object that remembers repeated keys, as BIRD's mini-dev has among its question ids."""

    pairs: list[tuple[str, Any]]


def _keeping_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        fields = _Object(fields)
        fields.pairs = pairs
    return fields


_DECODER = json.JSONDecoder(strict=False)
_REPEATS_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_keeping_repeats)  # too slow for tasks


@dataclass(frozen=True, slots=True)
class Record:
    path: Path
    line: int  # where it starts, from 1; in a parquet file or a sheet, its row
    fields: dict[str, Any]  # as the file spells them
    unit: str = "line"
    item: int = 0  # its place in a JSON array, from 1
    in_cells: bool = False  # of a CSV file or a sheet, whose author does not choose a value's type

    @property
    def where(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"

    def pairs(self) -> list[tuple[str, Any]]:
        """The fields, with the repeated ones where the file was read with `bare`."""
        return self.fields.pairs if isinstance(self.fields, _Object) else list(self.fields.items())

    def by_key(self) -> dict[str, Any]:
        """The fields under names that ignore case, spaces, hyphens and underscores."""
        return {column_key(name): value for name, value in self.fields.items()}

    def get(self, *names: str) -> Any:
        """The first of these fields that is not null, however its name is spelled."""
        fields = self.by_key()
        return next((value for name in names if (value := fields.get(column_key(name))) is not None), None)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")


def read_records(
    path: Path,
    *,
    expect: Collection[str],
    bare: str | None = None,
    is_plain: Callable[[list[str]], bool] | None = None,
    encoding: str = "utf-8",
) -> list[Record]:
    """Recognises the format from the content.

    `expect` names columns of which the file should have at least one. It tells a header from a title above
    it, and a record from an object that only wraps the list of records. With `bare`, a JSON value that is no
    object becomes the field of that name. So does each line, if `is_plain` says that the lines are no table.
    """
    content = _content(path)
    if content.startswith(_PARQUET):
        return _parquet_records(path, content)
    if content.startswith(_WORKBOOKS):
        return _workbook_records(path, content, expect)
    whole = _with_newlines(decode(path, content, encoding))
    text = fenced[1] + fenced[2] if (fenced := _MARKDOWN_FENCE.fullmatch(whole)) else whole
    if _JSON_START.match(text, first := _skip_gap(text, 0)):
        wanted = {column_key(name) for name in (*expect, bare) if name}
        return _unwrapped(list(_json_records(path, text, bare)), wanted)
    # Not `splitlines`, which also cuts at characters that a string literal may hold.
    if bare and is_plain and is_plain(lines := whole.rstrip("\x1a").split("\n")):
        return [
            Record(path, at, {bare: line}) for at, line in enumerate(lines if lines[-1] else lines[:-1], 1)
        ]
    return (
        list(_table_records(path, _csv_rows(path, text.rstrip("\x1a"), expect))) if first < len(text) else []
    )


def read_lines(path: Path) -> list[str]:
    """None at all for a format that is not text."""
    content = _content(path)
    is_text = not content.startswith((_PARQUET, *_WORKBOOKS))
    return _with_newlines(decode(path, content)).rstrip("\x1a").split("\n") if is_text else []


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _content(path: Path) -> bytes:
    """Read once, so that a pipe will do."""
    try:
        with path.open("rb") as opened:
            file = gzip.GzipFile(fileobj=opened) if opened.peek(2).startswith(_GZIP) else opened
            start = file.read(32)
            for mark, kind in _NOT_RECORDS.items():
                if start.startswith(mark):
                    raise InputError(f"{path} is {kind}.")
            if start.startswith(_PARQUET):
                return start + file.read()
            chunks, size = [start], path.stat().st_size
            while size <= MAX_TEXT_BYTES and (chunk := file.read(1 << 22)):
                chunks.append(chunk)
                size = max(size, sum(map(len, chunks)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a readable gzip file: {error}.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for text. Split it, or save it as parquet.")
    return b"".join(chunks)


def _workbook_records(path: Path, content: bytes, expect: Collection[str]) -> list[Record]:
    """Those of the one visible sheet that has a header. Others hold notes."""
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if (sheet.typ, sheet.visible)
            == (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
        }
    except calamine.CalamineError as error:
        raise InputError(
            f"{path}: not a readable workbook: {error}. If it is an archive, unpack it."
        ) from None
    headers = {}
    for name, rows in sheets.items():
        top = ([str(_sheet_cell(cell)) for cell in row] for row in rows[:HEADER_WITHIN_LINES])
        if found := _best_header(((at, None, cells) for at, cells in enumerate(top)), expect):
            headers[name] = found
    if not headers:
        raise NoHeaderError(f"{path}: no sheet has a header {_naming(expect)}")
    if len(headers) > 1:
        names = " and ".join(map(repr, headers))
        raise InputError(
            f"{path}: the sheets {names} each hold such rows. Hide all but one, or save it alone."
        )
    ((name, (start, _, header)),) = headers.items()
    below = (list(map(_sheet_cell, row)) for row in sheets[name][start + 1 :])
    return list(_table_records(path, enumerate([header, *below], start + 1), "row"))


def _sheet_cell(cell: object) -> object:
    """A sheet stores every number as a float. A date becomes text, as it would in JSON."""
    if isinstance(cell, int | float):
        return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else cell
    return _trimmed(_with_newlines(str(cell)))


def _trimmed(cell: str) -> str:
    return cell if "\n" in cell else cell.strip()


def _parquet_records(path: Path, content: bytes) -> list[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = parquet_rows(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{path}: not a readable parquet file: {error}") from None
    return [Record(path, number, row, "row") for number, row in enumerate(rows, 1)]


def parquet_rows(table: Any) -> list[dict[str, Any]]:
    """Those of an Arrow table or batch, with its messages as they were before they were stored."""
    rows: list[dict[str, Any]] = table.to_pylist()
    for column in table.schema:
        if any(mark in str(column.type) for mark in ("arrow.json", "tool_calls")):
            for row in rows:
                row[column.name] = _restored(row[column.name], column.type)
    return rows


def _restored(value: Any, kind: Any, *, in_call: bool = False) -> Any:
    """A struct has the fields of all its rows, so each call gains the others' arguments as nulls."""
    import pyarrow as pa

    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type, in_call=in_call) for item in value]
    if isinstance(value, dict):
        return {
            name: _restored(item, kind.field(name).type, in_call=in_call or name == "tool_calls")
            for name, item in value.items()
            if item is not None or not in_call
        }
    return value


def _json_records(path: Path, text: str, bare: str | None) -> Iterator[Record]:
    """Values one after another or in arrays. Decoding them singly is what gives each its line."""
    position, line, item = 0, 1, 0  # `item` is 0 outside an array
    while (start := _skip_gap(text, position)) < len(text):
        line += text.count("\n", position, start)
        position = start + 1
        if text[start] == ("]" if item else "["):
            item = 0 if item else 1
        elif text[start] != ",":
            fields, position = _decode_fields(path, text, start, line, bare)
            yield Record(path, line, fields, item=item)
            line += text.count("\n", start, position)
            item += bool(item)
    if item:
        raise InputError(f"{path}, line {line}: the array is never closed. Was the file cut short?")


def _decode_fields(
    path: Path, text: str, start: int, line: int, bare: str | None
) -> tuple[dict[str, Any], int]:
    try:
        value, end = (_REPEATS_DECODER if bare else _DECODER).raw_decode(text, start)
    except json.JSONDecodeError as error:
        # An unclosed object is only noticed further down.
        noticed = "" if error.lineno == line else f"line {error.lineno}, "
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} at {noticed}column {error.colno}"
    except RecursionError:
        problem = "nested deeper than the limit of Python's JSON reader"
    except ValueError:
        problem = "a number is longer than Python's limit of 4,300 digits"
    else:
        if isinstance(value, dict):
            return value, end
        if bare:
            return {bare: value}, end
        problem = f"expected an object with named fields, not {text[start:end][:40]!r}"
    raise InputError(f"{path}, line {line}: {problem}.")


def _unwrapped(records: list[Record], wanted: set[str]) -> list[Record]:
    """Opens `{"data": [...]}`."""
    if len(records) != 1 or wanted & records[0].by_key().keys():
        return records
    (wrapper,) = records
    lists = [
        value
        for value in wrapper.fields.values()
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    ]
    if len(lists) != 1:
        return records
    return [Record(wrapper.path, number, fields, "item") for number, fields in enumerate(lists[0], 1)]


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _csv_rows(path: Path, text: str, expect: Collection[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = list(io.StringIO(text))
    start, dialect, header = find_header(path, lines, expect)
    yield start + 1, header
    start += 1
    while start < len(lines):
        first, reader = (
            start,
            csv.reader(map(lines.__getitem__, range(start, len(lines))), dialect, strict=True),
        )
        try:
            for cells in reader:
                yield start + 1, list(map(_trimmed, cells))
                start = first + reader.line_num
        except csv.Error as error:
            if (loose := _loosely_quoted(lines[start].rstrip("\n"), dialect)) is None:
                raise InputError(
                    f"{path}, line {start + 1}: a quoted cell does not end properly ({error}). "
                    'Write " inside one as "".'
                ) from None
            yield start + 1, [cell.strip() for cell in loose]
            start += 1


def find_header(path: Path, lines: list[str], expect: Collection[str]) -> tuple[int, Dialect, list[str]]:
    """Its index, dialect and cells."""
    readings = (
        (position, dialect, [cell.strip() for cell in next(csv.reader([line[:100_000]], dialect), [])])
        for position, line in enumerate(lines[:HEADER_WITHIN_LINES])
        for dialect in _DIALECTS
    )
    if (found := _best_header(readings, expect)) is None:
        raise NoHeaderError(
            f"{path}, line 1: not JSON or parquet, and its first {HEADER_WITHIN_LINES} lines hold no CSV or "
            f"TSV header {_naming(expect)}"
        )
    return found


def _best_header(
    readings: Iterable[tuple[int, Form, list[str]]], expect: Collection[str]
) -> tuple[int, Form, list[str]] | None:
    """The first with the most expected names, then the most names."""
    wanted, best, found = set(map(column_key, expect)), (1, 0), None
    for position, form, cells in readings:
        known = wanted.intersection(map(_cell_key, cells))
        score = len(known), len(known.union(map(column_key, filter(_NAME.fullmatch, cells))))
        if score > best and not _is_data(cells, known):
            best, found = score, (position, form, cells)
    return found


def _is_data(cells: list[str], known: set[str]) -> bool:
    """A `0` or an `A` is as likely a value as a name. Only pandas' header `0,1,2` leaves no doubt."""
    filled = list(filter(None, cells))
    if any(len(name) > 1 and not _NUMBER.fullmatch(name) for name in known):
        return False
    is_counting = filled == list(map(str, range(len(filled))))
    return not is_counting and any(_NUMBER.fullmatch(cell) or cell.endswith(("?", ".")) for cell in filled)


def _naming(expect: Collection[str]) -> str:
    return f"naming one of the columns {', '.join(dict.fromkeys(expect))}. If it has no header, add one."


def _loosely_quoted(line: str, dialect: Dialect) -> list[str] | None:
    """Two breaches of the quoting rules are harmless: padding after a quote, and TSV that quotes nothing."""
    delimiter, quoted = dialect.delimiter, r'"(?:[^"]|"")*+"'
    cell = rf' *(?:{quoted} *|[^"{delimiter}][^{delimiter}]*+|)'
    if re.fullmatch(rf"(?:(?>{cell})[{delimiter}])*+{cell}", line):
        return next(csv.reader([line], dialect))
    return line.split("\t") if delimiter == "\t" and line.count('"') % 2 == 0 else None


def _table_records(path: Path, rows: Rows, unit: str = "line") -> Iterator[Record]:
    """The first row is the header. Blank rows and repeats of the header are passed over."""
    line, header = next(rows)
    keys = [column_key(name) for name in header if name]
    uses = Counter(keys)
    if repeated := next((name for name in header if name and uses[column_key(name)] > 1), None):
        raise InputError(f"{path}, {unit} {line}: two columns are named {repeated!r}. Rename one.")
    width = max(position for position, name in enumerate(header, 1) if name)
    for line, cells in rows:
        filled = [cell for cell in cells if cell != ""]
        if not filled or (len(filled) == len(keys) and [_cell_key(str(cell)) for cell in filled] == keys):
            continue
        # A sheet has no separator that could have split a cell, so what stands there is a note.
        if unit == "line" and any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                "Put double quotes around a cell that holds the separator."
            )
        fields = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        if any(cell != "" for cell in fields.values()) or unit == "line":
            yield Record(path, line, fields, unit, in_cells=True)


def _cell_key(cell: str) -> str:
    """A long cell is no name, and would fill `column_key`'s cache."""
    return column_key(cell) if len(cell) < 64 else cell
