"""Telling the user: the log, and `on_event`."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

from .._faults.keys import identify
from .._faults.records import Failure, Notice
from .._text import lines, show_key, without_secrets
from .dataset_identity import underlying_key
from .event_file import NO_KEY as NO_KEY
from .event_log import EventLog

logger = logging.getLogger("robustloader")
_NO_FAULT = ("notice", "stall", "memory", "failure", "check", "autotune")
_ONE_WARNING_FOR_A_CAUSE = ("quarantine", "retry", "redraw", "recycle", "inexact")

_MAY_CHANGE_A_BATCH = ("quarantine", "substitute", "skip", "resample", "redraw", "inexact")
_MOST_CAUSES = 1000
_FILES_WARNED_OF = 5  # for each cause
_LONGEST_SILENCE = 600.0


@dataclass(frozen=True)
class Event:
    time: float
    kind: str
    rank: int
    worker: int | None
    key: Any
    message: str
    details: dict[str, Any] = field(repr=False)


class Reporter:
    def __init__(self, rank: int, on_event: Callable[[Event], object] | None, reported: Tally) -> None:
        self._rank = rank
        self.on_event = on_event
        self._reported = reported
        self.had_fault = False
        self.on_recovery: Callable[[float], None] | None = None  # given the seconds that an outage was waited for
        self.finding: str | None = None  # from a check for wrong data, until the iterator has acted on it
        self.latest_change: str | None = None  # the message of a fault that may have changed the next batch
        self.event_log: EventLog | None = None
        self.subset_indices: list[Sequence[Any]] = []

    def dataset_key(self, key: Any) -> Any:
        """The key in the dataset behind any Subsets; None if there are none."""
        with contextlib.suppress(LookupError, TypeError):
            return identify(underlying_key(self.subset_indices, key)) if self.subset_indices else None
        return None

    def origin(self, worker: int | None = None, key: Any = NO_KEY) -> str:
        where = f"rank {self._rank}" if worker is None else f"rank {self._rank} worker {worker}"
        if key is NO_KEY:
            return where
        own_key = self.dataset_key(key)
        underlying = "" if own_key is None else f" ({show_key(own_key)} in the underlying dataset)"
        return f"{where} sample {show_key(key)}{underlying}"

    def is_first(self, what: str) -> bool:
        """True only the first time, for a message that is logged once in a loader's life."""
        return self._reported.add(what) == 1

    def report(
        self,
        kind: str,
        text: str,
        worker: int | None = None,
        key: Any = NO_KEY,
        *,
        level: int = logging.WARNING,
        cause: str = "",
        traceback: str = "",
        group: str | None = None,
        **details: Any,
    ) -> None:
        """Log one line and emit an event. The first incident with a given `cause` has a traceback, and repeats a count.

        Incidents that samples cause can come by the thousand, so most of their repeats are logged at INFO.
        """
        if kind == "recovered" and self.on_recovery is not None:
            self.on_recovery(details.get("waited", 0.0))
        is_quiet_resumption = kind == "stream" and level < logging.WARNING
        self.had_fault |= kind not in _NO_FAULT and not is_quiet_resumption
        message = logged = f"{self.origin(worker, key)}: {without_secrets(text)}"
        if kind in _MAY_CHANGE_A_BATCH:
            self.latest_change = message
        number = self._reported.add(f"{kind} {cause}") if cause and level >= logging.WARNING else 1
        is_from_a_sample = kind in _ONE_WARNING_FOR_A_CAUSE or (kind == "restart" and details.get("reason"))
        if is_from_a_sample and not self._reported.is_worth_a_warning(f"{kind} {cause}", group, time.monotonic()):
            level = min(level, logging.INFO)
        if number > 1:
            logged += f" (number {number} of this kind)"
        elif traceback and level >= logging.WARNING:
            logged += "\n" + lines(traceback)
        logger.log(level, "%s", logged, extra={"kind": kind})
        if cause:
            details["cause"] = cause
        if self.event_log is not None:
            self.event_log.write(kind, message, worker, key, **details, traceback=(number == 1 and traceback) or None)
        if self.on_event is None:
            return
        if traceback:
            details["traceback"] = traceback
        try:
            self.on_event(
                Event(time.time(), kind, self._rank, worker, None if key is NO_KEY else key, message, details)
            )
        except Exception:
            if self.is_first("on_event"):
                logger.exception("%s: on_event raised. Loading continues; this error is not repeated.", self.origin())

    def say(self, text: str) -> None:
        self.report("notice", text)

    def report_failure(
        self, kind: str, failure: Failure, action: str, worker: int | None, key: Any = NO_KEY, **details: Any
    ) -> None:
        if failure.candidates:
            details["candidates"] = list(failure.candidates)
        self.report(
            kind,
            f"{failure.line.rstrip('.')}. {action} {failure.hint}".rstrip(),
            worker,
            key,
            cause=failure.kind,
            traceback=failure.traceback,
            reason=failure.reason,
            error=failure.summary,
            group=failure.sole_file,
            file=failure.file,
            **details,
        )

    def report_finding(self, check: str, text: str, worker: int | None = None) -> None:
        named = f"{text} (check: {check})"
        self.finding = self.finding or f"{self.origin(worker)}: {named}"
        if self.is_first(f"check {check}"):
            self.report("check", named, worker, check=check, finding=text)

    def report_notice(self, notice: Notice, worker: int | None = None) -> None:
        if notice.check:
            self.report_finding(notice.check, notice.text, worker)
        elif notice.waited:
            self.report(notice.kind, notice.text, worker, waited=notice.waited)
        elif notice.failure is not None:
            self.report_failure(notice.kind, notice.failure, notice.text, worker)
        else:
            self.report(notice.kind, notice.text, worker, level=logging.INFO if notice.quiet else logging.WARNING)


class Tally:
    """Counting incidents by cause, and choosing which of them are worth a warning."""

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
