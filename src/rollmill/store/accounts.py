"""What a results folder has bought from a chat API. All jobs write one small file, under its lock."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rollmill.core.config.models import Price
from rollmill.core.errors import InfrastructureError


@dataclass
class Account:
    """It holds tokens, not money, so that a corrected price applies to all of it."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    uncounted: int = 0  # requests whose tokens were estimated from their text
    most_input: int = 0  # of one request
    most_output: int = 0
    replies: int = 0  # which have shown whether `max_tokens` bounds them
    longest_reply: int = 0
    overran: bool = False  # a reply was billed for more than its `max_tokens`
    dropped: set[str] = field(default_factory=set)  # the fields that the API would not take
    held: dict[str, float] = field(default_factory=dict)  # by job: what is set aside for its open requests
    next_request_at: float = 0.0

    def cost(self, price: Price) -> float:
        return price.of(self.input_tokens, self.output_tokens)


def account_file(spending: Path, fingerprint: str) -> Path:
    return spending / f"{fingerprint}.json"


def read_account(path: Path) -> Account:
    return _decoded(path, path.read_bytes() if path.exists() else b"")


@contextmanager
def editing(path: Path) -> Iterator[Account]:
    """In place, since NFS shows another machine's writes to the very file that is locked."""
    try:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            with suppress(OSError):  # on a file system without locks, the job has warned once
                fcntl.flock(file, fcntl.LOCK_EX)
            account = _decoded(path, before := file.read())
            yield account
            file.seek(0)
            file.write(msgspec.json.encode(account).ljust(len(before)))  # one write, which no kill can part
    except OSError as error:
        raise InfrastructureError(f"Cannot keep the account in {path}: {error}.") from error


def _decoded(path: Path, content: bytes) -> Account:
    try:
        return msgspec.json.decode(content or b"{}", type=Account)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InfrastructureError(f"{path} is damaged ({error}). Remove it to count from zero.") from None
