"""A user's source files, each read once, so that the code which runs is the code which a key was made of."""

import ast
import hashlib
import itertools
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from rollmill.core.ids import digest
from rollmill.environments.blame import is_library

Sources = dict[Path, bytes]

PICKLED = "pickled:"  # starts the place of a class that has no file

_read: Sources = {}
_loaded: set[str] = set()  # the modules that were made of those


@dataclass(frozen=True)
class LoadedCode:
    """What a user's environment was made of."""

    place: str
    options: Mapping[str, Any]
    sources: Sources
    roots: Sequence[Path]  # where its modules are

    @property
    def digest(self) -> str:
        return digest([hashlib.sha256(source).hexdigest()[:32] for source in self.sources.values()])


def class_files(kind: type) -> list[Path]:
    kinds = [each for each in kind.__mro__ if each.__module__.split(".")[0] not in ("rollmill", "__main__")]
    files = [getattr(sys.modules.get(each.__module__), "__file__", None) for each in kinds]
    # A pickled class has no module here, but its methods know their file.
    methods = [f for each in kinds for f in vars(each).values() if isinstance(f, types.FunctionType)]
    files += [method.__code__.co_filename for method in methods]
    return [absolute(file) for file in files if file]


def forget_if_edited() -> None:
    """In a process that outlives an edit, such as a notebook's, the modules are then loaded afresh."""
    if any(not path.is_file() or path.read_bytes() != source for path, source in _read.items()):
        _read.clear()
        while _loaded:
            sys.modules.pop(_loaded.pop(), None)


def read_sources(files: Iterable[Path], roots: Sequence[Path]) -> Sources:
    """The files, and those of the user's modules that they import, even inside a function."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    found: Sources = {}
    waiting = [absolute(file) for file in files]
    while waiting:
        if (file := waiting.pop()) in found or file.suffix != ".py" or not file.is_file():
            continue
        found[file] = _read.setdefault(file, file.read_bytes())
        if not is_library(str(file)):
            with suppress(SyntaxError, ValueError):  # reported when it is imported
                waiting += imported(ast.parse(found[file]), file, roots)
    return dict(sorted(found.items()))


def imported(code: ast.AST, file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Every file that the import statements in this part of `file` could mean."""
    for node in ast.walk(code):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                yield from files_of(f"{package}.{alias.name}", file.parents[level - 1 : level] or roots)


def files_of(module: str, roots: Sequence[Path]) -> Iterator[Path]:
    parts = module.strip(".").split(".")
    for root, end in itertools.product(roots if parts[0] != "rollmill" else (), range(len(parts))):
        path = absolute(root.joinpath(*parts[: end + 1]))
        yield from (Path(f"{path}.py"), path / "__init__.py")


def absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100, unlike `resolve` it keeps links, as imports do


class _Loader(SourceFileLoader):
    """The file may have been edited since it was read, and cached bytecode misses a quick edit."""

    def get_code(self, fullname: str) -> types.CodeType:
        _loaded.add(fullname)
        return compile(_read[absolute(self.path)], self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = None if target else PathFinder.find_spec(name, path)  # a reload asks for the edited file
        if not (spec and spec.origin and absolute(spec.origin) in _read) or is_library(spec.origin):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec
