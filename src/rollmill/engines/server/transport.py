"""One HTTP exchange with a server. Every way that it can go wrong becomes a `Fault` or a `Refusal`."""

import asyncio
import contextlib
import ipaddress
import re
import resource
import time
import urllib.request
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from rollmill.engines.server.pace import Pace

Shape = TypeVar("Shape")

CONNECT_TIMEOUT_S = 30
KEEPALIVE_S = 4  # vLLM closes a connection after 5 idle seconds
SPARE_FILES = 512
LONGEST_WAIT_S = 120.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
_OVERFLOW = re.compile(
    "|".join(
        [
            "context (length|size|window)",  # vLLM, SGLang and llama.cpp
            "maximum model length",  # vLLM's engine
            r"maximum allowed length \(\d+ tokens",  # SGLang's scheduler
            "max_tokens must be at least 1",  # vLLM, when a prompt fills the context exactly
            "prompt is too long|input token count.* exceeds|maximum prompt length",  # hosted models
        ]
    ),
    re.IGNORECASE,
)
_BLAMES_REPLY = re.compile(r"(in|for) the completion|'max_tokens'.* is too large|[1-9]\d* output tokens")
_CONTEXT_LENGTH = re.compile(r"context length (?:is|of)(?: only)? (\d+)")
_BLAMES_N = re.compile(r"(?<![\w\\])n\b|n_cmpl|number of slots")
# llama.cpp's slots share one context, which the samples in flight can fill between them.
_CROWDED = "Context size has been exceeded"
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
MESSAGE_CHARACTERS = 400


@dataclass(eq=False, slots=True)
class Server:
    url: str
    proxy: str | None
    pace: Pace = field(default_factory=Pace)
    in_flight: int = 0  # with those that its pace holds back
    answered_at: float = 0.0
    failures: int = 0  # in a row, counting a burst as one
    benched_until: float = 0.0

    def succeeded(self) -> None:
        self.answered_at, self.failures, self.benched_until = time.monotonic(), 0, 0.0

    def failed(self) -> None:
        if (now := time.monotonic()) >= self.benched_until:
            self.benched_until = now + pause_s(self.failures + 1)
            self.failures += 1


def pause_s(failures: int) -> float:
    return min(FIRST_PAUSE_S * (1 << min(failures, 16)), LONGEST_PAUSE_S)


def proxy_for(url: str) -> str | None:
    """The environment's proxy, except for this machine and its own network, which a proxy cannot reach."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        local = not ipaddress.ip_address(host).is_global
    except ValueError:
        local = "." not in host or host.endswith((".localhost", ".local", ".internal"))
    if local or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


@dataclass(frozen=True)
class Refusal:
    """An answer that reports an error."""

    status: int
    message: str
    param: object = None
    code: object = None

    @classmethod
    def read(cls, status: int, content: bytes) -> "Refusal":
        text, param, code = content.decode(errors="replace"), None, None
        error = parsed(content, object)
        if isinstance(error, dict):
            error = error.get("error") or error.get("detail") or error
        if isinstance(error, dict):
            param, code, error = error.get("param"), error.get("code"), error.get("message")
        if status == 200 and isinstance(code, int) and 400 <= code < 600:
            status = code
        return cls(status, error if isinstance(error, str) else text, param, code)

    @property
    def overflows(self) -> bool:
        blames_length = (
            self.param == "input_tokens"
            or self.code == "context_length_exceeded"
            or _OVERFLOW.search(self.message)
        )
        return self.status in (400, 413, 422) and bool(blames_length) and not self.crowded

    @property
    def crowded(self) -> bool:
        return _CROWDED in self.message

    @property
    def blames_n(self) -> bool:
        return self.status in (400, 422) and (self.param == "n" or bool(_BLAMES_N.search(self.message)))

    @property
    def context_length(self) -> int | None:
        return int(found[1]) if (found := _CONTEXT_LENGTH.search(self.message)) else None

    @property
    def prompt_may_fit(self) -> bool:
        """SGLang and older vLLMs refuse a prompt that leaves less than `max_tokens` of room."""
        return self.overflows and bool(_BLAMES_REPLY.search(self.message))

    def __str__(self) -> str:
        words = "".join(c if c.isprintable() else " " for c in self.message[:MESSAGE_CHARACTERS]).split()
        return f"answered {self.status}: {' '.join(words).rstrip('.') or 'no reason given'}"


class Fault(Exception):
    """A failure that another attempt may not meet. Its text follows the server's URL in a sentence."""


