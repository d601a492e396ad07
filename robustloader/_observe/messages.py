"""The wording of errors and messages: what happened to a process or a sample, and what to do about it."""

from __future__ import annotations

import errno
import math

from .._faults.blame import DEATHS_WITHOUT_PROGRESS, Verdict
from .._faults.errors import LoaderError, RemoteError, StreamDied, WorkerDied
from .._faults.pickled_error import PickledError, add_note, format_error
from .._faults.records import Death, Failure, Phase, Stalled
from .._platform import rlimits, system
from .._text import duration

_SPAWN = (
    "A library that doesn't survive fork is a common cause, since threads are not inherited (OpenCV, "
    'tokenizers, fsspec, OpenMP, CUDA): try multiprocessing_context="spawn".'
)
_DOING = {
    Phase.STARTING: " while starting",
    Phase.BATCH: " while collating or loading a whole batch",
    Phase.CONTROL: " on a sample that had loaded before",
}


def describe(death: Death) -> str:
    return f"the worker (pid {death.pid}) {_how(death, _DOING.get(death.phase, ''))}"


def _how(death: Death, clause: str) -> str:
    """`death.how` with a clause added to its first sentence."""
    first, stop, rest = death.how.partition(". ")
    return f"{first}{clause}{stop}{rest}"


def failure_of(death: Death, again: bool = True, is_forked: bool = False) -> Failure:
    summary = "the worker " + _how(death, ", and not for the first time on this sample" * again)
    hint = f". {_SPAWN}" if is_forked and death.reason != "memory" else ""
    error = WorkerDied(f"{summary}{hint}\n{death.stack}".rstrip())
    traceback, kind = death.stack or "The worker left no stack.", f"{death.reason} {death.place}"
    return Failure(death.reason or "crash", summary, traceback, kind, PickledError(error))


def interruption(summary: str, kind: str = "interruption") -> Failure:
    """The failure for a process death that no sample caused."""
    return Failure("crash", summary, "", kind, PickledError(WorkerDied(summary)))


def death_error(origin: str, death: Death, verdict: Verdict, may_be_the_fork: bool) -> WorkerDied:
    if verdict is Verdict.CANNOT_START:
        why = "This happened twice before any sample was loaded"
        why += "." if death.importing else ": check worker_init_fn and the dataset's __iter__."
    elif verdict is Verdict.NOTHING_LOADS:
        why = (
            f"Different samples ended at this line before any batch was done, so they are not to blame: {death.place}."
        )
    elif verdict is Verdict.DEADLOCK:
        why = f"New workers keep deadlocking, so no sample is to blame. They stop at {death.place}."
        may_be_the_fork = True
    elif verdict is Verdict.LOCK_HELD:
        why = (
            "It is waiting for a lock, and no sample is to blame. A lock that a worker held when it was killed "
            "stays held: use one that the kernel releases, such as fcntl.flock."
        )
    else:
        why = f"It has died {DEATHS_WITHOUT_PROGRESS} times in a row without making progress."
        if death.reason is None:
            why += " Check dmesg for a lack of memory, and what else kills processes here, such as earlyoom."
    if death.reason == "memory":
        why += " New workers need more memory than there is: raise the limit, or lower num_workers."
    elif may_be_the_fork and death.reason is not None:
        why += " " + _SPAWN
    return WorkerDied(f"{origin}: {describe(death)}. {why}\n{death.stack}".rstrip())


def fork_hint(death: Death) -> str:
    """Advice for a forked worker that hung before any batch was finished."""
    return (
        f" No batch is done yet, and it hung at {death.place}. {_SPAWN}"
        if death.reason == "hang" and death.stack
        else ""
    )


