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
from rollmill.engines.server.refusals import Refusal

Shape = TypeVar("Shape")

CONNECT_TIMEOUT_S = 30
KEEPALIVE_S = 4  # vLLM closes a connection after 5 idle seconds
SPARE_FILES = 512
LONGEST_WAIT_S = 120.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


@dataclass(eq=False, slots=True)
class Server:
    url: str
    proxy: str | None
    headers: dict[str, str] = field(default_factory=dict)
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


class Fault(Exception):
    """A failure that another attempt may not meet. Its text follows the server's URL in a sentence."""


class Unusable(Fault):
    """An answer that came whole, but holds no completions."""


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
                    method, url, data=body, headers=server.headers, proxy=server.proxy, allow_redirects=False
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
        if refusal.may_pass:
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
