"""Running trainers in processes of their own, under a deadline, and seeing what they leave behind.

harness ── reaper ── trainers ── whatever a loader starts

The reaper adopts orphans, so every process that a trainer started is found among its own descendants.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import resource
import signal
import sys
import tempfile
import time
import warnings
from typing import Any, Callable, NamedTuple, Sequence

import psutil
import torch

from ..._faults.pickled_error import format_error
from ..._observe.reporter import logger
from ..._platform import libc, processes, signals
from .faulty import shared_array

TIME_TO_LEAVE = 2.0


class ParentLink(NamedTuple):
    """What a trainer is given."""

    scratch: str
    beat: Callable[[], None]  # a heartbeat, which shows that the trainer is not stuck
    send_result: Callable[[Any], None]


class Verdict(NamedTuple):
    results: list[Any]  # None for a trainer that sent no result, and text for one that raised
    statuses: list[int | None]
    is_stuck: bool
    left_behind: list[str]


def supervise(trainers: Sequence[Callable[[ParentLink], None]], stuck_after: float, is_quiet: bool = False) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="robustloader-") as scratch:
        reaper = processes.start("fork", "robustloader-reaper", _keep_watch, trainers, stuck_after, is_quiet, scratch)
        try:
            while reaper.poll() is None:
                time.sleep(0.01)
        finally:
            reaper.send(signal.SIGTERM)
            while reaper.poll() is None:
                time.sleep(0.01)
        ending = _read_result(scratch, "reaper")
        if ending is None:
            raise RuntimeError(f"the harness's own process ended with status {reaper.poll()}")
        return Verdict([_read_result(scratch, rank) for rank in range(len(trainers))], *ending)


def _write_result(scratch: str, name: object, result: Any) -> None:
    with open(os.path.join(scratch, f"draft-{name}"), "wb") as file:
        pickle.dump(result, file)
    os.replace(file.name, os.path.join(scratch, f"result-{name}"))


def _read_result(scratch: str, name: object) -> Any:
    with contextlib.suppress(FileNotFoundError), open(os.path.join(scratch, f"result-{name}"), "rb") as file:
        return pickle.load(file)
    return None


def _keep_watch(
    trainers: Sequence[Callable[[ParentLink], None]], stuck_after: float, is_quiet: bool, scratch: str
) -> None:
    os.setsid()  # Ctrl-C is for the harness, which then ends this process
    libc.adopt_orphans()
    libc.signal_on_parent_death(signal.SIGTERM)
    told_to_end: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: told_to_end.append(number))
    signals.let_through()
    _isolate(scratch, is_quiet)
    beats = shared_array(len(trainers))
    beats[:] = time.monotonic()
    try:
        children = [
            processes.start("fork", "robustloader-trainer", _train, trainer, rank, beats, scratch)
            for rank, trainer in enumerate(trainers)
        ]
        is_stuck = False
        while None in (statuses := [child.poll() for child in children]) and not (is_stuck or told_to_end):
            time.sleep(0.01)
            is_stuck = time.monotonic() - beats.max() > stuck_after
        deadline = time.monotonic() + TIME_TO_LEAVE * (None not in statuses)
        while (left := _descendants()) and time.monotonic() < deadline:
            time.sleep(0.01)
        _write_result(scratch, "reaper", (statuses, is_stuck, [] if is_stuck else [_name_of(each) for each in left]))
    finally:
        _end_descendants()


def _isolate(scratch: str, is_quiet: bool) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.pop("ROBUSTLOADER_LOG_DIR", None)  # injected faults must not reach a real quarantine
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    tempfile.tempdir = scratch
    sys.dont_write_bytecode = True
    logger.disabled = True
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
    if is_quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _train(trainer: Callable[[ParentLink], None], rank: int, beats: Any, scratch: str) -> None:
    libc.signal_on_parent_death(signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signals.let_through()

    def beat() -> None:
        beats[rank] = time.monotonic()

    try:
        trainer(ParentLink(scratch, beat, lambda result: _write_result(scratch, rank, result)))
    except Exception as error:
        _write_result(scratch, rank, format_error(error))


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _descendants() -> list[psutil.Process]:
    return list(filter(is_alive, psutil.Process().children(recursive=True)))


def _name_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return f"{process.name()} (pid {process.pid})"
    return f"pid {process.pid}"


def _end_descendants() -> None:
    deadline = time.monotonic() + 5 * TIME_TO_LEAVE
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for process in _descendants():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.005)