def describe_stall(stall: Stalled, may_be_the_fork: bool) -> str:
    text = f"no progress for {duration(stall.seconds)}"
    if stall.stopped:
        text += ": the process is stopped by a signal."
    else:
        text += ", though the worker is busy." if stall.busy else "."
    if math.isfinite(stall.limit):
        text += f" If it goes on like this it will be replaced in {duration(max(0.0, stall.limit - stall.seconds))}."
    if may_be_the_fork and not stall.stopped:
        text += f" No batch has been delivered yet. {_SPAWN}"
    return text


def stuck_seek(origin: str, seconds: float) -> StreamDied:
    return StreamDied(
        f"{origin}: the new worker has been unable to read its stream for {duration(seconds)} (recovery_timeout). It "
        "may be waiting for the other workers, as at a barrier in __iter__, or for data that will not come again."
    )


def describe_supervisor(pid: int, status: int | None) -> str:
    """`status` is None if the supervisor is still running."""
    if status is None:
        return f"the supervisor (pid {pid}) stopped responding"
    if status == 0:  # which is also given for a status that is lost
        return f"the supervisor (pid {pid}) ended"
    how = f"was killed by {system.signal_name(-status)}" if status < 0 else f"exited with status {status}"
    return f"the supervisor (pid {pid}) {how}"


def supervisor_cannot_start(origin: str, what: str) -> WorkerDied:
    return WorkerDied(f"{origin}: {what} while starting; its error is on standard error.")


def supervisors_keep_dying(origin: str, what: str) -> WorkerDied:
    earlier = DEATHS_WITHOUT_PROGRESS - 1
    return WorkerDied(f"{origin}: {what}, and so did the {earlier} before it, with no batch made in between.")


def describe_refusal(refusal: OSError) -> str:
    return f"the system refused a new process: {name_limit(refusal)}. Trying again."


def is_transient(refusal: OSError) -> bool:
    return refusal.errno in (errno.ENOMEM, errno.EAGAIN)


def name_limit(refusal: OSError) -> str:
    if refusal.errno == errno.ENOMEM:
        return "it is out of memory, or of address space (`ulimit -v`), or vm.overcommit_memory is 2"
    shown = rlimits.show_limit("NPROC")
    return f"a limit on processes is reached: `ulimit -u` (RLIMIT_NPROC, {shown}) or the container's pids.max"


def refusal_error(origin: str, refusal: OSError, waited: float) -> BaseException:
    if not is_transient(refusal):
        return refusal
    error: LoaderError = WorkerDied(
        f"{origin}: the system refused a new process for {duration(waited)} (recovery_timeout): {name_limit(refusal)}."
    )
    error.__cause__ = refusal
    return error


# Preparing the user's errors to be raised from `next()`.


def fit_to_raise(error: BaseException, may_stop: bool = False) -> BaseException:
    """Wrap StopIteration and SystemExit, which would otherwise silently end the epoch or the program."""
    if isinstance(error, Exception) and (may_stop or not isinstance(error, StopIteration)):
        return error
    stand_in = RemoteError(f"loading raised {type(error).__name__}:\n{format_error(error)}")
    stand_in.__cause__ = error
    return stand_in


def original_error(failure: Failure, note: str) -> BaseException:
    error = fit_to_raise(failure.error.open())
    reading = f" It was reading {failure.file}." if failure.file else ""
    reading += f" Files in use: {', '.join(failure.candidates)}." if failure.candidates else ""
    add_note(error, f"{note}{reading} {failure.hint}".rstrip())
    return error


def outage_error(failure: Failure, origin: str, limit: float) -> BaseException:
    note = (
        f"Raised in {origin}. Other samples have failed too for {duration(limit)} (recovery_timeout), so none is to "
        "blame. They all need something that is out of reach: their storage, a lock that a killed worker held, or "
        "something that workers use up, such as a database's readers or connections."
    )
    return original_error(failure, note)


def final_error(pickled: PickledError, origin: str) -> BaseException:
    error = fit_to_raise(pickled.open())
    add_note(error, f"Raised in {origin}.")
    return error
