"""Which of several servers gets a prompt."""

import ipaddress
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rollmill.engines.server.pace import Pace

PREFIX_CHARACTERS, PREFIX_TOKENS = 2048, 512
PREFIXES_REMEMBERED = 100_000
# A server keeps its prefix until it holds this much more than the idlest one does.
IMBALANCE_RATIO, IMBALANCE_REQUESTS = 1.25, 2
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0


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


class Router:
    """Prompts arrive sorted, so a new one shares most with the one before; a later turn, with its first."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.servers = [Server(url, proxy_for(url)) for url in urls]
        self._latest = self.servers[0]
        self._homes: dict[int, Server] = {}

    def choose(self, prompt: str | list[int], tried: Sequence[Server] = ()) -> Server:
        if len(self.servers) == 1:
            return self._latest
        now = time.monotonic()
        # A server that keeps failing is tried with one request at a time.
        working = [s for s in self.servers if s.benched_until <= now and not (s.failures and s.in_flight)]
        usable = [s for s in working if s not in tried] or working
        usable = usable or [min(self.servers, key=lambda server: (tried.count(server), server.failures))]
        prefix = hash(prompt[:PREFIX_CHARACTERS] if isinstance(prompt, str) else (*prompt[:PREFIX_TOKENS],))
        server = self._homes.get(prefix, self._latest)
        idlest = min(usable, key=lambda server: server.in_flight)
        if (
            server not in usable
            or server.in_flight >= idlest.in_flight * IMBALANCE_RATIO + IMBALANCE_REQUESTS
        ):
            server = idlest
        if len(self._homes) >= PREFIXES_REMEMBERED:
            self._homes.clear()
        self._homes[prefix] = self._latest = server
        return server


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
