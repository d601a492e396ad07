"""Puts one loader through one fault, in a process of its own and under a deadline, and records what happened."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import time
from dataclasses import dataclass, field
from multiprocessing import Process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Iterator

import numpy as np
from loaders import load
from processes import contained, forked, running, shared_files
from workloads import Workload

TIMEOUT = 2.0  # given to each loader that takes one
DEADLINE = 10.0  # seconds without a batch or an error
STARTING = 60.0
LINGERING = 7.0  # torch's workers look for their parent every 5 s
CULPRIT = 100
ERRORS = 3  # that the training loop catches before it gives up


class Faulty(Workload):
    """A worker is killed once. The other faults come whenever their sample is read, as from a damaged file."""

    batch_size, batches = 8, 40

    def __init__(self, fault: str, folder: Path) -> None:
        self.fault, self.folder, self.trainer = fault, folder, os.getpid()

    def __getitem__(self, index: int) -> tuple:
        if index == CULPRIT:
            self.strike()
        time.sleep(0.002)  # so that a slow start leaves no worker far behind another
        return np.full(1 << 14, index, np.float32), index

    def strike(self) -> None:
        marker = self.folder / "struck"
        if self.fault == "killed worker" and os.getpid() != self.trainer and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault == "segfault":
            ctypes.string_at(0)
        elif self.fault == "hang":
            time.sleep(3600)
        elif self.fault == "bad sample":
            raise ValueError("a bad sample")


@dataclass
class Outcome:
    ending: str = "stuck"  # or finished, gave up, died
    exit_code: int | None = None
    errors: list[str] = field(default_factory=list)
    batches: int = 0
    batches_after_an_error: int = 0
    lost_samples: int = 0
    logged: bool = False
    worker_killed: bool = False


@dataclass
class Remains:
    processes: int
    shared_files: int
    seconds: float


def train(pipe: Connection, form: str, fault: str, folder: Path) -> None:
    """A training loop that catches an error and asks for the next batch, which some loaders allow."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    loader = load(form)(Faulty(fault, folder), TIMEOUT)
    steps = enumerate(loader)
    for _ in range(ERRORS):
        try:  # around the whole loop, since torch raises a worker's death from a signal handler
            for step, (_, keys) in steps:
                pipe.send(("batch", keys.tolist()))
                if fault == "killed trainer" and step == 4:
                    time.sleep(0.5)  # a training step, in which the buffers fill
                    os.kill(os.getpid(), signal.SIGKILL)
            return pipe.send(("end", "finished"))
        except Exception as error:
            pipe.send(("error", type(error).__name__))
    pipe.send(("end", "gave up"))


@contextlib.contextmanager
def trial(form: str, fault: str) -> Iterator[tuple[Process, Connection, Path]]:
    with contained() as log, forked(lambda pipe: train(pipe, form, fault, log.parent), log) as (trainer, pipe):
        yield trainer, pipe, log


def observe(form: str, fault: str) -> Outcome:
    outcome, missing = Outcome(), set(range(Faulty.batch_size * Faulty.batches))
    with trial(form, fault) as (trainer, pipe, log):
        deadline = time.monotonic() + STARTING
        while outcome.ending == "stuck" and time.monotonic() < deadline:
            alive = trainer.is_alive()
            if pipe.poll(0.05):
                kind, value = pipe.recv()
                deadline = time.monotonic() + DEADLINE
                if kind == "batch":
                    outcome.batches += 1
                    outcome.batches_after_an_error += bool(outcome.errors)
                    missing -= set(value)
                elif kind == "error":
                    outcome.errors.append(value)
                else:
                    outcome.ending, outcome.logged = value, bool(log.read_text())
            elif not alive:
                outcome.ending, outcome.exit_code = "died", trainer.exitcode
        if not outcome.batches and (outcome.exit_code or 0) > 0:
            raise SystemExit(f"{form} could not start")
        outcome.lost_samples, outcome.worker_killed = len(missing), log.with_name("struck").exists()
    return outcome


def kill_trainer(form: str) -> Remains:
    """Files in /dev/shm can't always be traced to their maker, so nothing else may be making them meanwhile."""
    before = shared_files()
    with trial(form, "killed trainer") as (trainer, _, _):
        deadline = time.monotonic() + STARTING
        while trainer.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        if trainer.exitcode != -signal.SIGKILL:
            raise SystemExit(f"{form} never reached the step on which its trainer is killed")
        killed = time.monotonic()
        while running() and time.monotonic() < killed + LINGERING:
            time.sleep(0.01)
        return Remains(len(running()), len(shared_files() - before), time.monotonic() - killed)
