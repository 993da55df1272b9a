"""One HTTP exchange, with every way that it can go wrong turned into a `Fault` or a `Refusal`."""

import asyncio
import contextlib
import re
import resource
import time
from dataclasses import replace
from email.utils import parsedate_to_datetime

import aiohttp

from rollmill.engines.server.routing import Server
from rollmill.engines.server.wire import Fault, Refusal, holds_only_an_error

CONNECT_TIMEOUT_S = 30
KEEPALIVE_S = 4  # vLLM closes a connection after 5 idle seconds
SPARE_FILES = 512
LONGEST_WAIT_S = 120.0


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
        if response.status == 200 and not (route.endswith("/completions") and holds_only_an_error(content)):
            return content
        refusal = Refusal.read(response.status, content)
        refusal = replace(refusal, message=self._hide_key(refusal.message))
        if refusal.status in (200, 408, 429) or (refusal.status >= 500 and refusal.status != 501):
            raise Busy(refusal, response.headers.get("Retry-After", ""))
        return refusal

    def _hide_key(self, text: str) -> str:
        """Some servers quote a wrong key back."""
        return text.replace(self._api_key, "<API key>") if self._api_key else text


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
