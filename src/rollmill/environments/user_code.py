"""A user's code: loading it, timing it, and saying where it failed.

Each source file is read once, so that the code which runs is the code which a key was made of. A fault
becomes an error that names the task, the file and the line, and never a zero.
"""

import ast
import base64
import faulthandler
import hashlib
import inspect
import itertools
import mmap
import os
import re
import sys
import sysconfig
import time
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from rollmill.core.errors import RollmillError, UserCodeError
from rollmill.core.ids import digest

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

    def mentions(self, member: str) -> bool:
        """Whether a class in it may have a member of this name."""
        pickled = (
            base64.b64decode(self.place.removeprefix(PICKLED)) if self.place.startswith(PICKLED) else b""
        )
        in_source = re.compile(rf"\.{member}\b|\b{member} *[:=(]".encode())
        return member.encode() in pickled or any(map(in_source.search, self.sources.values()))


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


Frame = tuple[str, object]  # a file and a line

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# Code without a file, ours, and Python's own.
_NOT_THEIRS = re.compile(
    f"<frozen |<string>|{re.escape(PACKAGE)}|{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages)"
)
_LONGEST_LIMIT_S, _GRACE_S = 1e6, 0.05
_NOTE_BYTES = 4096


class Watchdog:
    """Ends the process when a call outlasts `limit_s`, even one that never lets go of the interpreter.

    The file `notes` then holds the call that was running, and from `_NOTE_BYTES` on its stack.
    """

    def __init__(self, notes: int, limit_s: float) -> None:
        os.write(notes, bytes(_NOTE_BYTES))
        self._notes, self._note, self._limit_s = notes, mmap.mmap(notes, _NOTE_BYTES), limit_s
        self._ends_at, self._in_a_streak = 0.0, False

    def start(self, call: str, calls: int) -> None:
        limit_s = min(self._limit_s * calls, _LONGEST_LIMIT_S)
        note = f"{call[:1000]}\0{calls}\0".encode(errors="replace")
        self._note[: len(note)] = note
        if not 0 <= self._ends_at - (due := time.monotonic() + limit_s) <= _GRACE_S:
            self._ends_at = due + _GRACE_S
            faulthandler.dump_traceback_later(limit_s + _GRACE_S, file=self._notes, exit=True)

    def stop(self) -> None:
        if not self._in_a_streak or self._ends_at < time.monotonic() + self._limit_s:
            self._ends_at = 0.0
            faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def streak(self) -> Iterator[None]:
        """For calls with nothing slow between them. They share a timer, since each costs a thread."""
        self._in_a_streak = True
        try:
            yield
        finally:
            self._in_a_streak = False
            self.stop()


watchdog: Watchdog | None = None  # set in a worker, whose end harms nothing


def last_words(status: int, notes: bytes, limit_s: float, *, otherwise: str) -> str:
    """Why a worker ended, from what its watchdog left. `otherwise` stands in where no call had begun."""
    call, calls, *_ = f"{notes[:_NOTE_BYTES].decode(errors='replace')}\0".split("\0")
    call, stack = call or otherwise, notes[_NOTE_BYTES:].decode(errors="replace")
    if not stack.startswith("Timeout"):
        return f"{call}: its process ended with status {status}. It may have crashed or run out of memory."
    frames = re.findall(r'File "(.+)", line (\d+) in ', stack.rpartition("Thread 0x")[2])
    # It prints a path's other characters as escapes.
    frames = [(file.encode().decode("unicode_escape", "replace"), line) for file, line in frames]
    return (
        f"{call}{place(frames)}: it had not returned after {limit_s * int(calls):g} s. Raise "
        "`grading.timeout_s` if it is only slow. If an answer can make it hang, bound that work yourself."
    )


class blaming:
    """`owner` is an environment or its class, and `calls` the number of answers that the method handles."""

    def __init__(self, owner: object, method: str, subject: str, *, calls: int = 1) -> None:
        self._kind = kind = owner if isinstance(owner, type) else type(owner)
        self._method, self._call, self._calls = method, f"{kind.__name__}.{method} failed on {subject}", calls

    def __enter__(self) -> None:
        if watchdog and self._calls:
            watchdog.start(self._call, self._calls)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if watchdog and self._calls:
            watchdog.stop()
        if error is None or isinstance(error, RollmillError) or not isinstance(error, Exception | SystemExit):
            return
        code = getattr(inspect.unwrap(getattr(self._kind, self._method)), "__code__", None)
        if not (code and code.co_filename.startswith(PACKAGE)):  # our own fault keeps its traceback
            home = [(code.co_filename, code.co_firstlineno)] if code else []
            raise UserCodeError(f"{self._call}{describe(error, home)}") from error


def describe(error: BaseException, home: Sequence[Frame] = ()) -> str:
    """The error and its place, which is `home` if we raised it about what the user's code returned."""
    frames: list[Frame] = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
    return f"{place(frames[::-1]) or place(home)}: {type(error).__name__}: {error}"


def is_library(file: str) -> bool:
    return bool(_NOT_THEIRS.match(file)) or "-packages/" in file


def place(frames: Sequence[Frame]) -> str:
    """Of frames from the innermost out, the first of the user's own, else where their library was entered."""
    theirs = [frame for frame in frames if not _NOT_THEIRS.match(frame[0])]
    own = [frame for frame in theirs if not is_library(frame[0])] or theirs[-1:]
    return f", at {own[0][0]}, line {own[0][1]}" if own else ""
