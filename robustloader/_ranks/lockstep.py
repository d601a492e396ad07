"""A vote before each batch, so that all ranks end an epoch, or fail, on the same step."""

from __future__ import annotations

import datetime
import time
import weakref
from enum import IntEnum
from typing import Any, Callable

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import RankFailed
from .._policy.hangs import FIRST_REPORT
from .._text import duration

_LONGEST_CAUSE = 2000
_PATIENCE = datetime.timedelta(days=1)  # a rank may be evaluating or saving; a dead one is noticed at once
_SLICE = datetime.timedelta(seconds=0.25)  # a wait inside gloo is deaf to Ctrl-C
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


class Vote(IntEnum):
    """The highest wins."""

    BATCH = 0
    END = 1
    FAILURE = 2


class Lockstep:
    def __init__(self, group: Any, report_wait: Callable[[str], None]) -> None:
        self._ranks = _torch.ranks_of(None if group is True else group)
        self._report_wait = report_wait
        self._tally = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._work: Any = None

    def _group(self) -> Any:
        """A gloo group of its own, so that its messages can't come between the model's.

        Unlike `new_group`, this needs no call from the ranks outside it.
        """
        groups = _groups.setdefault(dist.group.WORLD, {})
        if self._ranks not in groups:
            store = _torch.job_store(f"lockstep/{hash(self._ranks)}")
            place = self._ranks.index(dist.get_rank())
            groups[self._ranks] = dist.ProcessGroupGloo(store, place, len(self._ranks), _PATIENCE)
        return groups[self._ranks]

    def agree(self, vote: Vote, cause: str, check_time: Callable[[], None]) -> Vote:
        """Raises RankFailed for another rank's failure. If `check_time` raises, the vote stays open."""
        group = self._group()
        if self._work is None:
            self._tally[0] = int(vote)
            self._work = group.allreduce(self._tally, dist.ReduceOp.MAX)
        self._finish(check_time)
        result = Vote(int(self._tally))
        if result is Vote.FAILURE:
            causes = self._exchange(group, cause if vote is Vote.FAILURE else "")
            if vote is not Vote.FAILURE:
                raise RankFailed("; ".join(f"rank {rank} failed: {text}" for rank, text in causes if text))
        return result

    def _exchange(self, group: Any, cause: str) -> list[tuple[int, str]]:
        text = cause.encode(errors="replace")[:_LONGEST_CAUSE].ljust(_LONGEST_CAUSE)
        own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        everyones = [torch.empty_like(own) for _ in self._ranks]
        self._work = group.allgather([everyones], [own])
        self._finish(lambda: None)
        return [
            (rank, each.numpy().tobytes().decode(errors="ignore").strip()) for rank, each in zip(self._ranks, everyones)
        ]

    def _finish(self, check_time: Callable[[], None]) -> None:
        began, next_report = time.monotonic(), FIRST_REPORT
        while True:
            was_over = self._work.is_completed()
            try:
                self._work.wait(_SLICE)
                break
            except RuntimeError as error:
                if was_over:
                    self._work = None
                    raise RankFailed(f"another rank has gone, so the ranks can't stay in step: {error}") from error
            check_time()
            if (waited := time.monotonic() - began) > next_report:
                next_report *= 2
                self._report_wait(f"lockstep: waiting {duration(waited)} for the other ranks to ask for this batch.")
        self._work = None
