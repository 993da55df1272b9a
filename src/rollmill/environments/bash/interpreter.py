"""The Python of a sandbox: a virtual environment of its own over the chosen interpreter's packages."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import msgspec

from rollmill.core.errors import ConfigError
from rollmill.environments.bash.files import EXECUTABLE, LINK, REGULAR, File, Files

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
