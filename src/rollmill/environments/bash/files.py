"""A repository in memory, and reading one from a folder that nothing in can be trusted."""

import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

# The modes that git records.
REGULAR, EXECUTABLE, LINK, FOLDER = 0o100644, 0o100755, 0o120000, 0o040000

MAX_PATH_BYTES = 2000
CACHES = frozenset(
    {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox", ".nox", ".coverage"}
)


class File(NamedTuple):
    mode: int
    content: bytes  # of a link, its target


Files = dict[str, File]  # by relative path; a folder is listed only where it is empty


class Entry(NamedTuple):
    """A file that has been found but not yet read."""

    name: str
    path: Path
    mode: int
    size: int

    def read(self) -> File:
        if self.mode == LINK:
            return File(LINK, os.readlink(os.fsencode(self.path)))  # noqa: PTH115
        return File(self.mode, b"" if self.mode == FOLDER else self.path.read_bytes())


def is_incidental(name: str) -> bool:
    """Whether a path belongs to git or to a tool's cache, and so to no repository's content."""
    parts = name.split("/")
    return any(part in CACHES or part.lower() == ".git" for part in parts) or name.endswith(".pyc")


def walk(root: Path, *, unlock: bool = False, without: Collection[str] = ()) -> Iterator[Entry]:
    """Follows no link and passes over pipes, sockets and devices.

    `unlock` gives back the read permissions that a command took away.
    """
    folders = [""]
    while folders:
        folder = folders.pop()
        if unlock:
            (root / folder).chmod(0o755)
        children = list(os.scandir(root / folder))
        if folder and not children:
            yield Entry(folder.rstrip("/"), root / folder, FOLDER, 0)
        for child in children:
            name, path = folder + child.name, Path(child.path)
            if is_incidental(child.name) or name in without or len(os.fsencode(name)) > MAX_PATH_BYTES:
                continue
            status = child.stat(follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                folders.append(f"{name}/")
            elif stat.S_ISLNK(status.st_mode) and child.name.lower() != ".gitmodules":  # git refuses it
                yield Entry(name, path, LINK, status.st_size)
            elif stat.S_ISREG(status.st_mode):
                if unlock and not status.st_mode & stat.S_IRUSR:
                    path.chmod(status.st_mode | stat.S_IRUSR)
                yield Entry(name, path, EXECUTABLE if status.st_mode & 0o100 else REGULAR, status.st_size)


def parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]


def overlay(under: Files, over: Files) -> Files:
    """Both trees in one. `over` also wins where one has a file and the other a folder."""
    folders = {parent for name in over for parent in parents(name)}
    kept = {
        name: file
        for name, file in under.items()
        if name not in folders and not any(p in over and over[p].mode != FOLDER for p in parents(name))
    }
    return kept | over
