"""Settings that may hold a credential. Results hold only their digests, and the values stay with the user."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config import load_config
from rollmill.core.config.training import PLACEHOLDER
from rollmill.core.errors import InputError, RollmillError
from rollmill.core.ids import digest
from rollmill.store.atomic import write_json

SHORTEST_CREDENTIAL = 6

_RECIPE = r"(warm_start|train|arms\.[^.]+)\.[^.]+"
# rollmill passes all of these on unread.
_OPTION = re.compile(r"(sandbox\.env|environments\.[^.]+)\..+", re.DOTALL)
_ARGUMENT = re.compile(rf"(models\.[^.]+\.extra_body|{_RECIPE}\.trl)\.(?!reasoning_effort$).+", re.DOTALL)
_WORDS = re.compile(rf"models\.[^.]+\.(args|command)|{_RECIPE}\.command")
_SECRET_NAME = re.compile(r"(key|token|secret|password|pin)$", re.IGNORECASE)
_CREDENTIAL = re.compile(  # in NAME=value: by its name, as a URL with a password, or as a random token
    r"[^=]*(key|token|secret|passw|credential|auth)[^=]*=|.*://[^/]*:[^/]*@|[^=]*=(?=.*\d)[\w+=-]{16,}$",
    re.IGNORECASE,
)
_IN_CODE = re.compile(  # a text given to a telling name, a URL with a password, or a token with a known start
    r"""(?i:(secret|passw(or)?d|api_?key|credentials?)["']?(\s*:\s*\w+)?\s*[=:,]\s*["'])"""
    r"""(?![A-Z_]+["'])[^\s"'{]{6,}["']"""
    r"""|(?i:(key|token)["']?(\s*:\s*\w+)?\s*[=:,]\s*["'])(?=[^"']*\d)[\w+=./-]{8,}["']"""
    r"|://[^/\s:{]*:[^/\s{@]+@|Bearer [\w.-]{8}"
    r"|\b(sk-|hf_|gh[pos]_|xox.-|AKIA|AIza)(?=[\w-]*[\dA-Z])[\w-]{16}"
    r"|PRIVATE KEY-----"
)
_HIDDEN = re.compile(r"hidden:([0-9a-f]{32})")


def private_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "rollmill", "secrets")


def is_hidden(value: object) -> bool:
    return isinstance(value, str) and bool(_HIDDEN.match(value))


def hidden(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Any part of a config, with a digest in place of each secret. A valid config stays valid."""

    def hide(key: str, value: Any) -> str:
        if is_hidden(value):
            return str(value)
        needed = PLACEHOLDER.finditer(value) if _WORDS.fullmatch(key) else ()
        return f"hidden:{_digest(value)}{''.join(each[0] for each in needed)}"

    return _replaced(settings, hide)


def masked(text: str, named: Mapping[str, str]) -> str:
    """Without those values that look like credentials. To mask all would garble paths and common words."""
    for name, value in sorted(named.items(), key=lambda each: -len(each[1])):
        if len(value) >= SHORTEST_CREDENTIAL and _CREDENTIAL.match(f"{name}={value}"):
            text = text.replace(value, "(hidden)")
    return text


def holds_credential(code: str) -> bool:
    return bool(_IN_CODE.search(code))


def keep_secrets(settings: Mapping[str, Any]) -> None:
    """So that results keep their reward after the config is edited, or if it never was a file."""
    with suppress(OSError, RuntimeError, RollmillError):  # without a home folder, the config still has them
        for name, value in _secrets(settings).items():
            private_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json(private_folder() / name, value)


def revealed(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Undoes `hidden`, with the values that were kept or those of a config here or in `folder`."""

    def reveal(key: str, value: Any) -> Any:
        if not (found := isinstance(value, str) and _HIDDEN.match(value)):
            return value
        for candidate in _candidates(found[1], folder):
            if _digest(candidate) == found[1]:
                return candidate
        raise InputError(
            f"{key}: results do not hold this value, as it may be secret. The one that the run used is "
            f"neither in {private_folder()} nor in a config in {folder} or the working directory. Put the "
            "run's config there as it was, or run the workflow again on this machine."
        )

    return _replaced(settings, reveal)


def _candidates(name: str, folder: Path) -> Iterator[Any]:
    with suppress(OSError, RuntimeError, msgspec.DecodeError):
        yield msgspec.json.decode((private_folder() / name).read_bytes())
    for path in (*sorted(folder.glob("*.y*ml")), *sorted(Path().glob("*.y*ml"))):
        with suppress(RollmillError):
            yield from _secrets(load_config(path).model_dump(mode="json")).values()


def _secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _replaced(settings, lambda key, value: found.setdefault(_digest(value), value))
    return found


def _digest(value: object) -> str:
    return digest("secret", msgspec.json.encode(value).decode())  # as text, since the order of keys may count


def _replaced(
    settings: Mapping[str, Any], change: Callable[[str, Any], Any], prefix: str = ""
) -> dict[str, Any]:
    def replaced(key: str, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if _OPTION.fullmatch(key):
            # A pickled class holds its constants, and an instance its options.
            is_place = re.fullmatch(r"environments\.[^.]+\.class", key)
            return value if is_place and not value.startswith(("pickled:", "hidden:")) else change(key, value)
        if isinstance(value, Mapping):
            return _replaced(value, change, f"{key}.")
        if _WORDS.fullmatch(key) and list(value) != ["vllm", "serve"]:
            return [change(key, word) for word in value]
        is_quantity = isinstance(value, int | float) and not _SECRET_NAME.search(key)
        return change(key, value) if _ARGUMENT.fullmatch(key) and not is_quantity else value

    return {name: replaced(f"{prefix}{name}", value) for name, value in settings.items()}
