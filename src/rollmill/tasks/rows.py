"""The fields of one task row, under every name that benchmarks and people give them."""

import ast
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from rollmill.tasks.files import Record, column_key

ID_COLUMNS = ("task_id", "instance_id")

_ENCODER = msgspec.json.Encoder(
    enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
)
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
            shown[name] = target.pop(spelled)
        if all(map(is_blank, shown.values())):
            raise self.record.error(f"`{inputs[0]}` holds no text.")
        try:
            inputs_json, target_json = (_ENCODER.encode(part).decode() for part in (shown, target))
        except (TypeError, ValueError, RecursionError) as error:
            raise self.record.error(f"a field cannot be stored as JSON: {error}.") from None
        question = str(shown.get("question", shown[inputs[0]]))
        return self.labels() | {"question": question, "inputs_json": inputs_json, "target_json": target_json}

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
