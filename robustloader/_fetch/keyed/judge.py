"""Deciding on a map-style dataset's batches: substitutes for a whole batch, and a start at which nothing loads."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Hashable

from ..._faults.batch_rules import Ruling
from ..._faults.budget import Budget
from ..._faults.keys import identify
from ..._faults.records import WHOLE_BATCH, Failure
from ..._observe.loader_state import LoaderState, RecentKeys
from ..._observe.messages import original_error
from ..._observe.reporter import Reporter
from ..._text import count, show_key
from ..answers import Answer, Batch, BatchError, NoGoodSample, Undecided, Unreadable, as_flawed, faults_of
from ..failures import from_error
from ..judge import Judge, SideJobRunner, answer_of, recalled
from ..spec import LoaderSpec
from ..tasks import Fatal, Task

_RECENT_BATCHES = 8
# The search for a sample that loads goes on for the first of these, and for up to the second until it has tried enough.
_SECONDS_TO_SEARCH, _MOST_SECONDS_TO_SEARCH = 5.0, 30.0
_ENOUGH_KEYS = 32


class KeyedJudge(Judge):
    def __init__(
        self, spec: LoaderSpec, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any
    ) -> None:
        super().__init__(spec, loader_state, reporter, budget, sampler)
        self._has_workers = spec.workers > 0
        self._recent_keys = loader_state.recent_keys = RecentKeys()
        self._spares: deque[list[Any]] = deque(maxlen=_RECENT_BATCHES)  # the good keys of delivered batches
        self._controls: list[Any] = []  # a key from each of a few of those, ever further apart
        self._next_control = 0
        self._found: dict[int | None, Task] = {}  # by worker: a later batch that loaded, while none is delivered

    def resume(self, delivered: int, recent_keys: list[list[Any]]) -> None:
        super().resume(delivered, recent_keys)
        self._spares.extend(recent_keys)
        self._controls = [keys[0] for keys in recent_keys if keys]
        if recent_keys:
            self._loader_state.good_batch = recent_keys[-1]

    def prepare(self, task: Task) -> None:
        state = self._loader_state
        task.controls = self._controls
        if state.quarantine and not self._rules.raises:
            known, once = state.quarantine.screen(task.keys, self.epoch, time.monotonic(), self._has_workers)
            if known or once:
                task.known, task.job = known, task.job._replace(avoid=set(known), once=once)
        if state.takes_storage_for_up and not self._controls:
            task.job = task.job._replace(storage_is_up=True)

    def rule(self, task: Task, runner: SideJobRunner) -> Ruling:
        answer = task.answer
        if type(answer) is Batch and not (task.job.once or task.redrawn):
            self._budget.seen += len(task.keys)
            return self._deliver_keys(answer.content, task.keys, task.keys)
        answer = self._answer_of(task)
        if isinstance(answer, Undecided):
            answer = self._decide(task, answer, runner)
        if isinstance(answer, Unreadable) and not self._rules.raises:
            failure = from_error("error", answer.error.open())
            answer = self._redo(task, runner, "round trip", round_trip=True)
            if isinstance(answer, Batch) and not faults_of(answer).bad:
                answer = as_flawed(answer)
                answer.faults.cured = [(WHOLE_BATCH, failure)]
        if isinstance(answer, BatchError):
            return Ruling(error=self._error_of(task, answer))
        return self._rule_on_faults(task, answer, runner)

    def _error_of(self, task: Task, answer: BatchError) -> BaseException:
        if answer.position is not None:
            return self._to_raise(answer, self._reporter.origin(task.worker, task.keys[answer.position]))
        place = self._reporter.origin(task.worker) + (f", for samples {show_key(task.keys)}" if task.keys else "")
        if self._spares and 0 < len(task.keys) < min(map(len, self._spares)):
            place += (
                f". This batch has only {count(len(task.keys), 'sample')}, and the larger ones before it passed. If it "
                "is the short one at the end of the epoch, drop_last=True leaves it out"
            )
        return self._to_raise(answer, place)

    def _deliver_keys(self, batch: Any, keys: list[Any], good_keys: list[Any]) -> Ruling:
        """`keys` are those of the samples in the batch, substitutes included."""
        state = self._loader_state
        state.recent_keys = self._recent_keys  # another iterator may have been made since
        self._recent_keys.add(self._delivered, keys)
        if good_keys:
            state.good_batch = good_keys
            state.samples += len(good_keys)
            self._spares.append(good_keys)
            if self._delivered >= self._next_control:
                self._controls, self._next_control = [*self._controls, good_keys[0]], 2 * self._delivered
                state.latest_good = self._controls
                self._found.clear()
        return self._deliver(batch)

    def _rule_on_faults(self, task: Task, answer: Answer, runner: SideJobRunner) -> Ruling:
        failures, seen = _failures_of(task, answer), self._budget.seen + len(task.keys)
        if (error := self._refusal(task, failures)) is not None:
            return Ruling(error=error)
        batch, good_keys, stand_ins = None, [], {}
        if isinstance(answer, Batch):
            batch = answer.content
            good_keys = [key for position, key in enumerate(task.keys) if position not in failures]
            stand_ins = {position: task.keys[source] for position, source in as_flawed(answer).substitutes.items()}
        self._charge(task, failures, seen)
        if not isinstance(answer, Batch) and self._rules.replaces:
            batch, spare_keys = self._spare_batch(task, failures, runner)
            stand_ins = dict(enumerate(spare_keys))
        self._budget.seen = seen
        self._record(task, failures, stand_ins)
        self._record_cures(task, faults_of(answer), failures)
        if not isinstance(answer, Batch) and not stand_ins:
            return Ruling(dropped=True)
        self._substitutions.add(self._delivered, stand_ins)
        keys = [stand_ins.get(at, key) for at, key in enumerate(task.keys) if at in stand_ins or at not in failures]
        return self._deliver_keys(batch, keys, good_keys)

    # A batch in which nothing loaded, and whose worker had no control

    def _decide(self, task: Task, first: Undecided, runner: SideJobRunner) -> Answer:
        if self._controls and not task.controls:
            answer = self._redo(task, runner, "with controls")
            if not isinstance(answer, Undecided):
                return answer
        found = self._search(task, runner, in_same_worker=True)
        failure = next(iter(_failures_of(task, first).values()))
        if found is not None and found.worker == task.worker:  # so it loaded after these samples failed
            answer = self._redo(task, runner, "after a later batch", controls=(), storage_is_up=True)
        elif found is not None:
            answer = self._redo(task, runner, "with a later batch", controls=_lined_up(found)[:2])
        elif failure.is_unreachable and LoaderState.any_has_delivered:  # as at a first validation
            answer = self._redo(task, runner, "waiting", controls=[task.keys[0], task.keys[-1]])
        else:
            answer = first
        if isinstance(answer, Undecided):
            raise Fatal(self._nothing_loads(task, _failures_of(task, first)))
        return answer

    def _search(self, task: Task, runner: SideJobRunner, in_same_worker: bool) -> Task | None:
        """Go on through the sampler's batches for one that loads, if possible in this task's worker."""
        began, tried, failed = time.monotonic(), 0, set(map(identify, task.keys))
        for later in runner._later_tasks(task) if not self._has_found(task, in_same_worker) else ():
            if isinstance(later.answer, Batch):
                self._found.setdefault(later.worker, later)
                self._loader_state.has_loaded = True
            elif not isinstance(later.answer, (BatchError, NoGoodSample, Undecided)):
                self._answer_of(later)  # it ends the epoch
            else:
                keys = [key for position, key in enumerate(later.keys) if position not in later.known]
                tried += len(keys)
                failed.update(map(identify, keys))
            seconds = _SECONDS_TO_SEARCH if tried >= _ENOUGH_KEYS else _MOST_SECONDS_TO_SEARCH
            is_doomed = tried >= _ENOUGH_KEYS and len(failed) > self._budget.allowed + len(task.keys)
            if self._has_found(task, in_same_worker) or is_doomed or time.monotonic() - began > seconds:
                break
        return (in_same_worker and self._found.get(task.worker)) or next(iter(self._found.values()), None)

    def _has_found(self, task: Task, in_same_worker: bool) -> bool:
        return task.worker in self._found if in_same_worker else bool(self._found)

    def _redo(self, task: Task, runner: SideJobRunner, label: Hashable, **job: Any) -> Answer:
        """Make the task's own batch again. Samples that kill workers meanwhile are convicted in the task too."""
        job = {"controls": self._controls, "avoid": task.job.avoid, "once": task.job.once, "copies_first": True, **job}
        again = runner._run_side_job(task, label, task.keys, task.evidence, **job)
        task.convicted, task.redrawn = {**task.convicted, **again.convicted}, {**task.redrawn, **again.redrawn}
        task.over_budget |= again.over_budget
        task.avoid(again.convicted)
        return answer_of(again, self._reporter, self._options.recovery_timeout)

    def _nothing_loads(self, task: Task, failures: dict[int, Failure]) -> BaseException:
        position, failure = next(iter(failures.items()))
        return original_error(
            failure,
            f"Raised in {self._reporter.origin(task.worker, task.keys[position])}. No sample that was tried loaded, "
            "so none is blamed: the fault is in the code or the storage.",
        )

    # A batch with no good sample

    def _spare_batch(self, task: Task, failures: dict[int, Failure], runner: SideJobRunner) -> tuple[Any, list[Any]]:
        """A batch to stand in for it, and its keys.

        They come only from keys that the sampler gave, since others might be validation data or another rank's. They
        stay in their batches, since samples of different buckets may not collate together.
        """
        candidates = deque(self._spares)
        candidates.rotate(-self._delivered)
        found = None
        if not candidates:
            found = self._search(task, runner, in_same_worker=False)
        elif self._has_workers or task.job.seeds is not None:  # so making the next batch early changes nothing
            found = next(runner._later_tasks(task), None)
        if found is not None and isinstance(found.answer, Batch):
            if len(found.keys) == len(task.keys):  # a copy is better than a second load, which may edit stored arrays
                return runner._copy_of_batch(found), _lined_up(found)
            candidates = candidates or deque([_lined_up(found)])
        candidates.append(list(self._loader_state.good_batch))
        quarantine, failed = self._loader_state.quarantine, set(map(identify, task.keys))
        for number, batch in enumerate(candidates):
            usable = [key for key in batch if identify(key) not in failed and not quarantine.holds(key)]
            if not usable:
                continue
            keys = [usable[position % len(usable)] for position in range(len(task.keys))]
            spare = runner._run_side_job(task, ("spares", number), keys, None, controls=self._controls)
            if isinstance(answer := answer_of(spare, self._reporter, self._options.recovery_timeout), Batch):
                return answer.content, _lined_up(spare)
            failed.update(map(identify, keys))
        raise Fatal(self._nothing_loads(task, failures))


def _lined_up(task: Task) -> list[Any]:
    """The keys of the samples in the task's batch."""
    assert isinstance(task.answer, Batch)
    substitutes, bad = as_flawed(task.answer).substitutes, _failures_of(task, task.answer)
    return [task.keys[substitutes.get(at, at)] for at in range(len(task.keys)) if at in substitutes or at not in bad]


def _failures_of(task: Task, answer: Answer) -> dict[int, Failure]:
    known = {position: recalled(record) for position, record in task.known.items()}
    return dict(sorted({**known, **faults_of(answer).bad, **task.convicted}.items()))
