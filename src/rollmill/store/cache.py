"""The row cache: values by content key, shared between jobs, runs and experiments, and its upkeep.

It is divided into namespaces, each a folder of one kind of thing, such as one model's samples.
"""

import os
import re
import subprocess
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar

import msgspec

from rollmill.core.errors import InfrastructureError, InputError
from rollmill.store import segments
from rollmill.store.atomic import PARTIAL_SUFFIX, write_text
from rollmill.store.layout import IMAGE_RECORD
from rollmill.store.locks import is_locked
from rollmill.store.segments import index_of

Value = TypeVar("Value")

FLUSH_EVERY_S, FLUSH_BYTES = 1.0, 8_000_000
LABEL_FILE = "label.txt"
IMAGES = "images"
SIZE_FILE = "size.txt"  # of an image, which has too many files to count again
# Pruning deletes folders, so it goes by name and never touches what else shares the cache's folder.
KINDS = (
    *("samples", "episodes", "replies", "executions", "probes", "schemas", "tests", "grades"),
    *("models", IMAGES),
)
TRAINING_SUFFIX, LOCK_SUFFIX = ".training", ".lock"  # beside the folder that the weights will get
USERS_SUFFIX = ".users"  # beside it too: the results folders that have linked to it, one a line
RECORD_NAME = "training.json"
ABANDONED_AFTER_S = 24 * 3600


class RowCache(Generic[Value]):
    """One namespace, `<cache>/<kind>/<name>`, of values that msgspec can encode. Any thread may use it.

    Inside the `with` block, what was put reaches the disk within a second, so a killed job loses no more.
    """

    def __init__(self, cache: Path, kind: str, name: str, value_type: type[Value]) -> None:
        self.folder = cache / kind / name
        self._decoder = msgspec.msgpack.Decoder(value_type)
        self._index, self._has_looked, self._is_touched = index_of(self.folder.absolute()), False, False
        self._pending: dict[str, bytes] = {}
        self._pending_bytes = 0
        self._written: list[Path] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._failure: InfrastructureError | None = None

    def __enter__(self) -> Self:
        self._closing.clear()
        self._earlier = self._versions()
        self._flusher = threading.Thread(target=self._flush_regularly, daemon=True)
        self._flusher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._flusher.join()
        self.flush()
        with suppress(InfrastructureError):  # without room to merge, the rows are safe where they are
            segments.merge(self.folder, set(self._written))
        self._written.clear()

    def get(self, keys: Collection[str]) -> Mapping[str, Value]:
        """The values among `keys` that were stored before the first call, or put here.

        What others store meanwhile may be missed, since looking at each of their files would cost more than
        it saves. `was_raced` tells whether that mattered.
        """
        if not keys:
            return {}
        with self._lock:
            pending = {key: self._pending[key] for key in keys if key in self._pending}
        try:
            found = pending | self._index.find(keys, look_again=not self._has_looked)
        except OSError as error:
            raise InfrastructureError(f"Cannot read the cache in {self.folder}: {error}.") from error
        self._has_looked = True
        if found and not self._is_touched:
            self._is_touched = True
            with suppress(OSError):
                os.utime(self.folder)  # pruning goes by last use
        return _DecodedOnAccess(found, self._decoder)

    def put(self, key: str, value: Value) -> None:
        """If the key is stored already, the stored value stays."""
        if self._failure:
            raise self._failure
        encoded = msgspec.msgpack.encode(value)
        with self._lock:
            self._pending.setdefault(key, encoded)
            self._pending_bytes += len(encoded)
        if self._pending_bytes > FLUSH_BYTES:
            self.flush()

    def was_raced(self) -> bool:
        """Whether another writer has stored one of the same keys since the `with` block began.

        After it, `get` gives the values that won.
        """
        self.flush()
        self._has_looked = False
        try:
            if not self._written:
                return False
            new = {path for path, _ in self._versions() - self._earlier} - set(self._written)
            theirs = {key for path in new for key in segments.read_keys(path)}
            return bool(theirs) and any(
                not theirs.isdisjoint(segments.read_keys(path)) for path in self._written
            )
        except FileNotFoundError:  # it has just merged its files
            return True

    def _versions(self) -> set[tuple[Path, tuple[int, ...]]]:
        versions = set()
        for path in segments.segments(self.folder):
            with suppress(FileNotFoundError):
                versions.add((path, segments.version_of(path.stat())))
        return versions

    def label(self, text: str) -> None:
        """Tells a person whose rows these are, since a namespace's name is a hash."""
        write_text(self.folder / LABEL_FILE, text)

    def flush(self) -> None:
        with self._lock:
            if self._pending:
                self._written.append(segments.append(self.folder, self._pending))
                self._index.expect(self._written[-1])
                self._pending, self._pending_bytes = {}, 0

    def _flush_regularly(self) -> None:
        while not self._closing.wait(FLUSH_EVERY_S):
            try:
                self.flush()
            except InfrastructureError as failure:
                self._failure = failure
                return


