"""The keys that fail before any has loaded in a call of `guarded`.

With no known good key to try, an outage looks like a run of bad keys. So the keys are kept until one loads, and are
loaded again if the storage proves to have been down.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Iterable, Iterator

from ..._core.rng_state import RngState
from ..._platform import generators


class FirstKeys:
    def __init__(self, keys: Iterable[Any]) -> None:
        self._keys = keys
        self._again: deque[Any] = deque()
        self._rng_before: RngState | None = None  # before the first key; None if drawing keys moves the generators
        self._rng_after: RngState | None = None  # after the latest key
        self.failed: list[Any] = []
        self.unchecked: list[Any] = []  # those that an outage would explain, if it can't be ruled out

    def __iter__(self) -> Iterator[Any]:
        for key in self._keys:
            yield key
            while self._again:
                yield self._again.popleft()

    def before_load(self) -> None:
        if not self.failed:
            self._rng_before = generators.capture()
        elif generators.capture() != self._rng_after:
            self._rng_before = None  # going back would draw the same keys twice

    def note_failed(self, key: Any, is_unchecked: bool) -> None:
        self.failed.append(key)
        self.unchecked += [key] * is_unchecked
        self._rng_after = generators.capture()

    def start_over(self, loaded_key: Any) -> None:
        """Give the failed keys again, then the one that loaded, with the random numbers of a run with no outage."""
        self._again.extend([*self.failed, loaded_key])
        if self._rng_before is not None:
            generators.restore(self._rng_before)
