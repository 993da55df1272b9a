"""A running sandbox with its private copy of a repository, for an episode or for one command."""

import marshal
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import InfrastructureError
from rollmill.environments.bash import bubblewrap
from rollmill.environments.bash.bubblewrap import find_interpreter, program
from rollmill.environments.bash.files import REGULAR, File, Files
from rollmill.environments.bash.image import ROOT, SITE, SYSTEM_PATH, Image, Unusable
from rollmill.environments.bash.inside.supervisor import REPLY

# One running sandbox with its private copy of a repository.

Ending = Literal["exited", "timeout", "memory", "processes", "output"]

MAX_COMMAND_BYTES = 130_000  # Linux allows one argument 128 KiB
PATIENCE_S = 300  # for a sandbox that should have answered
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_BOOT = "import marshal, sys; exec(marshal.load(sys.stdin.buffer))"
_MARSHAL_VERSION = 2  # which every Python 3 reads


@dataclass(frozen=True, slots=True)
class CommandResult:
    ending: Ending
    code: int
    output: str
    seconds: float

    @property
    def succeeded(self) -> bool:
        return self.ending == "exited" and self.code == 0


class Workspace:
    """Files last from command to command; processes do not. Any thread may close it, even mid-command."""

    def __init__(self, sandbox: Sandbox, image: Image | None = None) -> None:
        self._sandbox, self._image = sandbox, image
        self._interpreter = find_interpreter(None if image else sandbox.python)
        self._resources = ExitStack()
        self._lock = threading.Lock()
        self._closed = False
        self.root = ROOT
        if sandbox.kind == "host":
            folder = tempfile.TemporaryDirectory(prefix="rollmill-episode-", ignore_cleanup_errors=True)
            self.root = Path(self._resources.enter_context(folder)).resolve()
            (self.root / "tmp").mkdir()
        self.repository = Path(image.workdir) if image else self.root / "repo"
        self.site = SITE if image else self._interpreter.site  # in `<root>/venv`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, files: Files, *, origin: Path | None = None, tools: Files | None = None) -> None:
        """`origin` is where the files came from, and `tools` are added to the virtual environment."""
        sandbox, image, interpreter = self._sandbox, self._image, self._interpreter
        venv = tools or {}
        if image:
            files = {name: files[name] for name in files if name.partition("/")[0] not in image.environments}
        else:
            roots = interpreter.import_roots(origin) if origin else []
            venv = interpreter.virtual_environment(self.root, roots) | venv
        size = sum(-(-len(file.content) // PAGE_BYTES) * PAGE_BYTES for file in files.values())
        self._launch([] if sandbox.kind == "host" else bubblewrap.launcher(sandbox, size, image))
        memory, disk = (limit * bubblewrap.MEGABYTE for limit in (sandbox.memory_mb, sandbox.disk_mb))
        with suppress(BrokenPipeError, ConnectionResetError):  # its last words are waiting to be read
            self._send(program("supervisor"))
            self._send((str(self.repository), memory, sandbox.max_processes, disk + size, self._half_output))
            if image:
                self._send(("enter", bubblewrap.IMAGE))
            for folder, contents in ((self.repository, files), (self.root / "venv", venv)):
                for name, (mode, content) in contents.items():
                    self._send(("write", str(folder), os.fsencode(name), mode, content))
        advice = "" if sandbox.kind == "host" else bubblewrap.START_ADVICE
        try:
            first = self.run("", PATIENCE_S)
        except _Lost as error:
            raise InfrastructureError(f"The sandbox cannot start: {error.said}\n{advice}") from None
        if image and first.code in (126, 127):
            raise Unusable(f"bad_image: {first.output.strip()}")
        if not first.succeeded:
            raise InfrastructureError(f"The sandbox cannot run bash: {first.output}")

    def run(self, command: str, timeout_s: float, extra: Mapping[str, str] | None = None) -> CommandResult:
        encoded = command.encode(errors="replace")
        if b"\0" in encoded or len(encoded) > MAX_COMMAND_BYTES:
            return CommandResult(
                "exited", 126, f"A command holds no NUL and at most {MAX_COMMAND_BYTES:,} bytes.", 0
            )
        variables = self._variables() | dict(extra or {})
        packed = b"\0".join(os.fsencode(f"{name}={value}") for name, value in variables.items())
        with suppress(OSError):
            self._channel.settimeout(min(timeout_s, 1e8) + PATIENCE_S)
            self._send(("run", encoded, packed, float(timeout_s)))
        header = self._receive(REPLY.size)
        ending, code, seconds, written, kept = REPLY.unpack(header)
        if not ending.endswith(b"\0"):  # an error message where a reply should be
            raise _Lost(header + self._receive(4000, exactly=False))
        if self._image and not self._image.is_stored:
            raise InfrastructureError(
                f"The image in {self._image.folder} was pruned while in use. Run again."
            )
        return CommandResult(
            ending.rstrip(b"\0").decode(), code, self._text(self._receive(kept), written), seconds
        )

    @contextmanager
    def inspect(self, folder: Path) -> Iterator[Path]:
        """The folder, as this process can read it. No process of a command is left to change it."""
        if self._sandbox.kind == "host":
            yield folder
            return
        try:
            self._send(("lend", str(folder.parent)))
            said, handles, _, _ = socket.recv_fds(self._channel, 4000, 1)
        except OSError as error:
            raise _Lost(str(error).encode()) from None
        if not handles:
            raise _Lost(said)
        try:
            yield Path(f"/proc/self/fd/{handles[0]}", folder.name)
        except OSError as error:
            raise InfrastructureError(f"Cannot read the sandbox's files: {error}.") from error
        finally:
            os.close(handles[0])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._resources.close()

    @property
    def _half_output(self) -> int:
        return self._sandbox.max_output_bytes // 2

    def _variables(self) -> dict[str, str]:
        """A command's whole environment."""
        sandbox, root, own = self._sandbox, self.root, self._image.variables if self._image else {}
        scratch = "/tmp" if sandbox.kind == "bubblewrap" else str(root / "tmp")
        system = SYSTEM_PATH if sandbox.kind == "bubblewrap" else os.environ.get("PATH", os.defpath)
        usual = own.get("PATH") or f"{Path(self._interpreter.executable).parent}:{system}"
        path = [root / "venv/bin", sandbox.env.get("PATH"), usual]
        return {
            "HOME": scratch,
            "TMPDIR": scratch,
            "USER": "agent",
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "TERM": "dumb",
            "PAGER": "cat",
            "NO_COLOR": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONUNBUFFERED": "1",
            # Python takes a cached module for fresh after an edit of the same length in the same second.
            "PYTHONDONTWRITEBYTECODE": "1",
            # A thread for each core of a large machine would use up the limits at import.
            "OMP_NUM_THREADS": "1",
            **own,
            **sandbox.env,
            "PATH": ":".join(str(part) for part in path if part),
        }

    def _launch(self, launcher: list[str]) -> None:
        with self._lock:
            if self._closed:
                raise InfrastructureError("The sandbox was closed before it started.")
            try:
                self._channel, theirs = socket.socketpair()
                self._resources.callback(self._channel.close)
                with theirs:
                    self._process = subprocess.Popen(
                        [*launcher, self._interpreter.binary, "-I", "-S", "-c", _BOOT],
                        stdin=theirs.fileno(),
                        stdout=theirs.fileno(),
                        stderr=theirs.fileno(),
                        cwd="/",
                        env={},
                        start_new_session=True,  # no terminal to type into, and a group of its own to kill
                    )
            except OSError as error:
                raise InfrastructureError(f"The sandbox cannot start: {error}.") from None
            self._channel.settimeout(PATIENCE_S)
            self._resources.callback(self._stop)

    def _stop(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _send(self, message: str | tuple[str | bytes | float, ...]) -> None:
        self._channel.sendall(marshal.dumps(message, _MARSHAL_VERSION))

    def _receive(self, size: int, *, exactly: bool = True) -> bytes:
        received = b""
        with suppress(OSError):
            while len(received) < size and (chunk := self._channel.recv(size - len(received))):
                received += chunk
        if exactly and len(received) < size:
            raise _Lost(received)
        return received

    def _text(self, kept: bytes, written: int) -> str:
        if written > len(kept):
            gap = f"\n[... {written - len(kept):,} bytes cut ...]\n".encode()
            kept = kept[: self._half_output] + gap + kept[self._half_output :]
        return kept.decode(errors="replace").replace("\0", "\ufffd")


class _Lost(InfrastructureError):
    def __init__(self, last_words: bytes) -> None:
        self.said = last_words.decode(errors="replace").strip() or "it gave no reason."
        super().__init__(f"A sandbox stopped answering: {self.said}")


# The sandbox for one command: to see whether it works here, or for a user's environment.


def run_in_sandbox(
    command: str,
    files: Mapping[str, str] | None = None,
    *,
    timeout_s: float = 10,
    sandbox: Sandbox | None = None,
) -> CommandResult:
    """Runs a shell command among `files`, a mapping from paths to text, with no network."""
    with Workspace(sandbox or Sandbox()) as workspace:
        workspace.start(
            {path: File(REGULAR, text.encode(errors="replace")) for path, text in (files or {}).items()}
        )
        return workspace.run(command, timeout_s)


def check_sandbox(sandbox: Sandbox) -> None:
    """Runs one command, or says what is missing and how to get it."""
    if shutil.which("git") is None:
        raise InfrastructureError("Bash tasks need git, which is not on PATH. Install it: `apt install git`.")
    result = run_in_sandbox("python -c pass", timeout_s=120, sandbox=sandbox)
    if not result.succeeded:
        raise InfrastructureError(f"Python does not run in the sandbox: {result.output.strip()}")