class _DecodedOnAccess(Mapping[str, Value]):
    """Encoded, a shard's token ids take a tenth of the memory."""

    def __init__(self, encoded: dict[str, bytes], decoder: msgspec.msgpack.Decoder[Value]) -> None:
        self._encoded, self._decoder = encoded, decoder

    def __getitem__(self, key: str) -> Value:
        return self._decoder.decode(self._encoded[key])

    def __contains__(self, key: object) -> bool:
        return key in self._encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)


@dataclass(frozen=True)
class Namespace:
    folder: Path
    label: str
    rows: int | None  # None for weights and images
    size: int
    last_used: float

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def is_image(self) -> bool:
        return self.folder.parent.name == IMAGES

    @property
    def is_being_written(self) -> bool:
        return self.rows is None and is_locked(self.folder.with_suffix(LOCK_SUFFIX))

    def why_needed(self, results: Iterable[Path]) -> str | None:
        """Why weights must stay, whatever their age. `results` are searched besides the listed users."""
        if self.rows is not None or self.is_image or self.folder.suffix == TRAINING_SUFFIX:
            return None
        listing = self.folder.with_suffix(USERS_SUFFIX)
        listed = map(os.fsdecode, listing.read_bytes().splitlines()) if listing.exists() else ()
        for user in (*results, *map(Path, listed)):
            if any(self._is_named_by(path) for path in user.glob("models/*/*")):
                return f"{user} links to these weights"
        is_unlisted = not listing.exists() and (self.folder / RECORD_NAME).exists()
        return "an earlier release trained these weights, and noted no links" if is_unlisted else None

    def _is_named_by(self, path: Path) -> bool:
        """A description also names the weights below an adapter, and needs no support for links."""
        if path.is_symlink():
            return path.resolve() == self.folder.resolve()
        return path.suffix == ".json" and os.fsencode(f'/models/{self.folder.name}"') in path.read_bytes()


def note_user(weights: Path, results: Path) -> None:
    """So that pruning a shared cache finds this results folder, wherever it is."""
    with weights.with_suffix(USERS_SUFFIX).open("ab") as listing:
        listing.write(os.fsencode(f"{results.absolute()}\n"))


def namespaces(cache: Path) -> list[Namespace]:
    if not cache.is_dir():
        raise InputError(f"There is no cache at {cache}. Name its folder, or the config that uses it.")
    return [
        _namespace(folder)
        for kind in KINDS
        for folder in sorted(cache.glob(f"{kind}/[!.]*"))
        if folder.is_dir() and (kind != IMAGES or re.fullmatch("[0-9a-f]{64}", folder.name))
    ]


def remove(namespace: Namespace) -> None:
    (namespace.folder / IMAGE_RECORD).unlink(missing_ok=True)  # first, so that no job trusts half an image
    remove_tree(namespace.folder)
    namespace.folder.with_name(namespace.folder.name + USERS_SUFFIX).unlink(missing_ok=True)


def remove_tree(path: Path) -> None:
    """Also one that is too deep for `shutil`, or whose folders are closed to their owner."""
    if not path.is_symlink():
        subprocess.run(["chmod", "-R", "u+rwX", path.absolute()], capture_output=True)
    if (done := subprocess.run(["rm", "-rf", path.absolute()], capture_output=True)).returncode:
        raise InfrastructureError(f"Cannot delete {path}: {done.stderr.decode(errors='replace')[:300]}")


def tidy(namespace: Namespace) -> None:
    """Merges a namespace's files and deletes torn and abandoned ones. No readable row is lost."""
    if namespace.rows is None:
        return
    segments.merge(namespace.folder, set(segments.segments(namespace.folder)))
    for path in namespace.folder.iterdir():
        abandoned = path.suffix == PARTIAL_SUFFIX and path.stat().st_mtime < time.time() - ABANDONED_AFTER_S
        if abandoned or path.suffix == segments.TORN_SUFFIX:
            path.unlink(missing_ok=True)
    os.utime(namespace.folder, (namespace.last_used, namespace.last_used))  # tidying is not a use


def _namespace(folder: Path) -> Namespace:
    last_used, label_file = folder.stat().st_mtime, folder / LABEL_FILE
    label = label_file.read_text(encoding="utf-8", errors="replace") if label_file.exists() else ""
    if folder.parent.name == IMAGES:
        if (folder / IMAGE_RECORD).exists():
            return Namespace(folder, label, None, int((folder / SIZE_FILE).read_bytes()), last_used)
        size = sum(stat.st_size for stat in _file_stats(folder))
        return Namespace(folder, f"unfinished: {label}", None, size, last_used)
    keys = {key for segment in segments.segments(folder) for key in segments.read_keys(segment)}
    stats = list(_file_stats(folder))
    if folder.suffix == TRAINING_SUFFIX:  # a new checkpoint does not touch the folder itself
        label, last_used = "unfinished training", max([last_used, *(stat.st_mtime for stat in stats)])
    return Namespace(
        folder=folder,
        label=label,
        rows=None if folder.parent.name == "models" else len(keys),
        size=sum(stat.st_size for stat in stats),
        last_used=last_used,
    )


def _file_stats(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a running job has replaced it, or an image has closed its folder
                yield Path(parent, name).lstat()
