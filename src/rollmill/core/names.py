"""The names of fields in people's files, which are found however they are spelled."""

import functools
import re
from typing import Any


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Equal for `db_id`, `DB ID` and `dbId`."""
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key has two values")
    return found


class Fields(dict[str, Any]):
    """Keeps its names as written, and finds `Answer` as `answer` unless that could mean two of them."""

    __slots__ = ()

    def _spelled(self, name: Any) -> Any:
        if super().__contains__(name) or not isinstance(name, str):
            return name
        alike = [own for own in self if column_key(str(own)) == column_key(name)]
        return alike[0] if len(alike) == 1 else name

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._spelled(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._spelled(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._spelled(name), default)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(self._spelled(name), *default)
