"""Rows of a CSV or TSV file, below whatever a spreadsheet put above the header."""

import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from rollmill.core.errors import InputError

DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 50
MAX_CELL_CHARACTERS = 1 << 26


class NoHeaderError(InputError):
    """Its catcher may know a way out."""


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Equal for `db_id`, `DB ID` and `dbId`."""
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def delimited_rows(path: Path, text: str, expect: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = list(io.StringIO(text.rstrip("\x1a")))
    start, delimiter, header = _find_header(path, lines, expect)
    keys = [column_key(name) for name in header if name]
    uses = Counter(keys)
    if repeated := next((name for name in header if name and uses[column_key(name)] > 1), None):
        raise InputError(f"{path}, line {start + 1}: two columns are named {repeated!r}. Rename one.")
    width = max(position for position, name in enumerate(header, 1) if name)
    for line, cells in _rows(path, lines, start + 1, delimiter):
        filled = [cell for cell in cells if cell]
        if not filled or (len(filled) == len(keys) and list(map(_cell_key, filled)) == keys):
            continue
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                f"Put double quotes around a cell that holds {delimiter!r}."
            )
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(path: Path, lines: list[str], expect: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line with the most expected names or, if none are expected, with the most names."""
    wanted, best, found = set(map(column_key, expect)), 0, None
    for position, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for delimiter in DELIMITERS:
            cells = [cell.strip() for cell in next(csv.reader([line[:100_000]], _dialect(delimiter)), [])]
            names = {column_key(cell) for cell in cells if re.fullmatch(r"[^\W\d][\w -]{0,63}", cell)}
            names |= wanted.intersection(map(_cell_key, cells))  # such as `label.text`
            score = len(names) if not wanted or names & wanted else 0
            score += 1000 * len(names & wanted)
            if score > best:
                best, found = score, (position, delimiter, cells)
        if found and len([name for name in found[2] if name]) > 1 and not wanted:
            break
    if found is None:
        naming = f" naming one of the columns {', '.join(dict.fromkeys(expect))}" if wanted else ""
        raise NoHeaderError(
            f"{path}, line 1: not JSON or parquet, and its first {HEADER_WITHIN_LINES} lines hold no CSV or "
            f"TSV header{naming}."
        )
    return found


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    while start < len(lines):
        reader = csv.reader(
            map(lines.__getitem__, range(start, len(lines))), _dialect(delimiter), strict=True
        )
        first = start
        try:
            for cells in reader:
                yield start + 1, [cell if "\n" in cell else cell.strip() for cell in cells]
                start = first + reader.line_num
        except csv.Error as error:
            yield start + 1, _loosely_quoted(path, lines, start, delimiter, error)
            start += 1


def _loosely_quoted(path: Path, lines: list[str], start: int, delimiter: str, error: csv.Error) -> list[str]:
    """Two breaches of the quoting rules are harmless: padding after a quote, and TSV that quotes nothing."""
    quoted = r'"(?:[^"]|"")*+"'
    cell = rf' *(?:{quoted} *|[^"{delimiter}][^{delimiter}]*+|)'
    if re.fullmatch(rf"(?:(?>{cell})[{delimiter}])*+{cell}", line := lines[start].rstrip("\n")):
        return [cell.strip() for cell in next(csv.reader([line], _dialect(delimiter)))]
    if delimiter == "\t" and line.count('"') % 2 == 0:
        return [cell.strip() for cell in line.split("\t")]
    raise InputError(
        f'{path}, line {start + 1}: a quoted cell does not end properly ({error}). Write " inside one as "".'
    ) from None


@functools.cache
def _dialect(separator: str) -> type[csv.Dialect]:
    class Spaced(csv.excel):
        delimiter = separator
        skipinitialspace = True

    return Spaced


def _cell_key(cell: str) -> str:
    return column_key(cell) if len(cell) < 64 else cell
