"""Things by name, each made when it is first asked for and closed with the rest."""

from typing import Generic, Protocol, Self, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_Made = TypeVar("_Made", bound=_Closable)


class OnDemand(Generic[_Made]):
    def __init__(self) -> None:
        self._made: dict[str, _Made] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._made:
            self._made.popitem()[1].close()

    def __getitem__(self, name: str) -> _Made:
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def _make(self, name: str) -> _Made:
        raise NotImplementedError
