"""The dispatcher against quotas, on a simulated clock, so that an hour takes no time."""

import asyncio
import math
import selectors
from types import SimpleNamespace

import pytest

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError
from rollmill.engines.server import dispatch, pace
from rollmill.engines.server.transport import Busy, Refusal

ROUND_TRIP_S = 0.005
IN_FLIGHT = 384


class Clock(selectors.DefaultSelector):
    """Jumps to the next timer instead of waiting for it."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every request is waiting, and nothing will wake one"
        self.now += timeout
        return []


class Quota:
    """`size` requests in each `period_s` ("window"), refilled evenly ("bucket"), or at once ("cap")."""

    def __init__(self, kind, size, period_s, latency_s, *, says_when):
        self.kind, self.size, self.period_s, self.latency_s = kind, size, period_s, latency_s
        self.says_when, self.left, self.seen_at = says_when, size, 0.0
        self.served = self.refused = self.active = 0

    def shortest_s(self, requests):
        if self.kind == "cap":
            return requests / self.size * self.latency_s
        return (requests - self.size) / self.size * self.period_s + self.latency_s

    def wait_s(self, now):
        since, self.seen_at = self.seen_at, now
        if self.kind == "cap":
            return 0 if self.active < self.size else 1
        if self.kind == "bucket":
            self.left = min(self.size, self.left + (now - since) * self.size / self.period_s)
            return max(1 - self.left, 0) * self.period_s / self.size
        if now // self.period_s > since // self.period_s:
            self.left = self.size
        return 0 if self.left >= 1 else self.period_s - now % self.period_s

    async def send(self, *_):
        await asyncio.sleep(ROUND_TRIP_S)
        if wait_s := self.wait_s(asyncio.get_running_loop().time()):
            self.refused += 1
            raise Busy(Refusal(429, "Slow down."), str(math.ceil(wait_s)) if self.says_when else "")
        self.left, self.active = self.left - 1, self.active + 1
        await asyncio.sleep(self.latency_s)
        self.served, self.active = self.served + 1, self.active - 1
        return b""


def run_job(quota, requests, monkeypatch):
    """Returns the simulated seconds."""
    clock, left = Clock(), iter(range(requests))
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    for module in (dispatch, pace):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=loop.time))
    monkeypatch.setattr(dispatch, "Transport", lambda key: quota)
    model = Model(engine="server", url="http://127.0.0.1", served_name="m", revision="1", chat_format="qwen")
    dispatcher = dispatch.Dispatcher(model, model.urls, None)

    async def work():
        for _ in left:
            await dispatcher.post("/v1/completions", {}, "", bytes)

    async def main():
        await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(main())
    return clock.now


@pytest.mark.parametrize("says_when", [True, False], ids=["retry-after", "silent"])
@pytest.mark.parametrize(
    ("kind", "size", "period_s", "latency_s", "requests"),
    [
        ("bucket", 10, 1, 0.01, 100),
        ("bucket", 20, 1, 0.01, 400),
        ("bucket", 20, 1, 1.5, 400),
        ("bucket", 600, 60, 5, 3000),
        ("window", 3, 1, 0.01, 100),
        ("window", 20, 1, 0.2, 400),
        ("window", 100, 5, 0.5, 1000),
        ("window", 600, 60, 5, 6000),
        ("cap", 1, None, 0.3, 100),
        ("cap", 8, None, 0.4, 400),
        ("cap", 8, None, 200, 100),
    ],
)
def test_a_steady_quota_is_used_without_hammering(
    kind, size, period_s, latency_s, requests, says_when, monkeypatch
):
    quota = Quota(kind, size, period_s, latency_s, says_when=says_when)
    seconds = run_job(quota, requests, monkeypatch)
    assert quota.served == requests
    assert quota.refused <= 2 * requests
    assert quota.shortest_s(requests) / seconds >= 0.8


@pytest.mark.parametrize("says_when", [True, False])
def test_a_quota_that_is_spent_for_good_fails_the_job(says_when, monkeypatch):
    quota = Quota("window", 10, 10**6, 1, says_when=says_when)
    with pytest.raises(InfrastructureError, match=r"429: Slow down.*Gave up"):
        run_job(quota, 50, monkeypatch)
    assert quota.served == 10
