"""What a sandbox is made of: its Python, the folders that it shows and hides, and a digest of both."""

import functools
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import msgspec

from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import ConfigError, InfrastructureError
from rollmill.core.ids import digest
from rollmill.environments.bash.files import EXECUTABLE, LINK, REGULAR, File, Files
from rollmill.environments.bash.image import ACCOUNTS, ROOT, SYSTEM_PATH, Image

# The Python of a sandbox: a virtual environment of its own over the chosen interpreter's packages.

PROBE_TIMEOUT_S = 120
# Python 3.15 would tell the agent, at every start, of each editable install that the sandbox hides.
_ADD_SITE = (
    "import io, site, sys; sys.stderr = io.StringIO(); site.addsitedir({!a}); sys.stderr = sys.__stderr__"
)


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: tuple[int, int, int]
    prefixes: list[str]
    sites: list[str]
    path: list[str]
    modules: frozenset[str]  # every top-level name that it can import
    packages: list[str]  # with their versions

    @property
    def binary(self) -> Path:
        return Path(self.executable).resolve()

    @property
    def folders(self) -> list[Path]:
        """What it needs to run. Never a whole prefix, which can be a project or a home folder."""
        parts = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
        prefixes = [*map(Path, self.prefixes), self.binary.parent.parent]
        return [*(prefix / part for prefix in prefixes for part in parts), *map(Path, self.sites)]

    @property
    def site(self) -> str:
        return "lib/python{}.{}/site-packages".format(*self.version)

    def programs(self) -> dict[str, str]:
        """The paths that start it or its pytest, each with the name that does so in a sandbox."""
        executable = Path(self.executable)
        named = [executable, *map(executable.with_name, self._names)]
        found = {str(path): "python" for path in named if path.resolve() == self.binary}
        return found | ({str(executable.with_name("pytest")): "pytest"} if "pytest" in self.modules else {})

    @property
    def _names(self) -> tuple[str, ...]:
        return "python", "python3", "python{}.{}".format(*self.version)

    def import_roots(self, repository: Path) -> list[str]:
        """The repository's folders that an editable install has put on the path."""
        entries, root = (Path(entry).resolve() for entry in self.path if entry), repository.resolve()
        return [
            str(entry.relative_to(root))
            for entry in entries
            if entry.is_relative_to(root) and str(entry) not in map(os.path.realpath, self.sites)
        ]

    def virtual_environment(self, root: Path, import_roots: list[str]) -> Files:
        """The files of `<root>/venv`. Editable installs of the repository lead to the private copy."""
        settings = f"home = {self.binary.parent}\ninclude-system-site-packages = false\n"
        paths = [str(root / "repo" / folder) for folder in import_roots]
        paths += [_ADD_SITE.format(folder) for folder in self.sites]
        files = {
            "pyvenv.cfg": File(REGULAR, os.fsencode(settings)),
            f"{self.site}/packages.pth": File(REGULAR, os.fsencode("\n".join(paths) + "\n")),
            **{f"etc/{name}": File(REGULAR, content) for name, content in ACCOUNTS.items()},
        }
        for name in self._names:
            files[f"bin/{name}"] = File(LINK, os.fsencode(self.binary))
        if "pytest" in self.modules:
            script = b"#!/usr/bin/env python\nimport pytest\nraise SystemExit(pytest.main())\n"
            files["bin/pytest"] = files["bin/py.test"] = File(EXECUTABLE, script)
        return files


@functools.cache
def program(name: str) -> str:
    """The source of a module in `inside/`."""
    return (resources.files(__package__) / "inside" / f"{name}.py").read_text("utf-8")


@functools.cache
def find_interpreter(python: Path | None) -> Interpreter:
    # Not resolved: a virtual environment's python is a link, and its packages lie beside the link.
    executable = python.expanduser().absolute() if python else sys.executable
    try:
        probe = subprocess.run(
            [executable, "-E", "-c", program("probe")],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_TIMEOUT_S,
        )
        found = msgspec.json.decode(probe.stdout.strip().rpartition(b"\n")[2], type=Interpreter)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"sandbox.python: cannot run {executable}: {error}.") from None
    except msgspec.DecodeError:
        found = None
    if found is None or found.version < (3, 6):
        raise ConfigError(f"sandbox.python: {executable} is not Python 3.6 or later.")
    return found


