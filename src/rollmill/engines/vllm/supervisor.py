"""Runs a command, and ends its whole process group once this program's standard input closes.

The job holds the other end of that pipe, so even a job killed with SIGKILL takes its server with it.
This file runs as a script and imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE_S = 5.0
POLL_S = 0.05


def end_group(server: subprocess.Popen[bytes]) -> None:
    """Returns when the group is empty, as only then is its GPU memory free."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        give_up_at = time.monotonic() + GRACE_S
        try:
            os.killpg(server.pid, ending)
            while time.monotonic() < give_up_at:
                time.sleep(POLL_S)
                if server.poll() is not None and ending == signal.SIGTERM:
                    break  # whatever outlives the server has nobody left to stop it
                os.killpg(server.pid, 0)
        except (ProcessLookupError, PermissionError):
            return


def main(command: list[str]) -> int:
    signals: list[int] = []
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ending, lambda number, _: signals.append(number))
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, process_group=0)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), b"%d\n" % server.pid)
        while not signals and server.poll() is None and not select.select([sys.stdin], [], [], POLL_S)[0]:
            pass
    finally:
        end_group(server)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
