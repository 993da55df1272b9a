"""What a row of a task file says: its fields, under the names that benchmarks and people give them.

A source's `fields` maps a file's own names to ours, and a file of corrections replaces targets.
"""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError, InputError, suggest
from rollmill.core.names import column_key
from rollmill.core.text import EncodingError
from rollmill.tasks.files import NoHeaderError, Record, read_records

ID_COLUMNS = ("task_id", "instance_id")

_ENCODER = msgspec.json.Encoder(
    enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
)
_OBJECTS = re.compile(r"\s*\[\s*\{")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row:
    """Blank and null fields count as absent. A field of the wrong type is an error that names its line."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._fields = record.by_key()

    def text(self, *names: str) -> str | None:
        """Exactly as written."""
        name, value = self.first(names)
        if isinstance(value, float) and value.is_integer():  # pandas stores ids with gaps as floats
            value = int(value)
        if isinstance(value, list | dict | bytes | bool):
            raise self.record.error(f"`{name}` should be text, not {value!r:.60}.")
        return None if value is None else self.checked(name, str(value))

    def name(self, *names: str) -> str | None:
        """An id, label or path."""
        if (value := self.text(*names)) is None:
            return None
        if "\0" in value:
            raise self.record.error(f"`{names[0]}` holds a NUL character.")
        return value.strip()

    def required(self, *names: str) -> str:
        if (value := self.text(*names)) is None:
            raise self.record.error(self.absence(names))
        return value

    def texts(self, name: str, *, separators: str = "\n") -> list[str]:
        """A list, or one as JSON or Python prints it, or plain text split at `separators`."""
        _, value = self.first((name,))
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = printed(value.strip())
        elif isinstance(value, str):
            value = [part.strip() for part in re.split(f"[{separators}]", value) if part.strip()]
        if value is None:
            return []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.record.error(f'`{name}` should be a list of texts, as in ["a", "b"].')
        return [self.checked(name, item) for item in value]

    def labels(self) -> dict[str, Any]:
        """The fields that any task may have."""
        return {
            "task_id": self.name(*ID_COLUMNS),
            **{name: self.name(name) for name in ("family", "difficulty")},
        }

    def places(self, written: str) -> list[Path]:
        """Where a path in this row may point: from the working directory, or from the row's file."""
        spellings = dict.fromkeys([written, written.replace("\\", "/")])
        paths = [Path(os.path.expanduser(spelling)) for spelling in spellings]  # noqa: PTH111, never raises
        return [folder / path for path in paths for folder in (Path(), self.record.path.parent)]

    def parted(self, inputs: Sequence[str]) -> dict[str, Any]:
        """A task's fields, with those that `inputs` names apart from all the others."""
        target, shown = dict(self.record.fields), {}
        spellings = {column_key(name): name for name in target}
        for name in inputs:
            spelled = name if name in target else spellings.get(column_key(name))
            if spelled is None or target.get(spelled) is None:
                raise self.record.error(self.absence((name,)))
            cell = target.pop(spelled)
            shown[name] = (self.record.in_cells and conversation_in(cell)) or cell
        if all(map(is_blank, shown.values())):
            raise self.record.error(f"`{inputs[0]}` holds no text.")
        try:
            inputs_json, target_json = (_ENCODER.encode(part).decode() for part in (shown, target))
        except (TypeError, ValueError, RecursionError) as error:
            raise self.record.error(f"a field cannot be stored as JSON: {error}.") from None
        question = _question(shown.get("question", shown[inputs[0]]))
        return self.labels() | {"question": question, "inputs_json": inputs_json, "target_json": target_json}

    def at(self, path: str) -> Any:
        """Dots reach into objects and lists."""
        return None if (value := _at(self.record.fields, path)) is _ABSENT else value

    def filled(self, *names: str) -> bool:
        return self.first(names)[1] is not None

    def first(self, names: tuple[str, ...]) -> tuple[str, Any]:
        for name in names:
            value = self._fields.get(column_key(name))
            if value is not None and not is_blank(value):
                return name, value
        return names[0], None

    def checked(self, name: str, value: str) -> str:
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise self.record.error(f"`{name}` holds {half[0]!a}, which is half of a character.")
        return value

    def absence(self, names: tuple[str, ...]) -> str:
        if present := next((name for name in names if column_key(name) in self._fields), None):
            return f"`{present}` holds no text."
        wanted = " or ".join(f"`{name}`" for name in names)
        return f"no {wanted}. The row has: {', '.join(self.record.fields) or 'nothing'!a:.200}."


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value  # pandas writes a missing cell as NaN