# What a sandbox shows and hides, as a bubblewrap command line.
#
# Not covered: a flaw in the kernel, which is shared and has no system-call filter; CPU time, which only
# the clock limits; and memory that no process maps (kernel buffers, detached shared memory, empty files).

IMAGE = "/image"  # which becomes the root once the supervisor has started
MEGABYTE = 2**20
NOBODY = "65534"
OLDEST_BUBBLEWRAP = (0, 8)
# Not /usr whole, as containers keep projects in /usr/src, nor /etc, which holds credentials.
SYSTEM = (
    *("bin", "sbin", "lib*", "usr/*bin", "usr/lib*", "usr/include", "usr/share", "usr/local"),
    *("etc/alternatives", "etc/ld.so.*", "etc/ssl/certs", "etc/java*", "etc/python3*", "etc/fonts"),
    *("etc/mime.types", "etc/os-release", "etc/protocols", "etc/services"),
)

_INSTALL = (
    "Install it with `apt install bubblewrap`, `dnf install bubblewrap` or, without root, "
    "`conda install -c conda-forge bubblewrap`."
)
_ON_HOST = "To run model-written commands with no isolation at all, set `sandbox: {kind: host}`."
START_ADVICE = (
    "Bubblewrap needs unprivileged user namespaces: see the sysctls user.max_user_namespaces and, on "
    "Ubuntu, kernel.apparmor_restrict_unprivileged_userns; Docker allows them with --privileged. Under root, "
    f"commands run as nobody, who must be able to read the interpreter's files. {_ON_HOST}"
)


def launcher(sandbox: Sandbox, repository_bytes: int, image: Image | None) -> list[str]:
    """The words that go before a program to make it the first process of a new sandbox."""
    bwrap = _find_bubblewrap(os.environ.get("PATH"))
    for folder in sandbox.read_only:
        if not folder.expanduser().exists():
            raise ConfigError(f"sandbox.read_only: {folder} does not exist.")
    if image:
        view = _view(tuple(find_interpreter(None).folders))
        inside, repository = IMAGE, IMAGE + image.workdir
    else:
        view = _view((*find_interpreter(sandbox.python).folders, *sandbox.read_only))
        inside, repository = "", f"{ROOT}/repo"
    is_root = _is_real_root()
    disk = sandbox.disk_mb * MEGABYTE
    words = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--as-pid-1"]
    words += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    source = IMAGE if is_root or not image else str(image.root)
    if image:
        words += ["--cap-add", "CAP_SYS_CHROOT", "--ro-bind", source, IMAGE]
        words += ["--proc", f"{IMAGE}/proc", "--dev", f"{IMAGE}/dev"]
    for folder_name in (f"{ROOT}/venv", "/tmp", "/dev/shm"):
        words += ["--size", str(disk), "--tmpfs", inside + folder_name]
    words += ["--size", str(disk + repository_bytes), "--tmpfs", repository]
    if image:
        for name in image.environments:
            words += ["--ro-bind", f"{source}{image.workdir}/{name}", f"{repository}/{name}"]
    else:
        for name in ACCOUNTS:
            words += ["--symlink", f"{ROOT}/venv/etc/{name}", f"/etc/{name}"]
    words += [*view, "--remount-ro", f"{inside}/dev", "--remount-ro", "/", "--chdir", "/", "--"]
    outer = (*view, "--ro-bind", str(image.root), IMAGE) if image else view
    return [*_as_nobody(bwrap, outer), *words] if is_root else words


