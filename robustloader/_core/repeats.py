"""Counting incidents by cause, and choosing which of them are worth a warning."""

from __future__ import annotations

from collections import Counter

_MOST_CAUSES = 1000
_FILES_WARNED_OF = 5  # for each cause
_LONGEST_SILENCE = 600.0


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._files: dict[str, set[str | None]] = {}
        self._warned_at: dict[str, float] = {}

    def add(self, cause: str) -> int:
        """The count so far."""
        cause = self._bounded(cause)
        self._counts[cause] += 1
        return self._counts[cause]

    def is_worth_a_warning(self, cause: str, file: str | None, now: float) -> bool:
        """Warn at a cause's first incident in each of a few files, at its 10th, 100th..., or after ten minutes."""
        cause = self._bounded(cause)
        files = self._files.setdefault(cause, set())
        is_new_file = file not in files and len(files) < _FILES_WARNED_OF
        is_round = str(self._counts[cause]).rstrip("0") == "1"
        if is_new_file:
            files.add(file)
        elif not is_round and now - self._warned_at[cause] < _LONGEST_SILENCE:
            return False
        self._warned_at[cause] = now
        return True

    def _bounded(self, cause: str) -> str:
        return cause if len(self._counts) < _MOST_CAUSES or cause in self._counts else "other"
