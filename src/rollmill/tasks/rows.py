"""The fields of one task row, under every name that benchmarks and people give them."""

import ast
import json
import re
import shlex
from typing import Any

from rollmill.core.errors import suggest
from rollmill.tasks.delimited import column_key
from rollmill.tasks.files import Record

ENVIRONMENTS = ("sql", "bash")
QUESTION_COLUMNS = ("question", "issue", "problem_statement")
DATABASE_COLUMNS = ("db_id", "database", "db")
GOLD_COLUMNS = ("sql", "gold_sql", "query")
ID_COLUMNS = ("task_id", "instance_id")

_GOLD_KEYS = [column_key(name) for name in GOLD_COLUMNS]
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row:
    """Blank and null fields count as absent. A field of the wrong type is an error that names its line."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._fields = record.by_key()

    def text(self, *names: str) -> str | None:
        """Exactly as written."""
        name, value = self._first(names)
        if isinstance(value, float) and value.is_integer():  # pandas stores ids with gaps as floats
            value = int(value)
        if isinstance(value, list | dict | bytes | bool):
            raise self.record.error(f"`{name}` should be text, not {value!r:.60}.")
        return None if value is None else self._checked(name, str(value))

    def name(self, *names: str) -> str | None:
        """An id, label or path."""
        if (value := self.text(*names)) is None:
            return None
        if "\0" in value:
            raise self.record.error(f"`{names[0]}` holds a NUL character.")
        return value.strip()

    def required(self, *names: str) -> str:
        if (value := self.text(*names)) is None:
            raise self.record.error(self._absence(names))
        return value

    def texts(self, name: str, *, separators: str = "\n") -> list[str]:
        """A list, or one as JSON or Python prints it, or plain text split at `separators`."""
        _, value = self._first((name,))
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = printed(value.strip())
        elif isinstance(value, str):
            value = [part.strip() for part in re.split(f"[{separators}]", value) if part.strip()]
        if value is None:
            return []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.record.error(f'`{name}` should be a list of texts, as in ["a", "b"].')
        return [self._checked(name, item) for item in value]

    def environment(self) -> str:
        if (named := self.name("environment")) is None:
            is_issue = not self._filled(*GOLD_COLUMNS) and self._filled("repo", "issue", "problem_statement")
            return "bash" if is_issue else "sql"
        if named.lower() not in ENVIRONMENTS:
            raise self.record.error(f"unknown environment {named!r}. {suggest(named, ENVIRONMENTS)}")
        return named.lower()

    def gold_sql(self) -> str | None:
        """None where the column is there but blank."""
        found = [
            (_GOLD_KEYS.index(key), name, value)
            for name, value in self.record.fields.items()
            if (key := column_key(name)) in _GOLD_KEYS and not _is_parse_tree(value)
        ]
        if not found:
            raise self.record.error(self._absence(GOLD_COLUMNS))
        for _, name, value in sorted(found):
            if not _is_blank(value):
                if not isinstance(value, str):
                    raise self.record.error(f"`{name}` should be the text of a query, not {value!r:.60}.")
                return self._checked(name, value)
        return None

    def schema(self) -> str:
        """A supplied schema text as it is, or an object as Python prints it."""
        name, value = self._first(("schema_sequence", "schema"))
        return self._checked(name, str(value)) if value else ""

    def test_command(self) -> str | None:
        if isinstance(self._first(("test_command",))[1], list):
            return shlex.join(self.texts("test_command")) or None
        return self.text("test_command")

    def _filled(self, *names: str) -> bool:
        return self._first(names)[1] is not None

    def _first(self, names: tuple[str, ...]) -> tuple[str, Any]:
        for name in names:
            value = self._fields.get(column_key(name))
            if value is not None and not _is_blank(value):
                return name, value
        return names[0], None

    def _checked(self, name: str, value: str) -> str:
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise self.record.error(f"`{name}` holds {half[0]!a}, which is half of a character.")
        return value

    def _absence(self, names: tuple[str, ...]) -> str:
        if present := next((name for name in names if column_key(name) in self._fields), None):
            return f"`{present}` holds no text."
        wanted = " or ".join(f"`{name}`" for name in names)
        return f"no {wanted}. The row has: {', '.join(self.record.fields) or 'nothing'!a:.200}."


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value  # pandas writes a missing cell as NaN


def _is_parse_tree(value: Any) -> bool:
    """Spider's `sql` field, also once it has been printed into a CSV cell."""
    return isinstance(value, dict) or (isinstance(value, str) and value.startswith("{"))


def printed(text: str) -> Any:
    """The value that JSON or Python prints as `text`, else the text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text
