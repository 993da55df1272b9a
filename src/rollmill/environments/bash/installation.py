"""What is installed where a sandbox can use it, so that a repair makes the tests run again."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rollmill.core.config.sandbox import Sandbox
from rollmill.core.ids import digest
from rollmill.environments.bash.bubblewrap import SYSTEM_PATH
from rollmill.environments.bash.interpreter import find_interpreter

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
