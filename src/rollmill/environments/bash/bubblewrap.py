"""What a sandbox shows and hides, as a bubblewrap command line.

Not covered: a flaw in the kernel, which is shared and has no system-call filter; CPU time, which only
the clock limits; and memory that no process maps (kernel buffers, detached shared memory, empty files).
"""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from rollmill.core.config.sandbox import Sandbox
from rollmill.core.errors import ConfigError, InfrastructureError
from rollmill.environments.bash.files import REGULAR, File, Files
from rollmill.environments.bash.interpreter import find_interpreter

ROOT = Path("/episode")
MEGABYTE = 2**20
NOBODY = "65534"
OLDEST_BUBBLEWRAP = (0, 8)
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
# Not /usr whole, as containers keep projects in /usr/src, nor /etc, which holds credentials.
SYSTEM = (
    *("bin", "sbin", "lib*", "usr/*bin", "usr/lib*", "usr/include", "usr/share", "usr/local"),
    *("etc/alternatives", "etc/ld.so.*", "etc/ssl/certs", "etc/java*", "etc/python3*", "etc/fonts"),
    *("etc/mime.types", "etc/os-release", "etc/protocols", "etc/services"),
)
ACCOUNTS: Files = {
    "etc/passwd": File(REGULAR, b"agent:x:1000:1000::/tmp:/bin/bash\n"),
    "etc/group": File(REGULAR, b"agent:x:1000:\n"),
    "etc/hosts": File(REGULAR, b"127.0.0.1 localhost sandbox\n::1 localhost\n"),
}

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


def launcher(sandbox: Sandbox, repository_bytes: int) -> list[str]:
    """The words that go before a program to make it the first process of a new sandbox."""
    bwrap = _find_bubblewrap(os.environ.get("PATH"))
    for folder in sandbox.read_only:
        if not folder.expanduser().exists():
            raise ConfigError(f"sandbox.read_only: {folder} does not exist.")
    view = _view((*find_interpreter(sandbox.python).folders, *sandbox.read_only))
    disk = sandbox.disk_mb * MEGABYTE
    words = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--as-pid-1"]
    words += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    words += ["--size", str(disk + repository_bytes), "--tmpfs", f"{ROOT}/repo"]
    for folder_name in (f"{ROOT}/venv", "/tmp", "/dev/shm"):
        words += ["--size", str(disk), "--tmpfs", folder_name]
    for name in ACCOUNTS:
        words += ["--symlink", f"{ROOT}/venv/{name}", f"/{name}"]
    words += [*view, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", "--"]
    return [*_as_nobody(bwrap, view), *words] if _is_real_root() else words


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
