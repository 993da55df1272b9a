"""The requests that wait for a place among those in flight."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_Waiter = tuple[str | list[int], asyncio.Future[None]]


class SortedQueue:
    """A semaphore that serves all who wait in the order of their prompts, and then all who came meanwhile.

    A later stage's prompts arrive as replies end, with those of many schemas mixed. Sorted, they reach the
    server while it still holds what they share.
    """

    def __init__(self, places: int) -> None:
        self._free = places
        self._sorted: deque[_Waiter] = deque()
        self._newer: list[_Waiter] = []

    @asynccontextmanager
    async def place_for(self, prompt: str | list[int]) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            self._newer.append((prompt, granted := asyncio.Future[None]()))
            try:
                await granted
            except asyncio.CancelledError:
                if not granted.cancelled():
                    self._hand_on()
                raise
        try:
            yield
        finally:
            self._hand_on()

    def _hand_on(self) -> None:
        while self._sorted or self._newer:
            if not self._sorted:
                self._newer.sort(key=lambda each: (isinstance(each[0], str), each[0]))
                self._sorted, self._newer = deque(self._newer), []
            if not (granted := self._sorted.popleft()[1]).done():
                granted.set_result(None)
                return
        self._free += 1
