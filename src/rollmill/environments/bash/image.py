"""An unpacked image, and the changes that make one fit for the sandbox.

Nothing in an image is trusted. No link in it is followed on the host, and git never reads its settings.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from rollmill.core.errors import InputError
from rollmill.environments.bash import git
from rollmill.environments.bash.files import walk
from rollmill.store.cache import remove_tree
from rollmill.store.layout import IMAGE_RECORD

ROOT = Path("/episode")
SITE = "site-packages"  # of `<ROOT>/venv`, which every Python of an image reads as it starts
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
ACCOUNTS = {
    "passwd": b"agent:x:1000:1000::/tmp:/bin/bash\n",
    "group": b"agent:x:1000:\n",
    "hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n",
}
MAX_LINKS = 40  # as in Linux
MAX_FILE_BYTES, MAX_BUILT_BYTES = 10_000_000, 100_000  # of an untracked file that is copied
_BUILT = re.compile(r"\.(so(\.\d+)*|a|o|c|cpp|rlib)$")
_CONDA = ("/opt/miniconda3/envs/testbed", "/opt/conda/envs/testbed")  # which a login shell would activate
_LIBRARY = re.compile(r".*/lib(64)?/python3(\.([6-9]|\d\d)t?)?")  # the recorder needs 3.6
_RESERVED = re.compile(rf"/(proc|dev|{ROOT.name})(/.*)?|/tmp/.+/.+")
_HISTORY = re.compile(r"HEAD|packed-refs|shallow|refs/.+|objects/(pack|[0-9a-f]{2})/[^/]+")


class Unusable(InputError):
    """A task cannot run. The message is the audit's "<kind>: <detail>"."""


class Image(msgspec.Struct, frozen=True):
    variables: dict[str, str]
    workdir: str  # where the repository is
    environments: list[str]  # the virtual ones in `workdir`, which are shown and not copied
    modules: frozenset[str]  # every top-level name that its Pythons can import
    folder: str = ""  # named by its digest

    @property
    def root(self) -> Path:
        return Path(self.folder, "root")

    @property
    def repository(self) -> Path:
        return self.root / self.workdir.lstrip("/")

    @property
    def history(self) -> Path:
        """The repository's commits, where no sandbox sees them."""
        return Path(self.folder, "history")

    @property
    def is_stored(self) -> bool:
        return Path(self.folder, IMAGE_RECORD).exists()


def stored_image(folder: str) -> Image | None:
    try:
        record = Path(folder, IMAGE_RECORD).read_bytes()
    except FileNotFoundError:
        return None
    with suppress(OSError):
        os.utime(folder)  # pruning goes by last use
    return msgspec.structs.replace(msgspec.json.decode(record, type=Image), folder=folder)


def adapt(folder: Path, env: Sequence[str], working_dir: str) -> Image:
    """Makes the root that was unpacked in `folder` ready to be mounted read-only."""
    root = folder / "root"
    for name in ("proc", "dev", "tmp"):
        if (root / name).is_symlink() or not (root / name).is_dir():
            (root / name).unlink(missing_ok=True)
            (root / name).mkdir()
    if _resolve(root, working_dir) == root:
        working_dir = "/testbed" if _resolve(root, "/testbed").is_dir() else "/repo"
    repository = _resolve(root, working_dir)
    if repository == root or _RESERVED.fullmatch(workdir := f"/{repository.relative_to(root)}"):
        raise Unusable(f"bad_image: the sandbox cannot put a repository in {working_dir}")
    repository.mkdir(parents=True, exist_ok=True)
    remove_tree(root / ROOT.name)
    (root / ROOT.name / "venv").mkdir(parents=True)
    (etc := _resolve(root, "/etc")).mkdir(parents=True, exist_ok=True)
    for name, ours in ACCOUNTS.items():
        theirs = _resolve(root, f"/etc/{name}")
        _replace(etc / name, ours + (theirs.read_bytes() if theirs.is_file() else b""))

    _keep_history(repository / ".git", folder / "history")
    modules: set[str] = set()
    for entry in _entries(root):
        if entry.name == ".git" or not (entry.is_symlink() or entry.is_dir() or entry.is_file()):
            remove_tree(Path(entry.path))  # any clone may hold the fix, and a pipe would join all episodes
        elif _LIBRARY.fullmatch(entry.path) and entry.is_dir(follow_symlinks=False):
            modules.update(_hook_python(root, entry.path.removeprefix(str(root))))

    environments = [
        each.name
        for each in sorted(repository.iterdir())
        if not each.is_symlink() and any(os.path.lexists(each / n) for n in ("pyvenv.cfg", "conda-meta"))
    ]
    _set_aside(repository, environments, folder)

    variables = {"PATH": SYSTEM_PATH} | dict(each.split("=", 1) for each in env if "=" in each[1:])
    if conda := next((each for each in _CONDA if _resolve(root, each).is_dir()), None):
        path = f"{conda}/bin:{variables['PATH']}"
        variables |= {"PATH": path, "CONDA_PREFIX": conda, "CONDA_DEFAULT_ENV": "testbed"}
    return Image(variables, workdir, environments, frozenset(modules))


