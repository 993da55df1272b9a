"""A sandbox's first process: writes files and runs commands as the socket on its standard input asks.

As process 1 of its namespace it cannot be signalled from inside, and when it exits the kernel kills the
rest. It exits when the socket closes, so a sandbox never outlives the job that opened it.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH101, PTH103, PTH118, PTH120, PTH123, PTH208, PTH211

import contextlib
import marshal
import os
import resource
import select
import signal
import socket
import stat
import struct
import sys
import time
import warnings  # noqa: F401, as `execvpe` imports it, and an image hides the library

REPLY = struct.Struct("!12sidQQ")  # ending, exit code, seconds, bytes written, bytes that follow
POLL_S = 0.05
MAX_WRITTEN_BYTES = 100_000_000
PR_SET_DUMPABLE = 4
CAPABILITY_VERSION = 0x20080522
SHELLS = (b"bash", b"/bin/bash", b"sh", b"/bin/sh")


class Output:
    """The first and last `keep` bytes of a pipe."""

    def __init__(self, pipe: int, keep: int) -> None:
        self.pipe, self.keep, self.kept, self.written = pipe, keep, bytearray(), 0

    def read(self) -> bool:
        """False once the pipe has closed."""
        chunk = os.read(self.pipe, 1 << 16)
        self.written += len(chunk)
        self.kept += chunk
        del self.kept[self.keep : -self.keep]
        return bool(chunk)


class Supervisor:
    def __init__(self, repository: str, memory: int, processes: int, file_size: int, keep: int) -> None:
        self.repository, self.memory, self.processes = repository, memory, processes
        self.file_size, self.keep = file_size, keep
        self.folders: "set[bytes]" = set()  # noqa: UP037
        self.isolated = os.getpid() == 1
        self.channel = socket.socket(fileno=0)
        self.child_exits, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals that it handles
        os.umask(0o022)
        if self.isolated:
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # closes its memory and socket to commands

    def serve(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                name, *arguments = marshal.load(sys.stdin.buffer)
                getattr(self, name)(*arguments)

    def enter(self, image: str) -> None:
        """Python is loaded by now, so the image needs none. Without capabilities there is no way back."""
        import ctypes

        os.chroot(image)
        os.chdir("/")
        if ctypes.CDLL(None).capset(struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24)):
            raise PermissionError("cannot drop the capabilities")

    def write(self, folder: str, name: bytes, mode: int, content: bytes) -> None:
        path = os.path.join(os.fsencode(folder), name)
        parent = path if stat.S_ISDIR(mode) else os.path.dirname(path)
        if parent not in self.folders:
            os.makedirs(parent, exist_ok=True)
            self.folders.add(parent)
        if stat.S_ISLNK(mode):
            os.symlink(content, path)
        elif stat.S_ISREG(mode):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777), "wb") as file:
                file.write(content)

    def lend(self, folder: str) -> None:
        """Sends a handle on it, through which the host reads the files."""
        handle = os.open(folder, os.O_PATH)
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", handle))
        self.channel.sendmsg([b"\0"], [rights])
        os.close(handle)

    def run(self, command: bytes, variables: bytes, timeout: float) -> None:
        started = time.monotonic()
        reader, writer = os.pipe()
        shell = os.fork()
        if shell == 0:
            self._become_shell(command, variables, writer)
        os.close(writer)
        output = Output(reader, self.keep)
        try:
            ending = self._watch(shell, output, started + timeout)
        finally:
            status = self._kill_all(shell)
        seconds = time.monotonic() - started
        while select.select([reader], [], [], 0)[0] and output.written < MAX_WRITTEN_BYTES and output.read():
            pass
        os.close(reader)
        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        header = REPLY.pack(ending.encode(), code, seconds, output.written, len(output.kept))
        self.channel.sendall(header + output.kept)

    def _become_shell(self, command: bytes, variables: bytes, writer: int) -> None:
        try:
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.setsid()
            os.makedirs(self.repository, exist_ok=True)
            os.chmod(self.repository, 0o755)  # an earlier command may have locked it
            os.chdir(self.repository)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            self._set_limits()
            environment = dict(pair.split(b"=", 1) for pair in variables.split(b"\0"))
            for shell in SHELLS:
                with contextlib.suppress(FileNotFoundError):
                    os.execvpe(shell, [shell.split(b"/")[-1], b"-c", command], environment)
            raise FileNotFoundError("there is neither bash nor sh")
        except BaseException as error:
            os.write(2, f"bash could not start: {error}\n".encode())
        finally:
            os._exit(126)

    def _set_limits(self) -> None:
        limits = {resource.RLIMIT_DATA: self.memory, resource.RLIMIT_FSIZE: self.file_size}
        limits[resource.RLIMIT_CORE] = 0
        # Older kernels would count every process of the user, those outside the sandbox too.
        if self.isolated and [int(part) for part in os.uname().release.split(".")[:2]] >= [5, 14]:
            limits[resource.RLIMIT_NPROC] = self.processes + 2  # this process, and one for `_excess` to see
        for kind, wanted in limits.items():
            hard = resource.getrlimit(kind)[1]
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(kind, (limit, limit))

    def _watch(self, shell: int, output: Output, deadline: float) -> str:
        """Waits for the shell to exit or pass a limit, and says which."""
        watched = [0, self.child_exits, output.pipe]
        next_poll = time.monotonic() + POLL_S
        while True:
            ready = select.select(watched, [], [], max(0, min(next_poll, deadline) - time.monotonic()))[0]
            if 0 in ready:
                raise EOFError
            if output.pipe in ready and not output.read():
                watched.remove(output.pipe)
            if self.child_exits in ready:
                os.read(self.child_exits, 1 << 16)
                if self._has_exited(shell):
                    return "exited"
            now = time.monotonic()
            if now >= deadline:
                return "timeout"
            if output.written >= MAX_WRITTEN_BYTES:
                return "output"
            if now >= next_poll:
                next_poll = now + POLL_S
                excess = self._excess() if self.isolated else ""
                if excess:
                    return excess

    def _has_exited(self, shell: int) -> bool:
        """Reaps orphans but not the shell, whose id must name its process group until that is killed."""
        while True:
            child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if child is None or child.si_pid == shell:
                return child is not None
            os.waitpid(child.si_pid, 0)

    def _excess(self) -> str:
        """The limit that the command's processes pass together, if any."""
        threads, resident = 0, {}
        for pid in os.listdir("/proc"):
            if pid.isdigit() and pid != "1":
                with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
                    fields = file.read().rpartition(b")")[2].split()
                    threads += int(fields[17])
                    resident[pid] = int(fields[21]) * resource.getpagesize()
        if threads > self.processes:
            return "processes"
        if sum(resident.values()) > self.memory:
            # Forked workers share most of their pages, which the slower count divides among them.
            for pid in resident:
                with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/smaps_rollup") as rollup:
                    resident[pid] = int(rollup.read().split("\nPss:")[1].split()[0]) * 1024
        return "memory" if sum(resident.values()) > self.memory else ""

    def _kill_all(self, shell: int) -> int:
        """Returns the shell's wait status."""
        for target in (-1,) if self.isolated else (shell, -shell):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(target, signal.SIGKILL)
        status = os.waitpid(shell, 0)[1]
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        return status


if __name__ == "__main__":
    Supervisor(*marshal.load(sys.stdin.buffer)).serve()
