"""The example values of each task: a column's distinct values, ranked for each question by BM25.

A database is scanned once for all the questions that the row cache lacks. Prompts hold the result, so the
arithmetic and the order among ties must not drift.
"""

import math
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollmill.core.ids import digest
from rollmill.core.progress import Progress
from rollmill.core.resources import requested_mb
from rollmill.environments.sql.dialects import is_server
from rollmill.environments.sql.dialects.typed import Browsed, TypedConnection
from rollmill.environments.sql.schema.credentials import credential_columns
from rollmill.environments.sql.schema.structure import Column, Table, browsing, quoted, skipping_unusable
from rollmill.environments.sql.schema.words import search_terms, words
from rollmill.environments.sql.task import SqlTask
from rollmill.store.cache import RowCache

SEARCH_VERSION = 3  # raise it when the same database and question could give other values
MIN_THREADED_BYTES = 10_000_000
THREAD_MB = 1000  # what the search of one column may take

Value = str | int | float


class Found(NamedTuple):
    """What a scan found, by `column_id`. A column without values is left out."""

    values: dict[str, tuple[Value, ...]]
    with_null: frozenset[str] = frozenset()


# For the path, tables and tasks of one database: what holds for all of them, and each one's own matches.
Search = Callable[[str, Sequence[Table], Sequence[SqlTask], Progress], tuple[Found, list[Found]]]


def column_id(table: Table, column: Column) -> str:
    return f"{table.name}\0{column.name}"


def terms_of(task: SqlTask) -> frozenset[str]:
    return search_terms(f"{task.question}\n{task.evidence}")


@contextmanager
def value_search(
    tasks: Sequence[SqlTask], count: int, *, nulls: bool, cache: Path | None, jobs: int
) -> Iterator[Search]:
    """The cache serves only audited tasks, as its keys hold the digest of their database."""

    def key(task: SqlTask, *, shared: bool = False) -> str:
        subject = nulls if shared else (task.question, task.evidence)
        return digest(SEARCH_VERSION, task.content_digest, count, subject)

    by_database = {task.content_digest: task for task in tasks}
    row_cache = RowCache(cache, "schemas", "values", Found) if cache and None not in by_database else None
    wanted = {*map(key, tasks), *(key(task, shared=True) for task in by_database.values())}
    stored = row_cache.get(wanted) if row_cache else {}

    def search(
        path: str, tables: Sequence[Table], own: Sequence[SqlTask], progress: Progress
    ) -> tuple[Found, list[Found]]:
        keys = [key(own[0], shared=True), *map(key, own)]
        missing = {each: task for each, task in zip(keys[1:], own, strict=True) if each not in stored}
        fresh: dict[str, Found] = {}
        if missing or keys[0] not in stored:
            scanned = _scan(path, tables, list(map(terms_of, missing.values())), count, nulls, jobs, progress)
            fresh = dict(zip([keys[0], *missing], scanned, strict=True))
        else:
            progress.advance(sum(len(table.columns) for table in tables))
        if row_cache:
            for each, found in fresh.items():
                row_cache.put(each, found)
        shared, *matches = (fresh[each] if each in fresh else stored[each] for each in keys)
        return shared, matches

    with row_cache or nullcontext():
        yield search


