"""Running the user's code where the supervisor can see it, and the signals that unwind a fetcher."""

from __future__ import annotations

import os
import time
from typing import Any, Callable

import torch

from .._faults import causes
from .._faults.backoff import Backoff
from .._faults.errors import StreamBroken
from .._faults.pickled_error import PickledError, add_note
from .._faults.records import ON_A_SAMPLE, Failure, Notice, Phase
from .._platform import torch_internals
from .._platform.system import handlers_code
from .._text import duration
from .._transport.status_page import (
    BATCHES,
    BEAT,
    DRAWS,
    FIRST_ITEM,
    GOOD_KEY,
    HAS_HUNG,
    HAS_LIMIT,
    ITEMS,
    NONE_LOADS,
    NOTE,
    PASSED,
    PHASE,
    POSITION,
    SLOWEST,
    STOP,
    StatusPage,
    private_row,
    size_for,
)
from .._tuning.stopwatch import Stopwatch
from . import files
from .answers import Answer, BatchError, FatalError
from .spec import LoaderSpec

CLOSE_FILES = "Close the files that the dataset opens, or keep fewer of them open, or raise `ulimit -n`."
NO_DEBUGGER = "A worker has no terminal. To stop at a breakpoint in the dataset, pass num_workers=0."
SAMPLES = "unspoiled samples"  # as a resource: a `collate_fn` has edited them and then failed

_BUG = "This is an error in the code and not in the data, so it is neither retried nor held against a sample."
USE_GUARDED = "To lose only the bad record, load each one through robustloader.guarded(load, keys) in __iter__."


class Signal(BaseException):
    """Unwinds a fetcher. It is never a sample's failure."""


class Stopped(Signal):
    """The loader is closing, or this worker is being recycled."""


class StorageDown(Signal):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Exhausted(Signal):
    """This worker has run out of a resource that a new process will have again."""

    def __init__(self, resource: str, error: BaseException) -> None:
        self.resource = resource
        self.error = error