def _as_nobody(bwrap: str, view: tuple[str, ...]) -> list[str]:
    """Root ignores process limits and owns the devices, even without capabilities, so it steps down first.

    The outer bubblewrap only lays out the same folders where nobody can reach them, as under /root.
    """
    setpriv = shutil.which("setpriv", path=SYSTEM_PATH)
    if setpriv is None:
        raise InfrastructureError(
            "Under root the sandbox needs setpriv. Install it: `apt install util-linux`."
        )
    own = ["--ro-bind", bwrap, bwrap, "--ro-bind-try", *[str(Path(bwrap).parent.parent / "lib")] * 2]
    layout = ["--dir", "/tmp", "--bind", "/proc", "/proc", "--dev", "/dev", *view]
    if not bwrap.startswith("/usr/"):
        layout += own
    return [bwrap, *layout, "--", setpriv, "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups", "--"]


@functools.cache
def _view(extra: tuple[Path, ...]) -> tuple[str, ...]:
    words: list[str] = []
    shown: list[Path] = []
    system = [path for pattern in SYSTEM for path in Path("/").glob(pattern)]
    for path in sorted({*system, *(folder.expanduser().absolute() for folder in extra)}):
        if path.exists() and not any(path.is_relative_to(folder) for folder in shown):
            shown.append(path)
            if path.is_symlink() and path.resolve() in system:
                words += ["--symlink", str(path.resolve()), str(path)]
            else:
                # Without this, the folders above a mount would be closed to all but their owner.
                words += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return tuple(words)


@functools.cache
def _find_bubblewrap(search_path: str | None) -> str:
    found = shutil.which("bwrap", path=search_path)
    if found is None:
        raise InfrastructureError(
            f"Bash tasks run in bubblewrap (Linux only), and `bwrap` is not on PATH. {_INSTALL} {_ON_HOST}"
        )
    said = subprocess.run([found, "--version"], capture_output=True, text=True).stdout
    if (version := re.search(r"(\d+)\.(\d+)", said)) and tuple(
        map(int, version.groups())
    ) < OLDEST_BUBBLEWRAP:
        raise InfrastructureError(f"{found} is {said.strip()}, and disk limits need 0.8 or later. {_INSTALL}")
    return str(Path(found).resolve())


def _is_real_root() -> bool:
    """Root in a rootless container is an ordinary user to the kernel."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


# What is installed where a sandbox can use it, so that a repair makes the tests run again.

# Deep enough for a package's modules and a toolchain's programs, without listing every file of either.
PACKAGE_DEPTH, SHOWN_DEPTH = 2, 3
_IMPORTABLE = (".py", ".so", ".pth", ".egg", ".egg-link", ".zip")


def installation_digest(sandbox: Sandbox) -> str:
    """Holds no times, and of the system's programs only the names, so equal machines agree on it."""
    interpreter = find_interpreter(sandbox.python)
    on_path = [str(Path(interpreter.executable).parent), *sandbox.env.get("PATH", "").split(":")]
    packages = [*interpreter.sites, *sandbox.env.get("PYTHONPATH", "").split(":")]
    depths = [(folder, 1) for folder in on_path] + [(folder, PACKAGE_DEPTH) for folder in packages]
    depths += [(str(folder.expanduser().absolute()), SHOWN_DEPTH) for folder in sandbox.read_only]
    own = [sorted(_code(folder, depth)) for folder, depth in depths if folder.startswith("/")]
    system = sorted({name for folder in SYSTEM_PATH.split(":") for name, *_ in _code(folder, 1)})
    return digest(interpreter.version, interpreter.packages, own, system)


def _code(folder: str, depth: int, prefix: str = "") -> Iterator[tuple[str, int, int]]:
    """The programs and modules in a folder: name, size, and who may read or run each."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            with suppress(OSError):  # a broken link
                name, status = prefix + ascii(entry.name), entry.stat()
                if not stat.S_ISDIR(status.st_mode):
                    if status.st_mode & 0o111 or entry.name.endswith(_IMPORTABLE):
                        yield name, status.st_size, status.st_mode & 0o555
                elif depth > 1 and not entry.name.startswith((".", "__pycache__")):
                    yield from _code(entry.path, depth - 1, name)
