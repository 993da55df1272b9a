"""How many requests one server gets at a time, learnt from what it refuses or is too slow for.

A refusal closes a gate for a pause, and each opening lets through a little more than the server took at the
last. That fits a quota of requests in a period. A cap on requests in flight frees a place whenever one ends,
so each answer also gives one request a pass through the closed gate, for as long as passes get served.
"""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass

SHORTEST_PAUSE_S, FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.02, 0.5, 30.0
HEADROOM = 1.1  # of an opening over the last
PASS_TRIAL_EVERY = 4  # openings, where passes have been refused
GROWTH = 0.5  # requests more in flight for each answer


@dataclass(frozen=True, slots=True)
class Permit:
    """Leave to send one request."""

    opening: int | None  # None if it passed a closed gate
    era: int  # how often the ceiling had fallen


class Pace:
    def __init__(self) -> None:
        self.strikes = 0  # openings since the last answer that ended with every request refused
        self.has_served = False
        self._first_strike_at = 0.0
        self._waiting: deque[asyncio.Future[Permit | None]] = deque()
        self._active = self._peak = self._era = 0
        self._window = self._ceiling = math.inf  # the second is what the server answers in time
        self._closed, self._pause_s = False, FIRST_PAUSE_S
        self._opening = self._taken = self._passes = 0
        self._was_fruitful = True
        self._burst = 0.0
        self._passes_work, self._tried_a_pass = True, False

    @property
    def refusing_s(self) -> float:
        """For how long the server has refused everything."""
        return time.monotonic() - self._first_strike_at if self.strikes else 0.0

    async def enter(self) -> Permit | None:
        """None once the server has refused everything, as the caller may know a better one."""
        waiter: asyncio.Future[Permit | None] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._admit()
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and waiter.result():
                self.leave()
            raise

    def leave(self) -> None:
        """Ends every turn, after `served`, `refused` or `overran` where one applies."""
        self._active -= 1
        self._admit()

    def served(self, turn: Permit) -> None:
        self.strikes, self.has_served = 0, True
        self._ceiling += 1 / self._ceiling
        self._passes_work |= turn.opening is None
        if not self._closed:
            self._window += GROWTH
        elif self._passes_work or (self._opening % PASS_TRIAL_EVERY == 0 and not self._tried_a_pass):
            self._passes, self._tried_a_pass = self._passes + 1, True

    def refused(self, turn: Permit, wait_s: float) -> None:
        if turn.opening is None:
            self._passes, self._passes_work = 0, False
        if turn.opening != self._opening:
            return
        self._taken -= 1
        if not self._closed:
            self._closed = True
            pause_s = wait_s if wait_s and self._was_fruitful else max(wait_s, self._pause_s)
            asyncio.get_running_loop().call_later(pause_s, self._open)
        if self._active == 1 and self._taken <= 0:
            if not self.strikes:
                self._first_strike_at = time.monotonic()
            self.strikes += 1
            while self._waiting:
                if not (waiter := self._waiting.popleft()).done():
                    waiter.set_result(None)

    def overran(self, turn: Permit) -> None:
        """Halves the requests in flight once, however many of them ran out of time together."""
        if turn.era == self._era:
            self._ceiling, self._peak = max(self._peak / 2, 1), 0
            self._era += 1

    def _open(self) -> None:
        # Without Retry-After, the pause settles where most openings find some quota.
        self._was_fruitful = self._taken > 0
        change = 0.95 if self._was_fruitful else 1.5
        self._pause_s = min(max(self._pause_s * change, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)
        self._burst = self._taken * HEADROOM if self._was_fruitful else self._burst / 2
        self._window = self._active + 1 + int(self._burst)
        self._closed, self._taken, self._passes = False, 0, 0
        self._opening, self._tried_a_pass = self._opening + 1, False
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._has_place():
            if (waiter := self._waiting.popleft()).done():
                continue
            if self._closed:
                self._passes -= 1
            else:
                self._taken += 1
            self._active += 1
            self._peak = max(self._peak, self._active)
            waiter.set_result(Permit(None if self._closed else self._opening, self._era))

    def _has_place(self) -> bool:
        allowed = self._passes > 0 if self._closed else self._active + 1 <= self._window
        return allowed and self._active + 1 <= self._ceiling
