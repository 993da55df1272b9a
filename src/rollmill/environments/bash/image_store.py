"""Fetches images with skopeo and unpacks them with umoci, each once, into a folder named by its digest.

The digest is that of the image's configuration, which Docker calls its id. Unlike a manifest's, it is the
same in a registry and in an archive.
"""

import errno
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.errors import InfrastructureError, InstallationError
from rollmill.core.ids import digest, stat_digest
from rollmill.core.progress import Progress, log
from rollmill.environments.base import ImageSizes
from rollmill.environments.bash.image import Unusable, adapt, open_up
from rollmill.environments.bash.image_names import REGISTRY, image_files
from rollmill.store.atomic import write_json, write_text, writing_in
from rollmill.store.cache import IMAGES, LABEL_FILE, LOCK_SUFFIX, SIZE_FILE, remove_tree
from rollmill.store.layout import IMAGE_RECORD
from rollmill.store.locks import locked

AT_ONCE = 4
PATIENCE_S = 60  # for a registry to describe an image
MOST_ASKED = 20  # for an estimate, since Docker Hub counts each question as a pull
UNPACKED_RATIO = 3  # of an image's files to its compressed layers, as a rule of thumb
# As Docker does, skopeo may speak plain HTTP to this machine.
_LOOPBACK = re.compile(rf"{REGISTRY}(localhost|127(\.\d+){{3}}|\[::1\])(:\d+)?/")
_NO_ROOM = re.compile(r"no space left|quota exceeded", re.I)


class _Answer(msgspec.Struct, frozen=True):
    """What came of fetching a name, so that later jobs need no network."""

    digest: str = ""
    problem: str = ""


class ImageStore:
    def __init__(self, cache: Path) -> None:
        self._folder = cache.absolute() / IMAGES

    def find(self, name: str) -> Path | Unusable | None:
        """Its folder, or why the last fetch failed, or None if it is still to be fetched."""
        try:
            answer = msgspec.json.decode(self._answer_file(name).read_bytes(), type=_Answer)
        except FileNotFoundError:
            return None
        if answer.problem:
            return Unusable(answer.problem)
        return folder if ((folder := self._folder / answer.digest) / IMAGE_RECORD).exists() else None

    def forget_failures(self, names: Iterable[str]) -> None:
        for name in names:
            if isinstance(self.find(name), Unusable):
                self._answer_file(name).unlink(missing_ok=True)

    def fetch(self, names: Collection[str]) -> None:
        """Those that have not been tried."""
        if not (missing := [name for name in names if self.find(name) is None]):
            return
        check_tools()
        progress = Progress("images", len(missing))

        def fetch_one(name: str) -> None:
            try:
                self._fetch(name)
            except Unusable as problem:
                write_json(self._answer_file(name), _Answer(problem=str(problem)))
            progress.advance()

        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(fetch_one, missing))

    def update(self, names: Iterable[str]) -> None:
        """Follows the tags that have moved. Once a registry fails, the earlier downloads serve."""
        try:
            for name in names:
                if not image_files(name) and "@sha256:" not in name:
                    self._fetch(name)
        except (Unusable, InstallationError) as problem:
            log(f"The stored images are used as they are. {problem}")

    def sizes(self, names: Collection[str]) -> ImageSizes:
        found = {name: self.find(name) for name in names}
        folders = {folder for folder in found.values() if isinstance(folder, Path)}
        missing = sorted((name for name in names if not isinstance(found[name], Path)), key=digest)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            asked = list(threads.map(_expected_size, missing[:MOST_ASKED]))
        known = [size for size in asked if isinstance(size, int)]
        return ImageSizes(
            stored=len(folders),
            stored_bytes=sum(int((folder / SIZE_FILE).read_bytes()) for folder in folders),
            missing=len(missing),
            missing_bytes=sum(known) * len(missing) // len(asked) if known else None,
            problems=[str(each) for each in asked if isinstance(each, Unusable)],
        )

    def _answer_file(self, name: str) -> Path:
        return self._folder / ".names" / digest(name, stat_digest(filter(os.path.isfile, image_files(name))))

    def _fetch(self, name: str) -> None:
        config = _inspect(name, "--config")
        folder = self._folder / hashlib.sha256(config).hexdigest()
        with writing_in(self._folder), locked(folder.with_suffix(LOCK_SUFFIX)) as lock:
            if not (folder / IMAGE_RECORD).exists():
                remove_tree(folder)  # what a killed job left
                try:
                    _unpack(name, config, folder, lock)
                except BaseException:
                    remove_tree(folder)
                    raise
        write_json(self._answer_file(name), _Answer(folder.name))