def _scan(
    path: str,
    tables: Sequence[Table],
    questions: Sequence[frozenset[str]],
    count: int,
    nulls: bool,
    jobs: int,
    progress: Progress,
) -> list[Found]:
    """What all questions share, then each one's matches."""
    columns = {column_id(table, column): (table, column) for table in tables for column in table.columns}
    pending, examples, with_null = iter(columns), {}, set()
    with browsing(path) as connection:
        hidden = credential_columns(connection, tables)

    def work() -> None:
        with browsing(path) as connection:
            for name in pending:
                table, column = columns[name]
                shown = 0 if (table.name, column.name) in hidden else count
                examples[name] = find_examples(connection, table, column, questions, shown)
                if nulls and has_null(connection, table, column):
                    with_null.add(name)
                progress.advance()

    threads = _threads_for(path, jobs)
    with ThreadPoolExecutor(threads, "value-search") as pool:
        try:
            for worker in as_completed([pool.submit(work) for _ in range(threads)]):
                worker.result()
        finally:
            list(pending)  # after an error or an interrupt, no thread starts another column
    first = {name: examples[name].first for name in columns if examples[name].first}
    matches: list[dict[str, tuple[Value, ...]]] = [{} for _ in questions]
    for name in columns:
        for position, best in examples[name].matches.items():
            matches[position][name] = best
    return [Found(first, frozenset(with_null)), *map(Found, matches)]


