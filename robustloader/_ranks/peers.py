"""How an iterator coordinates with the other ranks, with or without lockstep."""

from __future__ import annotations

import logging
import time
from typing import Any, Callable

import torch.distributed as dist

from .._faults.batch_rules import BatchRules, Ruling
from .._faults.errors import LoaderError, RankFailed
from .._faults.hangs import FIRST_REPORT
from .._faults.pickled_error import add_note
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform import torch_internals
from .._text import duration, show_error
from .comparison import Comparison
from .connection import INTERFACE_ADVICE
from .failure_watcher import failure_watcher
from .lockstep import Ballot, Vote, vote_group_of

_LIKELY_CAUSES = "Another rank may be busy or stuck, or the network may be down."


def peers_for(lockstep: Any, rules: BatchRules, reporter: Reporter) -> InStep | Apart | None:
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if lockstep is not False:
        if not torch_internals.has_job_store():
            raise ValueError("lockstep needs torch's store, which the MPI backend lacks. Use gloo or NCCL.")
        return InStep(lockstep, reporter)
    if rules.may_drop_batches and reporter.is_first("skip"):
        reporter.report(
            "notice",
            'with on_error="skip", a rank that drops a batch takes fewer steps than the others, which then hang '
            'in a collective. Pass lockstep=True, or on_error="replace".',
        )
    return Apart() if torch_internals.has_job_store() else None


def comparison_for(loader_state: LoaderState) -> Comparison | None:
    if not torch_internals.has_job_store():
        return None
    if loader_state.comparison is None or not loader_state.comparison.watcher.is_current:
        loader_state.comparison = Comparison(dist.get_rank(), dist.get_world_size())
    comparison: Comparison = loader_state.comparison
    return comparison


def _cause_of(error: BaseException) -> str:
    return " ".join([show_error(error), *vars(error).get("__notes__", [])])


class Apart:
    """Without lockstep. It starts no collective, since the loader may be in use on this rank alone."""

    def __init__(self) -> None:
        self._failure_watcher = failure_watcher()
        self._failure_watcher.note_start(self)

    def settle(self, ruling: Ruling, check_time: Callable[[], None]) -> Ruling:
        if ruling.error is None or isinstance(ruling.error, StopIteration):
            self._failure_watcher.note_progress()
            if ruling.error is not None:
                self.leave()
        else:
            self._failure_watcher.note_failure(_cause_of(ruling.error))
        return ruling

    def leave(self) -> None:
        self._failure_watcher.note_end(self)


class InStep:
    def __init__(self, group: Any, reporter: Reporter) -> None:
        self._reporter = reporter
        self._vote_group = vote_group_of(group)
        self._name = object()
        self._step = 0
        self._has_ended = False

    def settle(self, ruling: Ruling, check_time: Callable[[], None]) -> Ruling:
        """Vote on this step. If another rank has failed, this rank's batch is kept for the next call."""
        if self._has_ended:
            return Ruling(error=StopIteration())
        error = ruling.error
        vote = Vote.BATCH if error is None else Vote.END if isinstance(error, StopIteration) else Vote.FAILURE
        began, next_report = time.monotonic(), FIRST_REPORT

        def meanwhile() -> None:
            nonlocal next_report
            advice = INTERFACE_ADVICE if self._vote_group.is_connecting else _LIKELY_CAUSES
            if vote is not Vote.FAILURE:  # a failure must reach the other ranks, even if it is a timeout
                try:
                    check_time()
                except LoaderError as cut_short:
                    add_note(cut_short, f"This rank was waiting for the other ranks' votes (lockstep). {advice}")
                    raise
            if (waited := time.monotonic() - began) > next_report:
                next_report *= 2
                self._reporter.report("stall", f"lockstep: waiting {duration(waited)} for the other ranks. {advice}")

        ballot = Ballot(self._name, self._step, vote, "" if error is None else _cause_of(error))
        try:
            result = self._vote_group.agree(ballot, meanwhile)
        except RankFailed as failure:
            return ruling if vote is Vote.FAILURE else Ruling(error=failure)
        self._step += 1
        if result is not Vote.END:
            return ruling
        self._has_ended = True
        if vote is Vote.BATCH:
            text = "lockstep: another rank has no more batches, so the epoch ends here for this one too."
            self._reporter.report("notice", text, level=logging.INFO)
        return Ruling(error=StopIteration())

    def leave(self) -> None:
        """Nothing to do: the other ranks find out at the next vote."""
