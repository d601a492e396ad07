"""How often a stream's `state_dict` may be called, given what the calls have cost."""

from __future__ import annotations

_SHARE = 0.02  # of the time, which `state_dict` may take
_NEGLIGIBLE = 0.0002  # seconds


class CheckpointPace:
    def __init__(self) -> None:
        self.next_at = 0.0
        self._longest = 0.0

    def note(self, began: float, seconds: float) -> None:
        """No call counts for more than the longest before it, since the process may have been paused during it."""
        cost = min(seconds, self._longest)
        self._longest = max(seconds, self._longest)
        self.next_at = began + cost / _SHARE if cost > _NEGLIGIBLE else 0.0
