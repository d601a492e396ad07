"""How long to wait before trying again."""

from __future__ import annotations

import random

_LONGEST_WAIT = 5.0
_jitter = random.SystemRandom()  # leaves the user's generator alone, and differs between ranks


def retry_pause(failed_tries: int) -> float:
    """The pause before a sample's next try: short, since the whole batch waits."""
    return float(min(0.02 * 4 ** min(failed_tries - 1, 4), 1.0))


class Backoff:
    """Exponential backoff for one recovery, which may go `limit` seconds without progress."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.since: float | None = None
        self.tries = 0

    def next_wait(self, now: float) -> float | None:
        """Seconds until the next try, or None if the time is up. The last try falls on the limit."""
        if self.since is None:
            self.since = now
        left = self.since + self._limit - now
        if left <= 0 and self.tries > 0:
            return None
        self.tries += 1
        wait = min(0.05 * 2.0 ** min(self.tries - 1, 10), _LONGEST_WAIT, self._limit / 8)
        return max(0.0, min(wait * _jitter.uniform(0.5, 1.0), left))

    def time_left(self, now: float) -> float:
        return self._limit if self.since is None else max(0.0, self.since + self._limit - now)

    def reset(self) -> None:
        self.since = None
        self.tries = 0
