"""An `IterableDataset` as a source."""

from __future__ import annotations

import dataclasses
from collections import deque
from typing import Any, Callable, Hashable

from ..._faults.blame import DEATHS_WITHOUT_PROGRESS, Blame, Verdict
from ..._faults.budget import Budget, length_of
from ..._faults.errors import StreamDied
from ..._faults.keys import identify
from ..._faults.records import DEADLY_REASONS, Failure
from ..._observe import messages
from ..._observe.loader_state import LoaderState
from ..._observe.reporter import NO_KEY, Reporter
from ..assembly import Packaging
from ..heartbeat import USE_GUARDED, Heartbeat
from ..jobs import FindPosition, Job
from ..judge import recalled
from ..sampling import EpochSize
from ..source import Circumstances, Restoration, Source, WorkerPosition
from ..spec import LoaderSpec
from ..stream_history import BadKey, Setback
from ..tasks import Fatal, SavedWorker, Task
from .fetcher import StreamFetcher
from .judge import StreamJudge
from .seek import RESUMED


class StreamSource(Source):
    may_wait_for_data = True
    workers_hold_data = True
    has_keys = False

    def make_fetcher(self, heartbeat: Heartbeat, packaging: Packaging) -> StreamFetcher:
        heartbeat.follow(self.spec, has_state_to_lose=True)
        return StreamFetcher(self.spec, heartbeat, packaging)

    def make_judge(self, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any) -> StreamJudge:
        return StreamJudge(self.spec, loader_state, reporter, budget, sampler)

    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> StreamPosition:
        return StreamPosition(self.spec, worker, loader_state, reporter)

    def make_blame(self, loader_state: LoaderState, forked: bool) -> Blame:
        return Blame(loader_state.convictions, loader_state.has_loaded, forked, has_keys=False)

    def epoch_size(self, sampler: Any) -> EpochSize:
        return EpochSize(self.spec.dataset, batched=False)

    def batches_in_epoch(self, sampler: Any) -> int | None:
        length = length_of(self.spec.dataset)
        return -(-length // int(sampler.batch_size)) if length is not None and self.spec.batched else length


class StreamPosition(WorkerPosition):
    """A worker's place in a stream: the history of what it has delivered, which a new process replays."""

    def __init__(self, spec: LoaderSpec, worker: int, loader_state: LoaderState, reporter: Reporter) -> None:
        super().__init__(spec, worker, loader_state, reporter)
        self._cause: Failure | None = None  # why the last process ended
        self._is_from_a_saved_state = False
        self._setback: Setback | None = None
        self._latest_epoch = self._lost_epoch = -1  # of its jobs: now, and when all the workers last ended
        self._deadly_items: tuple[Failure, ...] = ()  # as in `FindPosition`
        self._deadly_keys: list[BadKey] = []  # keys of `guarded` that have killed workers in this epoch

    def begin_epoch(self) -> None:
        self._deadly_keys.clear()
        self._loader_state.first_takers.clear()

    def advance(self, task: Task) -> None:
        super().advance(task)
        if task.progress is not None:
            self._deadly_items, self._is_from_a_saved_state, self._setback = (), False, None
            state = self._loader_state
            if task.progress.controls:  # not only in its turn, since a new worker may need them before that
                state.latest_good = [*task.progress.controls, *state.latest_good][:8]
            self._check_takers(task.progress.step[0] == task.progress.size)

    def _check_takers(self, is_first: bool) -> None:
        """Workers that take the same keys of `guarded` share out its items, and passing over keys would shift those."""
        history, takers = self.saved.history, self._loader_state.first_takers
        for digest in [*(history.taken or ()), *history.open_keys] if is_first else ():
            takers.setdefault(digest, set()).add(self._worker)
            self._loader_state.workers_share_keys |= len(takers[digest]) > 1
        if self._loader_state.workers_share_keys:
            history.taken = None

    def load(self, saved: SavedWorker) -> None:
        super().load(saved)
        if saved.history.epoch >= 0 or saved.history.end_state:
            self._cause, self._is_from_a_saved_state = RESUMED, True

    def interrupt(self, cause: Failure) -> None:
        self._cause = cause

    def note_job(self, job: Job) -> None:
        self._latest_epoch = job.epoch

    def note_all_ended(self) -> BaseException | None:
        self._lost_epoch = self._latest_epoch
        return None

    def set_back(self, setback: Setback) -> None:
        self._cause, self._setback = setback.failure, setback

    @property
    def may_give_up_turns(self) -> bool:
        return self.saved.history.never_ends or self._spec.options.stream_recovery == "restart"

    def restore(self, send: Callable[[object], None], next_job: tuple[Job, Any] | None) -> Restoration:
        if self._cause is None:
            return super().restore(send, next_job)
        if next_job is None:
            return Restoration.LATER
        state = self._loader_state
        self._check_takers(is_first=False)
        job = next_job[0]._replace(bad_keys=self.bad_keys(), controls=state.latest_good, has_loaded=state.has_loaded)
        facts = (self.saved.rng, self.saved.history, self._cause, self._deadly_items, self._is_from_a_saved_state)
        send(FindPosition(job, next_job[1], *facts, self._setback, may_have_begun=job.epoch <= self._lost_epoch))
        return Restoration.ASKED

    def known(self) -> dict[str, Any]:
        return {"controls": self._loader_state.latest_good}

    def bad_keys(self) -> list[BadKey]:
        quarantine, known = self._loader_state.quarantine, []
        for record, after, _ in quarantine.entries():
            if after is not None:
                stands = quarantine.is_accepted(record.key) or (
                    record.reason in DEADLY_REASONS and not self._spec.workers
                )
                known.append(BadKey(record.key, dataclasses.replace(recalled(record), after=after), not stands, True))
        return [*known, *self._deadly_keys]

    def key_at(self, task: Task, position: int) -> Any:
        return NO_KEY  # only `guarded` has keys, and those arrive in `Death.note`

    def weigh(self, circumstances: Circumstances, blame: Blame) -> Verdict:
        death, key = circumstances.death, circumstances.key
        if key is NO_KEY:
            return blame.judge(death, circumstances.evidence, _suspect_in(circumstances), None)
        entry = self._loader_state.quarantine.entry_of(key)
        is_quarantined = entry is not None and entry.after == death.items
        return blame.judge(death, circumstances.evidence, _suspect_in(circumstances), identify(key), is_quarantined)

    def act_on(self, verdict: Verdict, circumstances: Circumstances, pending: deque[Task]) -> str:
        death, _, key, had_work, _ = circumstances
        options, evidence, suspect = self._spec.options, circumstances.evidence, _suspect_in(circumstances)
        if evidence is not None and verdict in (Verdict.REDRAW, Verdict.CONVICT):
            is_again = verdict is Verdict.CONVICT and len(evidence.deaths[suspect]) > 1
            failure = messages.failure_of(evidence.typical_death(suspect), is_again)
            failure = dataclasses.replace(failure, after=death.items)
            if verdict is Verdict.REDRAW:
                self._deadly_keys.append(BadKey(key, failure, deaths=evidence.attempts[suspect]))
            elif key is not NO_KEY and not options.rules.raises:
                self._deadly_keys.append(BadKey(key, failure))
            else:
                self._deadly_items += (messages.failure_of(death, again=False),)
                self._redraw(self.saved.history.position + death.position, failure)
        if had_work and options.stream_recovery == "raise":
            why = 'stream_recovery="raise" recovers nothing.'
        elif len(self._deadly_items) >= DEATHS_WITHOUT_PROGRESS:
            tries = len(self._deadly_items)
            why = f"One batch has killed its worker with {tries} sets of random numbers. {USE_GUARDED}"
        else:
            return "Restarted."
        text = f"{self._reporter.origin(self._worker, key)}: {messages.describe(death)}. {why}\n{death.stack}"
        raise Fatal(StreamDied(text.rstrip()))

    def _redraw(self, position: int, failure: Failure) -> None:
        """Give the item new random numbers in the next process."""
        history = self.saved.history
        setback = self._setback or Setback(failure, history.position, (), redraws=history.redraws)
        self._setback = setback._replace(redraws={**setback.redraws, position: len(self._deadly_items)})


def _suspect_in(circumstances: Circumstances) -> Hashable:
    key = circumstances.key
    return circumstances.death.position if key is NO_KEY else ("key", identify(key))