def check_tools() -> None:
    if missing := [tool for tool in ("skopeo", "umoci") if not shutil.which(tool)]:
        raise InstallationError(
            f"Fetching a task's image needs {' and '.join(missing)}, which PATH lacks. "
            f"Install with `apt install {' '.join(missing)}`. Neither skopeo nor umoci needs root to run."
        )


def _unpack(name: str, raw_config: bytes, folder: Path, lock: int) -> None:
    """The record is written last, and only a folder that has it is ever used."""
    log(f"Fetching {name}")
    (download := folder / "download").mkdir(parents=True)
    write_text(folder / LABEL_FILE, name.removeprefix(REGISTRY))
    copy = ["copy", "--quiet", "--remove-signatures", "--retry-times=2", *_plain_http(name, "src-")]
    _run(name, ["skopeo", f"--tmpdir={download}", *copy, name, "oci:download:image"], folder, lock)
    copied = _run(name, ["skopeo", "inspect", "--config", "oci:download:image"], folder, lock)
    try:
        config = json.loads(raw_config)
        if json.loads(copied)["rootfs"]["diff_ids"] != config["rootfs"]["diff_ids"]:
            raise Unusable(f"missing_image: {name} changed while it was being fetched")
        _run(name, ["umoci", "raw", "unpack", "--rootless", "--image=download:image", "root"], folder, lock)
        remove_tree(download)
        size, settings = open_up(folder / "root"), config.get("config") or {}
        image = adapt(folder, settings.get("Env") or [], settings.get("WorkingDir") or "/")
        open_up(folder / "root")  # what was added is subject to the umask
        write_text(folder / SIZE_FILE, str(size))
        write_json(folder / IMAGE_RECORD, image)
    except Unusable:
        raise
    except (OSError, ValueError, KeyError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        raise Unusable(f"bad_image: {name} cannot be unpacked: {error}") from None


def _expected_size(name: str) -> int | Unusable:
    check_tools()
    try:
        manifest: dict[str, Any] = json.loads(_inspect(name))
        if "manifests" in manifest and name.startswith(REGISTRY):  # one for each kind of machine
            own = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
            choices = manifest["manifests"]
            chosen = max(choices, key=lambda each: each.get("platform", {}).get("architecture") == own)
            repository = re.sub(r"(:[\w.-]+|@.+)$", "", name)
            manifest = json.loads(_inspect(f"{repository}@{chosen['digest']}"))
        with suppress(KeyError):
            ratio = 1 if name.startswith("docker-archive:") else UNPACKED_RATIO
            return sum(
                layer["size"] * (1 if layer["mediaType"].endswith("tar") else ratio)
                for layer in manifest["layers"]
            )
    except Unusable as problem:
        return problem
    return Unusable(f"missing_image: {name} does not list the sizes of its layers")


def _inspect(name: str, *options: str) -> bytes:
    patience = [] if image_files(name) else [f"--command-timeout={PATIENCE_S}s"]
    return _run(name, ["skopeo", *patience, "inspect", "--raw", *options, *_plain_http(name), name])


def _plain_http(name: str, side: str = "") -> list[str]:
    return [f"--{side}tls-verify=false"] if _LOOPBACK.match(name) else []


def _run(name: str, command: list[str], folder: Path | None = None, *locks: int) -> bytes:
    """A tool that outlives a killed job keeps the lock, so no other job writes beside it."""
    check_tools()
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=locks)
    if not done.returncode:
        return done.stdout
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    said = re.sub(r'^.*?msg="(Error parsing image name \\".*?\\": )?|^\W+|"\s*$|\\(?=")', "", last)
    if done.returncode < 0 or _NO_ROOM.search(said):
        raise InfrastructureError(f"{command[0]} could not store {name}: {said or 'it was killed'}")
    kind = "missing_image" if command[0] == "skopeo" else "bad_image"
    raise Unusable(f"{kind}: {name.removeprefix(REGISTRY)}: {said[:500]}")
