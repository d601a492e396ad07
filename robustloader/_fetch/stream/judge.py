"""Ruling on a stream's batches. Samples are identified by position, or by the keys given to `guarded`."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Hashable

import torch.distributed as dist

from ..._faults.batch_rules import Ruling
from ..._faults.errors import StreamBroken, TooManyBadSamples
from ..._faults.keys import identify
from ..._faults.records import FAILURES_BEFORE_SEARCH, LONGEST_BAD_START, Failure
from ..._observe.messages import original_error
from ..._platform import torch_internals
from ..answers import (
    Answer,
    Batch,
    BatchError,
    FlawedBatch,
    NeverYielded,
    NoGoodSample,
    StreamProgress,
    TooManyBadKeys,
    faults_of,
)
from ..heartbeat import USE_GUARDED
from ..incidents import NEIGHBOUR, RESAMPLED
from ..judge import Judge, SideJobRunner
from ..stream_history import Step
from ..tasks import Fatal, Task

_SECONDS_FOR_A_BAD_START = 6.0
# A random sampler may fail in up to this share of its draws. It is far enough above a half that a sampler which fails
# half of the time won't reach it by chance.
_MOST_FAILED_DRAWS = 0.65
_FAILED_DRAWS_TO_JUDGE = 200
_KEYS_TO_JUDGE = 40
_RECENT_DRAWS = 4000
_NO_PROGRESS = StreamProgress((0,), 0)


class _BadStart:
    """The bad batches from before anything loaded."""

    def __init__(self) -> None:
        self.batches: list[tuple[Task, dict[int, Failure]]] = []
        self._keys: set[Hashable] = set()
        self._began = time.monotonic()

    def add(self, task: Task, failures: dict[int, Failure]) -> None:
        self.batches.append((task, failures))
        self._keys.update(identify(task.keys[position]) for position in failures)

    @property
    def is_hopeless(self) -> bool:
        is_late = time.monotonic() - self._began > _SECONDS_FOR_A_BAD_START
        return len(self._keys) >= (FAILURES_BEFORE_SEARCH if is_late else LONGEST_BAD_START)


class StreamJudge(Judge):
    _keys_met = _bad_keys_met = 0  # by `guarded`
    _first_key: int | None = None  # its digest
    _next_comparison = 0
    _held: _BadStart | None = None
    _good_draws = _failed_draws = 0  # a random sampler's recent draws

    def prepare(self, task: Task) -> None:
        task.controls = self._loader_state.latest_good
        if self._loader_state.workers_share_keys:
            task.job = task.job._replace(shares_keys=True)

    def _compare_keys_with_other_ranks(self, task: Task, progress: StreamProgress) -> None:
        """After ever more of the first worker's batches, since the other ranks may be behind."""
        if not task.worker and progress.size:
            step = Step(*progress.step)
            if step.position == progress.size:
                self._first_key = next(iter([*step.taken, *step.facts.get("open_keys", ())]), None)
            if self._first_key is not None and step.position >= self._next_comparison:
                self._next_comparison = 2 * step.position
                self._loader_state.workers_share_keys |= is_taken_by_two_ranks(self.epoch, self._first_key)

    def rule(self, task: Task, runner: SideJobRunner) -> Ruling:
        answer, progress = self._answer_of(task), task.progress or _NO_PROGRESS
        state = self._loader_state
        for cause, what_was_done in progress.inexact:
            self._incidents.record_inexact(task, f"{cause.summary.rstrip('.')}. {what_was_done}", what_was_done)
        if progress.replay_seconds > self._options.recovery_timeout:
            state.timings.replay_seconds = max(progress.replay_seconds, state.timings.replay_seconds)
        if isinstance(answer, NeverYielded):
            raise Fatal(self._never_yielded_error(task, answer.failure))
        if progress.keys_met or self._first_key is not None:
            self._compare_keys_with_other_ranks(task, progress)
        self._good_draws += progress.size
        if progress.failed_draws or self._good_draws > _RECENT_DRAWS:
            self._settle_redraws(task, progress)
        if isinstance(answer, BatchError):
            return Ruling(error=self._to_raise(answer, self._reporter.origin(task.worker)))
        if progress.controls and task.worker is None:  # a worker's are taken as they arrive
            state.latest_good = [*progress.controls, *state.latest_good][:8]
        state.has_loaded |= isinstance(answer, Batch) or (isinstance(answer, TooManyBadKeys) and answer.has_loaded)
        self._budget.seen += progress.size
        self._keys_met += progress.keys_met
        state.samples += progress.size
        has_faults = isinstance(answer, (FlawedBatch, NoGoodSample, TooManyBadKeys))
        if has_faults or progress.key_reports or progress.stand_ins or self._held:
            error = self._settle_faults(task, answer, progress)
            if error is not None:
                return Ruling(error=error)
        return self._deliver(answer.content) if isinstance(answer, Batch) else Ruling(dropped=True)

    def _is_keyed_by_position(self, failure: Failure) -> bool:
        return failure.after is None  # only `guarded` sets `after`

    def finish(self) -> None:
        if self._held:
            raise Fatal(self._hopeless())
        self._check_share_of_keys()

    def _check_share_of_keys(self) -> None:
        """A key may stand for a whole shard, so the usual floor of `max_bad` could be most of the data."""
        share, met, bad = self._options.max_bad, self._keys_met, self._bad_keys_met
        if isinstance(share, float) and bad > max(met // 2, share * met):
            raise Fatal(self._too_many(f"{bad} of the {met} keys given to guarded were bad, which is over half"))

    def _settle_redraws(self, task: Task, progress: StreamProgress) -> None:
        """Count a random sampler's failed draws.

        Failures in one file count as one bad sample, so `max_bad` alone would let nearly every draw fail.
        """
        self._failed_draws += len(progress.failed_draws)
        if progress.failed_draws:
            self._loader_state.has_loaded = True  # it takes good draws to show that a stream is a random sampler
            task.keys = [
                failure.likely_file or (task.worker or 0, position) for position, failure in progress.failed_draws
            ]
            failures = dict(enumerate(failure for _, failure in progress.failed_draws))
            self._charge(task, failures, self._budget.seen)
            self._record(task, failures, dict.fromkeys(failures, RESAMPLED))
            failed, draws = self._failed_draws, self._failed_draws + self._good_draws
            if failed > max(_FAILED_DRAWS_TO_JUDGE, self._budget.allowed, _MOST_FAILED_DRAWS * draws):
                error = TooManyBadSamples(
                    f"{self._reporter.origin(task.worker)}: {failed} of the random sampler's last {draws} draws "
                    f"failed, the latest with {failures[len(failures) - 1].line}. Repair its files "
                    "(loader.health.quarantine lists them), or pass max_bad=None to draw again without limit."
                )
                error.__cause__ = failures[len(failures) - 1].error.open()
                raise Fatal(error)
        if self._good_draws > _RECENT_DRAWS:
            self._good_draws, self._failed_draws = self._good_draws // 2, self._failed_draws // 2

    def _never_yielded_error(self, task: Task, failure: Failure) -> BaseException:
        origin = self._reporter.origin(task.worker)
        if not self._loader_state.has_loaded:
            return original_error(failure, f"Raised in {origin}, whose stream has never yielded.")
        advice = f"Check that its storage is up. If it is, the first record is bad. {USE_GUARDED}"
        advice = advice if failure.is_unreachable else USE_GUARDED
        error = StreamBroken(f"{origin}: its stream fails before its first item: {failure.summary}. {advice}")
        error.__cause__ = failure.error.open()
        return error

    def _settle_faults(self, task: Task, answer: Answer, progress: StreamProgress) -> BaseException | None:
        """Returns an error if one is to be raised in place of the batch."""
        first = progress.step[0] - progress.size
        gave_up = isinstance(answer, TooManyBadKeys)
        task.keys = [(task.worker or 0, first + position) for position in range(progress.size)]
        failures = dict(faults_of(answer).bad)
        stand_ins: dict[int, Any] = dict.fromkeys(progress.stand_ins, NEIGHBOUR)
        if isinstance(answer, FlawedBatch):
            stand_ins.update((position, task.keys[source]) for position, source in answer.substitutes.items())
        substituted = list(stand_ins)
        self._record_cures(task, faults_of(answer), failures)
        for report in answer.keys if isinstance(answer, TooManyBadKeys) else progress.key_reports:
            if report.kind == "cured":
                self._incidents.record_cure(task, report.key, report.failure)
            elif report.kind == "redrawn":
                self._record_redraw(task, report.key, report.failure)
            elif report.kind == "inexact":
                self._incidents.record_inexact(task, "a key loaded out of turn, so later random numbers differ.")
            elif report.kind == "healed":
                self._incidents.record_healing(task, report.key)
            else:  # a bad key gets a position after the batch's own
                failures[len(task.keys)] = report.failure
                self._bad_keys_met += not self._loader_state.quarantine.is_accepted(report.key)
                if report.replaced:
                    stand_ins[len(task.keys)] = NEIGHBOUR
                task.keys.append(report.key)
        if (error := self._refusal(task, failures, bool(substituted))) is not None:
            if gave_up:
                raise Fatal(error)
            return error
        self._substitutions.add(self._delivered, substituted)
        if not self._loader_state.has_loaded:
            if failures:
                self._held = self._held or _BadStart()
                self._held.add(task, failures)
            if self._held is not None and (self._held.is_hopeless or gave_up):
                raise Fatal(self._hopeless())
            return None
        held, self._held = self._held, None
        for earlier, its in held.batches if held else ():
            self._charge(earlier, its, self._budget.seen)
            self._record(earlier, its, {})
        task.over_budget = gave_up
        self._charge(task, failures, self._budget.seen)
        self._record(task, failures, stand_ins)
        if self._keys_met > _KEYS_TO_JUDGE and self._budget.epoch_size is None:  # the stream may never end
            self._check_share_of_keys()
        return None

    def _hopeless(self) -> BaseException:
        assert self._held is not None
        task, failures = self._held.batches[0]
        position, failure = next(iter(failures.items()))
        origin = self._reporter.origin(task.worker, task.keys[position])
        return original_error(failure, f"Raised in {origin}. Nothing has loaded, so nothing is quarantined.")


# Finding out whether ranks give the same keys to `guarded`. They then share out its items, which skipping keys shifts.


def is_taken_by_two_ranks(epoch: int, first_key: int) -> bool:
    """Says that this rank's epoch began with the key of this digest. It never waits, so ask again later."""
    if not torch_internals.has_job_store():
        return False
    with contextlib.suppress(RuntimeError):  # the store's host may have finished
        store, name, rank = torch_internals.job_store("first keys"), f"{epoch}/{first_key}", str(dist.get_rank())
        first = store.compare_set(name, "", rank).decode()
        if first != rank:
            store.set(name, "several")
            return True
    return False
