"""A task file's own names for our fields."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError, InputError, suggest
from rollmill.core.text import EncodingError
from rollmill.tasks.files import NoHeaderError, Record, column_key, read_records
from rollmill.tasks.rows import ID_COLUMNS, Row, printed

Synonyms = Sequence[tuple[str, ...]]  # each field's names, ours first

QUESTION_COLUMNS = ("question", "issue", "problem_statement")
_COMMON = (ID_COLUMNS, ("family",), ("difficulty",), ("environment",), ("split",))
_ADVICE = (
    "If the file has names of its own, map ours to them with `fields` in its entry under `data`, "
    "as in `fields: {question: Text}`. Dots reach nested ones."
)
_ENCODING_ADVICE = (
    "If it is listed under `data` and was saved in another encoding, you can name that there instead, "
    "as in `encoding: cp1250`."
)
_ABSENT = object()


def task_records(source: DataSource, synonyms: Synonyms = (), inputs: Sequence[str] = ()) -> list[Record]:
    """The file's rows, with `source.fields` applied. With no `synonyms`, those may have any names."""
    if source.path.is_fifo():  # several jobs read it
        raise InputError(f"{source.path} is a pipe, which can be read only once. Save it as a file.")
    known = [*(synonyms or [(ours,) for ours in source.fields]), *_COMMON]
    meanings = {column_key(name): names for names in known for name in names}
    _check_our_names(source, meanings)
    theirs = [name for path in source.fields.values() for name in (path, path.partition(".")[0])]
    try:
        expect = (*(inputs or QUESTION_COLUMNS), *theirs)
        records = read_records(source.path, expect=expect, encoding=source.encoding)
    except EncodingError as error:
        raise InputError(f"{error} {_ENCODING_ADVICE}") from None
    except NoHeaderError as error:
        raise InputError(f"{error} {_ADVICE}") from None
    if not records:
        raise InputError(f"{source.path} holds no tasks.")
    return _renamed(records, source.fields, meanings, as_text=bool(synonyms)) if source.fields else records


@contextmanager
def suggesting_fields(row: Row, needed: Synonyms) -> Iterator[None]:
    """Adds the way out to a complaint about a row that lacks one of the `needed` fields."""
    try:
        yield
    except InputError as error:
        if all(row.record.get(*names) is not None for names in needed):
            raise
        raise InputError(f"{error} {_ADVICE}") from None


def _check_our_names(source: DataSource, meanings: Mapping[str, tuple[str, ...]]) -> None:
    mapped: dict[tuple[str, ...], str] = {}
    for ours in source.fields:
        if (meaning := meanings.get(column_key(ours))) is None:
            raise ConfigError(
                f"data: `fields` of {source.path} maps '{ours}', which is no field of a task. "
                f"{suggest(ours, {names[0] for names in meanings.values()})} "
                "Our name goes first, then the file's."
            )
        if (other := mapped.setdefault(meaning, ours)) != ours:
            raise ConfigError(f"data: `fields` of {source.path} maps one field as '{other}' and as '{ours}'.")


def _renamed(
    records: Sequence[Record],
    names: Mapping[str, str],
    meanings: Mapping[str, tuple[str, ...]],
    *,
    as_text: bool,
) -> list[Record]:
    """A mapped field hides all of its other names, so that none of them stands in for it."""
    hidden = {column_key(name) for ours in names for name in meanings[column_key(ours)]}
    rows = [{k: v for k, v in record.fields.items() if column_key(k) not in hidden} for record in records]
    for ours, theirs in names.items():
        values = [_at(record.fields, theirs) for record in records]
        if all(value is _ABSENT for value in values):
            raise records[0].error(
                f"`fields` takes `{ours}` from {theirs!r}, which no row has. "
                f"This one has: {', '.join(_paths(records[0].fields)) or 'nothing'!a:.300}."
            )
        for record, row, value in zip(records, rows, values, strict=True):
            if as_text and isinstance(value, dict) and "schema" not in meanings[column_key(ours)]:
                raise record.error(
                    f"`fields` takes `{ours}` from {theirs!r}, which is an object. "
                    f"Name one of its fields: {', '.join(_paths({theirs: value}))!a:.300}."
                )
            row[ours] = None if value is _ABSENT else value
    return [replace(record, fields=row) for record, row in zip(records, rows, strict=True)]


def _at(value: Any, path: str) -> Any:
    """A name that holds dots itself, as in a flattened table, goes before a nested one."""
    if isinstance(value, str):  # a table's cell may hold a printed object
        value = printed(value)
    if isinstance(value, list):
        value = {str(position): item for position, item in enumerate(value)}
    if not isinstance(value, dict):
        return _ABSENT
    fields = {column_key(str(name)): item for name, item in value.items()}
    first, dot, rest = path.partition(".")
    found = value.get(path, fields.get(column_key(path), _ABSENT))
    return _at(value.get(first, fields.get(column_key(first))), rest) if found is _ABSENT and dot else found


def _paths(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        yield from (f"{name}.{inner}" for inner in value) if isinstance(value, dict) and value else [name]