class DeviceLost(Signal):
    """This worker can no longer use its GPU. It exits, and the sample is judged as after a crash."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class RaiseError(Signal):
    """Carries an error that must be raised as it is, with no sample blamed."""

    def __init__(self, error: BaseException, position: int | None = None, is_fatal: bool = False) -> None:
        self.answer: Answer = FatalError(PickledError(error)) if is_fatal else BatchError(PickledError(error), position)


def describe_outage(backoff: Backoff, now: float) -> str | None:
    """The outage message, for the first try and every eighth. None for the others."""
    if backoff.tries > 1 and backoff.tries % 8:
        return None
    return (
        "Other samples fail too, so the storage or the worker is at fault, and not the "
        f"samples. Trying again for up to {duration(backoff.time_left(now))} (recovery_timeout)."
    )


class Heartbeat:
    """Shows the supervisor what this process is doing, runs the user's code, and sends notices to the trainer."""

    def __init__(self, post: Callable[[Notice], None], status_page: StatusPage | None = None, worker: int = 0) -> None:
        """There is a `status_page` only under a supervisor."""
        self.in_worker = in_worker = status_page is not None
        self._status_page = status_page = status_page or StatusPage(bytearray(size_for(1)))
        self._worker = worker
        self.row = status_page.workers[worker] if in_worker else private_row()
        self._note = status_page.notes[worker]
        self._post = post
        self.born = time.monotonic()
        self.stopwatch = Stopwatch(in_worker)
        # In the trainer's process, a signal handler's sys.exit() surfaces inside the dataset.
        self.caught: type[BaseException] = BaseException if in_worker else Exception
        self.is_replaceable = False  # a new worker would have more memory or descriptors left than this one
        self._raise_on: tuple[type[BaseException], ...] | None = None
        self._has_state_to_lose = False
        self._first_handlers = handlers_code()  # one may put another in its place before it raises

    def follow(self, spec: LoaderSpec, has_state_to_lose: bool) -> None:
        """From now on, errors that are no sample's fault, such as those in `raise_on`, unwind the fetcher."""
        self._raise_on = None if spec.options.rules.raises else spec.options.raise_on
        self._has_state_to_lose = has_state_to_lose

    def beat(self, phase: Phase, position: int = 0) -> None:
        row = self.row
        row[POSITION] = position
        row[PHASE] = phase
        row[BEAT] += 1
        if row[STOP]:
            raise Stopped

    @property
    def place(self) -> tuple[int, int]:
        """The phase and position of the last beat."""
        return self.row[PHASE], self.row[POSITION]

    @property
    def uses_cuda(self) -> bool:
        return self.in_worker and torch.cuda.is_initialized()

    @property
    def has_passed(self) -> bool:
        """Whether any sample has loaded in this process."""
        return bool(self.row[PASSED])

    def show_passed(self, samples: int) -> None:
        """This many samples of the batch have loaded, so a death now doesn't mean that nothing loads."""
        self.row[PASSED] = samples

    def show_draws(self, has_drawn: bool) -> None:
        """Samples draw random numbers, so one that kills the worker may load with other numbers."""
        self.row[DRAWS] |= has_drawn

    def show_duration(self, seconds: float) -> None:
        self.row[SLOWEST] = max(self.row[SLOWEST], int(1e6 * seconds))

    def show_has_hung(self, has_hung: bool) -> None:
        """A sample that has hung before gets a shorter time limit."""
        self.row[HAS_HUNG] = has_hung

    def show_hang_limit(self) -> None:
        """This stream can be recovered, so a long wait in it is taken for a hang."""
        self.row[HAS_LIMIT] = 1

    def show_first_item(self, epoch: int, digest: int | None = None) -> None:
        """The stream is asked for this epoch's first item, or has given one with this fingerprint."""
        self.row[FIRST_ITEM] = (epoch + 1) << 33 | (0 if digest is None else digest + 1)

    def first_item(self, epoch: int) -> list[int] | None:
        """What an earlier process showed so: no fingerprint or one. None if it had not begun this epoch."""
        shown, digest = divmod(self.row[FIRST_ITEM], 1 << 33)
        return None if shown != epoch + 1 else [digest - 1] if digest else []

    def show_key(self, pickled_key: bytes, items_given: int) -> None:
        """Publish the key that `guarded` is loading, so that it is known after a crash."""
        if self.in_worker:
            self._note[: len(pickled_key)] = pickled_key
            self.row[ITEMS], self.row[NOTE] = items_given, len(pickled_key)

    def hide_key(self, place: tuple[int, int]) -> None:
        """`guarded` has finished with its key, and the stream is back at `place`."""
        self.row[NOTE] = 0
        self.row[PHASE], self.row[POSITION] = place

    def show_good_key(self, pickled_key: bytes) -> None:
        """Offer the other workers a control. It is written once, so that none can read half of it."""
        room = self._status_page.good_keys[self._worker]
        if self.row[GOOD_KEY] <= 0 and len(pickled_key) <= len(room):
            room[: len(pickled_key)] = pickled_key
            self.row[GOOD_KEY] = len(pickled_key)

    def show_no_good_key(self) -> None:
        """The other workers need not wait for one."""
        self.row[GOOD_KEY] = self.row[GOOD_KEY] or NONE_LOADS

    def good_keys(self) -> list[bytes]:
        page = self._status_page
        return [bytes(key[: row[GOOD_KEY]]) for row, key in zip(page.workers, page.good_keys) if row[GOOD_KEY] > 0]

    def may_get_a_good_key(self, without_the_trainer: bool) -> bool:
        """No worker has shown one, but one may yet. After its first batch, a worker needs jobs to get any further."""
        rows = self._status_page.workers
        undecided = [row for row in rows if not (row[GOOD_KEY] or row[PHASE] == Phase.LEFT)]
        is_possible = any(row[NOTE] or not (without_the_trainer and row[BATCHES]) for row in undecided)
        return self.in_worker and is_possible and all(row[GOOD_KEY] <= 0 for row in rows)

    def pause(self, seconds: float) -> None:
        """Sleep without looking hung."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.beat(Phase.WAITING)
            time.sleep(min(left, 0.05))

    def notify(self, kind: str, text: str, failure: Failure | None = None, quiet: bool = False) -> None:
        self._post(Notice(kind, text, failure, quiet))

    def notify_recovery(self, waited: float) -> None:
        self._post(Notice("recovered", f"loading again after {duration(waited)}.", waited=waited))

    def wait_out(self, outage: Failure, backoff: Backoff, quiet: bool = False) -> bool:
        """Pause before the next try. False if the time is up."""
        wait = backoff.next_wait(now := time.monotonic())
        if wait is not None:
            if not quiet and (text := describe_outage(backoff, now)):
                self.notify("outage", text, outage)
            self.pause(wait)
        return wait is not None

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> tuple[Any, BaseException | None]:
        """Return (result, None) or (None, error). Returning the error keeps it from being the next one's context."""
        try:
            result = files.recorded(action, *arguments) if files.is_recording else action(*arguments)
            if self.uses_cuda:  # or a kernel's failure would show on a later sample
                torch_internals.wait_for_kernels()
            return result, None
        except Signal:
            raise
        except self.caught as caught:
            error = caught
        try:
            files.note_failure(error)
            self._escalate(error)
            return None, error
        finally:
            del error  # its traceback holds this frame

    def attempt_aside(self, action: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        """For a call that torch would not make, such as of `state_dict`, where even a bug is no reason to stop."""
        try:
            return action(), None
        except Exception as error:
            if self.is_from_a_signal(error):
                raise
            return None, error

    def is_from_a_signal(self, error: BaseException) -> bool:
        return causes.passed_through(error, self._first_handlers | handlers_code())

    def _escalate(self, error: BaseException) -> None:
        """The first two rows of the ladder need no earlier attempts, and hold for any call of the user's code."""
        if self._raise_on is None:
            return
        resource = causes.exhausted_resource(error)
        has_no_descriptor = resource == causes.DESCRIPTORS and not _can_open_a_file()
        # Replacing the worker may lose a stream's state, so do that only if the item can't be the cause.
        is_exhausted = self.is_replaceable and (has_no_descriptor or not self._has_state_to_lose)
        if self._is_the_programs(error):
            position = self.row[POSITION] if self.row[PHASE] in ON_A_SAMPLE else None
            raise RaiseError(error, position, is_fatal=self._has_state_to_lose)  # the error has ended a generator
        if causes.is_device_side(error):
            raise DeviceLost(error) if self.in_worker else RaiseError(error, is_fatal=True)
        if is_exhausted and resource:
            raise Exhausted(resource, error)
        if has_no_descriptor:
            add_note(error, f"The process has run out of file descriptors, so no sample is to blame. {CLOSE_FILES}")
            raise RaiseError(error, is_fatal=True)

    def _is_the_programs(self, error: BaseException) -> bool:
        if isinstance(error, self._raise_on or ()):
            return True
        if causes.is_from_the_debugger(error):
            if self.in_worker and error.args != (NO_DEBUGGER,):
                add_note(error, NO_DEBUGGER)
            return True
        if causes.is_bug(error):
            add_note(error, _BUG)
            return True
        return self.is_from_a_signal(error)


def _can_open_a_file() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return False
    return True


class Halt(Signal):
    """Ends the fetch with this answer."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


def broken(text: str, cause: Failure | None = None, kind: type[StreamBroken] = StreamBroken) -> Halt:
    error = kind(text)
    if cause is not None:
        error.__cause__ = cause.error.open()
    return Halt(FatalError(PickledError(error)))
