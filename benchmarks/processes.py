"""Runs a measurement in a process of its own, and accounts for every process that it starts."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import resource
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Iterator

import psutil

PR_SET_CHILD_SUBREAPER = 36
DEADLINE = 300


def adopt_orphans() -> None:
    """Keep every descendant in this process's tree, whichever parent dies."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def running() -> list[psutil.Process]:
    found = []
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def cpu_seconds() -> float:
    """What this process and all its descendants have used, living or dead."""
    total = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def shared_files() -> set[Path]:
    return set(Path("/dev/shm").iterdir())


def end_descendants(older_files: set[Path]) -> None:
    """multiprocessing's resource tracker gets a moment alone, in which it unlinks the others' shared memory.

    It doesn't know of spdl's arena. So new files that these processes have mapped are unlinked here.
    """
    mapped = set()
    for spare_tracker in (True, False):
        for process in running():
            with contextlib.suppress(psutil.Error):
                mapped.update(Path(region.path) for region in process.memory_maps())
                if not (spare_tracker and "resource_tracker" in " ".join(process.cmdline())):
                    process.kill()
        psutil.wait_procs(descendants(), timeout=3)
    for path in mapped & (shared_files() - older_files):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def contained() -> Iterator[Path]:
    """No process outlives this block. It gives a file for their stderr, which is shown if the block fails."""
    adopt_orphans()
    older_files = shared_files()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        try:
            yield log
        except BaseException:
            sys.stderr.write(log.read_text())
            raise
        finally:
            end_descendants(older_files)


@contextlib.contextmanager
def forked(function: Callable[[Connection], None], log: Path) -> Iterator[tuple[multiprocessing.Process, Connection]]:
    """Run `function(pipe)` in a fork, which saves importing torch again."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe(duplex=False)

    def run() -> None:
        os.dup2(os.open(log, os.O_WRONLY), 2)
        function(theirs)

    process = fork.Process(target=run)
    process.start()
    with ours, theirs:
        try:
            yield process, ours
        finally:
            process.kill()
            process.join()


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """What `function(*args)` returns in a process of its own, so that no loader inherits another's threads or heap."""
    with contained() as log, forked(lambda pipe: pipe.send(function(*args)), log) as (process, pipe):
        for _ in range(DEADLINE):
            if pipe.poll(1) or not process.is_alive():
                break
        if not pipe.poll():
            raise SystemExit(f"{function.__name__}{args} gave no result")
        process.join(1)
        return pipe.recv()