def _hook_python(root: Path, library: str) -> Iterator[str]:
    """So that the recorder starts however a command finds this Python. Yields the names of its modules."""
    sites = [_resolve(root, f"{library}/{name}") for name in ("site-packages", "dist-packages")]
    for site in [each for each in sites if each.is_dir()] or sites[:1]:
        site.mkdir(parents=True, exist_ok=True)
        _replace(site / "zz-rollmill.pth", f"import site; site.addsitedir('{ROOT}/venv/{SITE}')\n".encode())
    for place in (*sites, _resolve(root, library), _resolve(root, f"{library}/lib-dynload")):
        names = (each.name.partition(".")[0] for each in place.iterdir()) if place.is_dir() else ()
        yield from filter(str.isidentifier, names)


def _set_aside(repository: Path, environments: list[str], folder: Path) -> None:
    """Leaves links in place of the large untracked files, which each episode would have to copy."""
    sources = git.tracked(folder / "history")
    for entry in walk(repository, without=environments):
        is_built = sources is not None and _BUILT.search(entry.name)
        if entry.size > (MAX_BUILT_BYTES if is_built else MAX_FILE_BYTES) and entry.name not in (
            sources or ()
        ):
            (place := folder / "root" / ROOT.name / "built" / entry.name).parent.mkdir(
                parents=True, exist_ok=True
            )
            entry.path.rename(place)
            entry.path.symlink_to(ROOT / "built" / entry.name)


def _keep_history(clone: Path, history: Path) -> None:
    """Only objects and refs, since the rest can name programs and the host's own repositories."""
    if clone.is_symlink() or not clone.is_dir():
        return
    for entry in _entries(clone):
        name = entry.path.removeprefix(f"{clone}/")
        if entry.is_file(follow_symlinks=False) and _HISTORY.fullmatch(name):
            (history / name).parent.mkdir(parents=True, exist_ok=True)
            Path(entry.path).rename(history / name)
    for name in ("objects", "refs"):
        (history / name).mkdir(parents=True, exist_ok=True)


def open_up(root: Path) -> int:
    """Lets anyone read everything, and its owner delete it. Returns its size."""
    root.chmod(0o755)
    size = 0
    for entry in _entries(root):
        status = entry.stat(follow_symlinks=False)
        wanted = 0o755 if stat.S_ISDIR(status.st_mode) or status.st_mode & 0o111 else 0o644
        if not entry.is_symlink() and stat.S_IMODE(status.st_mode) != wanted:
            Path(entry.path).chmod(wanted)
        size += status.st_blocks * 512 // (1 if stat.S_ISDIR(status.st_mode) else status.st_nlink)
    return size


def _entries(root: Path) -> Iterator[os.DirEntry[str]]:
    """A folder is entered after it has been yielded, if it is still there."""
    folders = [str(root)]
    while folders:
        for entry in list(os.scandir(folders.pop())):
            yield entry
            if entry.is_dir(follow_symlinks=False) and os.path.lexists(entry.path):
                folders.append(entry.path)


def _resolve(root: Path, path: str) -> Path:
    """Where a path of the image leads, as a path of the host that is below `root` and holds no link."""
    found, parts, links = root, list(PurePosixPath(path).parts), 0
    while parts:
        part = parts.pop(0)
        if part.startswith("/"):
            found = root
        elif part == "..":
            found = root if found == root else found.parent
        elif not (found / part).is_symlink():
            found /= part
        elif (links := links + 1) > MAX_LINKS:
            raise Unusable(f"bad_image: its {path} is a loop of links")
        else:
            parts[:0] = (found / part).readlink().parts
    return found


def _replace(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)
    path.write_bytes(content)