def _threads_for(path: str, jobs: int) -> int:
    """A small database's time goes to Python, where threads only hinder each other."""
    if is_server(path) or Path(path).stat().st_size < MIN_THREADED_BYTES:
        return 1
    return max(1, min(jobs, int(job_mb // THREAD_MB))) if (job_mb := requested_mb()) else jobs


MAX_VALUE_CHARACTERS = 50
MAX_ROWS = 10_000_000
MAX_DISTINCT_VALUES = 1_000_000
UNSEARCHED_ROWS = 10_000  # of a column whose type says that it holds no words
BLOCK_ROWS = 2_000_000  # smaller blocks take less memory, but each one has to skip those before it

_NUMERIC_TYPE = re.compile("INT|REAL|FLOA|DOUB", re.IGNORECASE)
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffd]")
_SMALL_INTEGER = re.compile(r"-?\d{1,18}")
_SEPARATOR = "\x1f"
_IS_SHORT_TEXT = f"typeof(cell) = 'text' AND length(cell) <= {MAX_VALUE_CHARACTERS} AND trim(cell) != ''"


@dataclass(frozen=True, slots=True)
class Examples:
    """One column's values. What a question gets does not depend on the other questions."""

    first: tuple[Value, ...]
    matches: Mapping[int, tuple[Value, ...]]  # by position of the question, best first


def find_examples(
    connection: Browsed,
    table: Table,
    column: Column,
    questions: Sequence[frozenset[str]],
    count: int,
) -> Examples:
    """`questions` holds each one's search terms. A view may cost anything to run, so it gets no values."""
    if count and not table.is_view:
        if isinstance(connection, TypedConnection):
            return _typed_examples(connection, table, column, questions, count)
        with skipping_unusable():
            if not _NUMERIC_TYPE.search(column.type):
                if (texts := _distinct_texts(connection, table, column)) is not None:
                    return Examples(tuple(texts[:count].to_pylist()), best_matches(texts, questions, count))
                if _has_cell(connection, table, column, _IS_SHORT_TEXT):
                    values = _distinct_values(connection, table, column, MAX_DISTINCT_VALUES)
                    texts = pa.array([each if isinstance(each, str) else "" for each in values], pa.string())
                    return Examples(tuple(values[:count]), best_matches(texts, questions, count))
            return Examples(tuple(_distinct_values(connection, table, column, count)), {})
    return Examples((), {})


def _typed_examples(
    connection: TypedConnection, table: Table, column: Column, questions: Sequence[frozenset[str]], count: int
) -> Examples:
    if column.kind == "binary":
        return Examples((), {})
    is_searched = column.kind in ("text", "other")
    rows, most = (MAX_ROWS, MAX_DISTINCT_VALUES) if is_searched else (UNSEARCHED_ROWS, count)
    found = connection.first_values(table, column, rows, MAX_VALUE_CHARACTERS, most)
    texts = [each for each in found if not _UNSHOWABLE.search(each)]
    if is_searched:
        return Examples(tuple(texts[:count]), best_matches(pa.array(texts, pa.string()), questions, count))
    if column.kind not in ("integer", "decimal", "float"):
        return Examples(tuple(texts), {})
    return Examples(tuple(int(each) if _SMALL_INTEGER.fullmatch(each) else float(each) for each in texts), {})


def has_null(connection: Browsed, table: Table, column: Column) -> bool:
    if not table.is_view:
        if isinstance(connection, TypedConnection):
            cells = f"SELECT {column.name} AS cell FROM {table.name} LIMIT {MAX_ROWS}"
            return bool(connection.scan(f"SELECT 1 FROM ({cells}) AS cells WHERE cell IS NULL LIMIT 1"))
        with skipping_unusable():
            return _has_cell(connection, table, column, "cell IS NULL")
    return False


def _has_cell(connection: sqlite3.Connection, table: Table, column: Column, condition: str) -> bool:
    query = f"SELECT 1 FROM {_cells(table, _cell(table, column), MAX_ROWS)} WHERE {condition} LIMIT 1"
    return connection.execute(query).fetchone() is not None


def _cell(table: Table, column: Column) -> str:
    """The table's name keeps a bad column from being a string."""
    return f"{quoted(table.name)}.{quoted(column.name)} COLLATE BINARY"


def _cells(table: Table, cell: str, rows: int, start: int = 0) -> str:
    """In storage order, whichever indexes exist."""
    return f"(SELECT {cell} AS cell FROM {quoted(table.name)} NOT INDEXED LIMIT {rows} OFFSET {start})"


def _distinct_values(connection: sqlite3.Connection, table: Table, column: Column, limit: int) -> list[Value]:
    """Those that fit on a line and can be typed back as they are shown."""
    rows = connection.execute(
        f"SELECT DISTINCT cell FROM {_cells(table, _cell(table, column), MAX_ROWS)} "
        f"WHERE typeof(cell) IN ('integer', 'real') OR {_IS_SHORT_TEXT} LIMIT ?",
        [limit],
    )
    return [cell for (cell,) in rows if not isinstance(cell, str) or not _UNSHOWABLE.search(cell)]


def _distinct_texts(connection: sqlite3.Connection, table: Table, column: Column) -> pa.Array | None:
    """What `_distinct_values` gives, several times faster, or None if the column holds more than text.

    SQLite joins a block of cells into one string and Arrow splits it. That makes no Python object for a row,
    needs no B-tree on disk, and lets other threads run.
    """
    # Numbers sort before text, and blobs after it. A number becomes a separator, and so spoils the count.
    cell = ("CASE WHEN +{0} < '' THEN :separator WHEN +{0} < x'' AND length({0}) <= {1} THEN {0} END").format(
        _cell(table, column), MAX_VALUE_CHARACTERS
    )
    distinct = pa.array([], pa.binary())
    for start in range(0, MAX_ROWS, BLOCK_ROWS):
        block = _cells(table, cell, min(BLOCK_ROWS, MAX_ROWS - start), start)
        query = f"SELECT count(*), count(cell), group_concat(cell, :separator) FROM {block}"
        decode, connection.text_factory = connection.text_factory, bytes
        try:
            rows, joined_count, joined = connection.execute(query, {"separator": _SEPARATOR}).fetchone()
        finally:
            connection.text_factory = decode
        if joined_count:
            cells = pc.split_pattern(pa.array([joined], pa.binary()), _SEPARATOR).values
            del joined
            if len(cells) != joined_count:
                return None
            distinct = pc.unique(pa.chunked_array([distinct, cells]))
            distinct = distinct.filter(pc.match_substring_regex(distinct, "[^ ]"))
        if rows < BLOCK_ROWS or len(distinct) >= MAX_DISTINCT_VALUES:
            break
    texts = _decoded(distinct[:MAX_DISTINCT_VALUES])
    return texts.filter(pc.invert(pc.match_substring_regex(texts, _UNSHOWABLE.pattern)))


def _decoded(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([cell.decode(errors="replace") for cell in cells.to_pylist()], pa.string())


_K1, _B = 1.2, 0.75  # BM25's usual constants
_MARKS_TO_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256))


class _Postings(NamedTuple):
    positions: NDArray[np.int64]  # of the values that hold a term
    weights: NDArray[np.float64]


def best_matches(
    texts: pa.Array, questions: Sequence[frozenset[str]], count: int
) -> dict[int, tuple[str, ...]]:
    """By position of the question, best first. Of equals, the earlier text wins."""
    postings = _term_weights(texts, list(frozenset().union(*questions))) if len(texts) else {}
    known, scores = frozenset(postings), np.zeros(len(texts))
    ranked: dict[frozenset[str], tuple[str, ...]] = {}
    matches = {}
    for position, terms in enumerate(questions):
        if shared := terms & known:
            if shared not in ranked:
                # Sorted, as a sum of floats depends on its order.
                best = _best_positions([postings[term] for term in sorted(shared)], scores, count)
                ranked[shared] = tuple(texts[at].as_py() for at in best)
            matches[position] = ranked[shared]
    return matches


def _best_positions(postings: Sequence[_Postings], scores: NDArray[np.float64], count: int) -> list[int]:
    """`scores` is scratch space, all zero before and after."""
    for positions, weights in postings:
        scores[positions] += weights
    holders = np.concatenate([each.positions for each in postings])
    totals = scores[holders]
    scores[holders] = 0
    best: list[int] = []
    while len(best) < count and (highest := totals.max()):
        best.append(int(holders[totals == highest].min()))
        totals[holders == best[-1]] = 0
    return best


def _term_weights(texts: pa.Array, vocabulary: list[str]) -> dict[str, _Postings]:
    """BM25 weights of the terms that some question uses."""
    found, owners = _words_and_owners(texts)
    terms = pc.index_in(found, pa.array(vocabulary, pa.string())).fill_null(-1).to_numpy().astype(np.int64)
    lengths = np.bincount(owners, minlength=len(texts))
    per_word = _K1 * _B * len(texts) / max(1, len(owners))
    pairs, repeats = np.unique(terms[terms >= 0] * len(texts) + owners[terms >= 0], return_counts=True)
    terms, positions = np.divmod(pairs, len(texts))
    saturation = repeats + _K1 * (1 - _B) + per_word * lengths[positions]
    postings = {}
    for term, start, holders in zip(*np.unique(terms, return_index=True, return_counts=True), strict=True):
        rarity = math.log(1 + (len(texts) - holders + 0.5) / (holders + 0.5))
        own = slice(start, start + holders)
        postings[vocabulary[term]] = _Postings(positions[own], rarity * repeats[own] / saturation[own])
    return postings


def _words_and_owners(texts: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
    """The `words` of all the texts, and the position of the text that each came from."""
    lowered = pc.ascii_lower(texts)
    _, offsets, letters = lowered.buffers()
    plain = pa.py_buffer(letters.to_pybytes().translate(_MARKS_TO_SPACES))
    split = pc.ascii_split_whitespace(
        pa.StringArray.from_buffers(len(texts), offsets, plain, offset=lowered.offset)
    )
    pieces, owners = split.values, pc.list_parent_indices(split)
    is_foreign = pc.invert(pc.string_is_ascii(pieces))
    is_word = pc.and_not(pc.not_equal(pieces, ""), is_foreign)
    # Only Python can split a piece that is not ASCII, so it sees each distinct one once.
    foreign = pieces.filter(is_foreign).dictionary_encode()
    resplit = pa.array(map(words, foreign.dictionary.to_pylist()), pa.list_(pa.string())).take(
        foreign.indices
    )
    foreign_owners = owners.filter(is_foreign).take(pc.list_parent_indices(resplit))
    return (
        pa.concat_arrays([pieces.filter(is_word), resplit.flatten()]),
        pa.concat_arrays([owners.filter(is_word), foreign_owners]).to_numpy(),
    )