class Blank(Fault):
    """An empty reply from a server that counts no tokens, so the model may really have written nothing."""


class Busy(Fault):
    """A 408, a 429, a 5xx or an error of no stated kind, with the wait that the server asked for."""

    def __init__(self, refusal: Refusal, retry_after: str) -> None:
        super().__init__(str(refusal))
        self.refusal, self.wait_s = refusal, min(_seconds_until(retry_after), LONGEST_WAIT_S)
        self.asks_for_less = refusal.status in (429, 503) or refusal.crowded


class Silent(Fault):
    """The connection stood, and no answer came."""


class Transport:
    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key
        headers = {"Content-Type": "application/json"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT_S),
            headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(self, server: Server, route: str, body: bytes | None, silence_s: float) -> bytes | Refusal:
        """Gives up once the server has answered no request at all for `silence_s`: a queue is no stall."""
        loop, sent_at = asyncio.get_running_loop(), time.monotonic()
        alarm: asyncio.TimerHandle

        def check_silence() -> None:
            nonlocal alarm
            left_s = max(sent_at, server.answered_at) + silence_s - time.monotonic()
            if left_s > 0:
                alarm = loop.call_later(left_s, check_silence)  # noqa: F821, as the alarm is cancelled first
            else:
                deadline.reschedule(0)

        alarm = loop.call_later(silence_s, check_silence)
        method, url = "GET" if body is None else "POST", server.url + route
        try:
            async with (
                asyncio.timeout(None) as deadline,
                self._session.request(
                    method, url, data=body, proxy=server.proxy, allow_redirects=False
                ) as response,
            ):
                content = await response.read()
        except aiohttp.ClientResponseError as error:  # its own text quotes the proxy's URL
            raise Fault(f"does not speak HTTP as expected ({self._hide_key(error.message)!r})") from None
        except (aiohttp.ClientError, OSError) as error:
            if deadline.expired():
                raise Silent(f"answered nothing for {silence_s:g} s") from None
            reason = self._hide_key(str(error)) or type(error).__name__
            raise Fault(f"cannot be reached ({reason})") from None
        finally:
            alarm.cancel()
            del check_silence  # it refers to itself, and would keep the answer until the next full collection
        # A gateway may send its 200 before its provider fails. Other routes are ones that a server may lack.
        if response.status == 200 and not (route.endswith("/completions") and _is_only_an_error(content)):
            return content
        refusal = Refusal.read(response.status, content)
        refusal = replace(refusal, message=self._hide_key(refusal.message))
        if refusal.status in (200, 408, 429) or (refusal.status >= 500 and refusal.status != 501):
            raise Busy(refusal, response.headers.get("Retry-After", ""))
        return refusal

    def _hide_key(self, text: str) -> str:
        """Some servers quote a wrong key back."""
        return text.replace(self._api_key, "<API key>") if self._api_key else text


def parsed(content: bytes, shape: type[Shape]) -> Shape | None:
    """None for what is not JSON of this shape."""
    try:
        return msgspec.json.decode(content, type=shape)
    except _UNREADABLE:
        return None


def expected(content: bytes | str, shape: type[Shape], what: str) -> Shape:
    try:
        return msgspec.json.decode(content, type=shape)
    except _UNREADABLE as error:
        raise Fault(f"sent something other than {what} ({error})") from None


class _Envelope(msgspec.Struct):
    choices: object = None
    error: object = None
    kind: object = msgspec.field(name="object", default=None)


def _is_only_an_error(content: bytes) -> bool:
    envelope = parsed(content, _Envelope) if b'"error"' in content else None  # spares most a second parse
    return bool(envelope and not envelope.choices and (envelope.error or envelope.kind == "error"))


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    try:
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0.0)
    except (ValueError, OverflowError):
        return 0.0


def allow_connections(connections: int) -> None:
    """The usual soft limit of 1,024 is below the connections that three servers need."""
    count = connections + SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard > 0 else count, hard))