def printed(text: str) -> Any:
    """The value that JSON or Python prints as `text`, else the text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def conversation_in(value: Any) -> list[Any] | None:
    """The messages, if this is a list of them or a text that prints one."""
    if isinstance(value, str) and _OBJECTS.match(value):
        value = printed(value.strip())
    return value if isinstance(value, list) and any(map(_is_message, value)) else None


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and bool(value.keys() & {"content", "tool_calls"})


def _question(value: Any) -> str:
    """Of a conversation, what the user said last."""
    turns = filter(_is_message, conversation_in(value) or ())
    said = next((each.get("content") for each in reversed(list(turns)) if each["role"] == "user"), value)
    if said is not value and isinstance(said, list):
        return "\n".join(str(part.get("text") or "") for part in said if isinstance(part, dict))
    return str(said)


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
    try:
        expect = (*(inputs or QUESTION_COLUMNS), *columns_of(source.fields))
        records = read_records(source.path, expect=expect, encoding=source.encoding)
    except EncodingError as error:
        raise InputError(f"{error} {_ENCODING_ADVICE}") from None
    except NoHeaderError as error:
        raise InputError(f"{error} {_ADVICE}") from None
    if not records:
        raise InputError(f"{source.path} holds no tasks.")
    records = _with_own_ids(records)
    return renamed(records, source.fields, meanings, as_text=bool(synonyms)) if source.fields else records


def _with_own_ids(records: list[Record]) -> list[Record]:
    """In rollmill's exports, the rows that come from one task share its id. The repeats are numbered."""
    if not records[0].fields.keys() >= {"task_id", "family", "stage"}:
        return records
    uses, numbered = Counter[str](), []
    for record in records:
        uses[name := str(record.fields.get("task_id") or "")] += 1
        own = {"task_id": f"{name}#{uses[name]}"} if name and uses[name] > 1 else {}
        numbered.append(replace(record, fields=record.fields | own))
    return numbered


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


def columns_of(names: Mapping[str, str]) -> list[str]:
    """Those that a table's header may have for these `fields`."""
    return [name for path in names.values() for name in (path, path.partition(".")[0])]


def renamed(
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


_MAY_BE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def typed_like(row: Row, examples: Mapping[str, Any]) -> Row:
    """A table's cells as values of the types of the `examples`, which are named by `column_key`."""

    def typed(name: str, cell: Any) -> Any:
        if (example := examples.get(column_key(name))) is None or is_blank(cell):
            return cell
        if isinstance(example, str):
            return str(cell)
        if type(example) is int and isinstance(cell, str) and _MAY_BE_THOUSANDS.fullmatch(cell):
            raise row.record.error(
                f"`{name}` is {cell}, whose point could mark thousands. Remove it, or write {cell}0."
            )
        value = _cell_value(cell) if isinstance(cell, str) else cell
        if isinstance(example, bool) and value in (0, 1):
            return bool(value)
        if type(example) in (int, float) and type(value) in (int, float):
            return type(example)(value) if value % 1 == 0 else value
        if type(value) is not type(example):
            raise row.record.error(
                f"`{name}` is {cell!r:.60}, which is not of the same type as {example!r:.60}. "
                "To change a target's type, give the corrections as JSONL."
            )
        return value

    record = row.record
    return (
        Row(replace(record, fields={k: typed(k, v) for k, v in record.fields.items()}))
        if record.in_cells
        else row
    )


def _cell_value(cell: str) -> Any:
    return printed(cell.lower() if cell.lower() in ("true", "false") else cell)
