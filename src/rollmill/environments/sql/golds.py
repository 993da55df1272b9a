"""One task's gold queries, where its file gives several in one text."""

import itertools
from collections.abc import Iterable, Iterator

MAX_GOLDS = 255  # every choice of eight columns


def alternatives(text: str) -> Iterable[str]:
    """`a; b` is either query. `{x, y}` is any choice of those columns, and `{}` repeats the last choice."""
    if "{" not in text and ";" not in text.rstrip("; \t\r\n"):
        return [text]
    statements = list(_statements(text))
    if len(statements) < 2 and all(len(pieces) == 1 for pieces in statements):
        return [text]
    return itertools.chain.from_iterable(map(_choices, statements))


def _statements(text: str) -> Iterator[list[str | list[str]]]:
    """Each as pieces of text and, for each pair of braces, the list of its columns."""
    from rollmill.environments.sql.syntax import marks

    pieces: list[str | list[str]] = []
    columns: list[str] | None = None
    start, depth, is_blank = 0, 0, True
    for mark, at in [*marks(text), (";", len(text))]:
        depth += (mark == "(") - (mark == ")")
        if mark == "{" and columns is None:
            pieces.append(text[start:at])
            columns, start, depth = [], at + 1, 0
        elif columns is not None and depth == 0 and mark in (",", "}"):
            columns += filter(None, [text[start:at].strip()])
            start = at + 1
            if mark == "}":
                pieces.append(columns)
                columns = None
        elif mark == ";":
            if columns is not None:  # never closed, which SQLite will report
                yield [text]
                return
            if not is_blank:
                yield [*pieces, text[start:at]]
            pieces, start = [], at + 1
        is_blank = mark == ";"


def _choices(pieces: list[str | list[str]]) -> Iterator[str]:
    lists = [piece for piece in pieces if isinstance(piece, list) and piece]
    for chosen in itertools.product(*map(_subsets, lists)):
        remaining, latest, parts = iter(chosen), "{}", []
        for piece in pieces:
            if isinstance(piece, list) and piece:
                latest = next(remaining)
            parts.append(piece if isinstance(piece, str) else latest)
        yield "".join(parts).strip()


def _subsets(columns: list[str]) -> list[str]:
    """The fullest first, as that query is the one that is shown and taught."""
    sizes = range(len(columns), 0, -1)
    subsets = (", ".join(subset) for size in sizes for subset in itertools.combinations(columns, size))
    return list(itertools.islice(subsets, MAX_GOLDS + 1))  # enough to be refused
