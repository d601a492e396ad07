"""The work loop: take a job, make the batch, send it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, Sequence

from .. import _rng
from .._carrier import Carrier, format_error
from .._fetch.attempts import Heart, Stopped
from .._fetch.fetchers import make_fetcher
from .._fetch.jobs import Job, Outcome, Recipe
from .._policy.faults import Phase
from .._system import libc, processes
from .._transport import parcel
from .._transport.arena import Arena
from .._transport.board import JOB, PHASE, TAKEN, Board
from .._transport.cargo import Cargo
from .._transport.channel import Channel, close_all, wait_for
from .._transport.messages import Order, Result, Resume, Unstartable
from .collation import ArenaPackaging
from .inheritance import Inheritance
from .isolation import isolate

_IDLE_BEFORE_TRIM = 10.0


def work(worker: int, source: Recipe | Cargo, board_file: int, channel_fd: int, lifeline: int, stacks: int) -> None:
    isolate(lifeline, stacks)
    row = Board(memoryview(libc.map_shared(board_file))).workers[worker]
    close_all([board_file])
    channel = Channel(channel_fd)
    heart = Heart(row, in_worker=True)
    try:
        with contextlib.suppress(Stopped):
            loop, error = heart.attempt(_Loop, worker, source, heart, channel)
            if error is None:
                loop.run()
            else:
                _send(channel, heart, Unstartable(Carrier(error)))
    except BaseException as error:  # such as running out of memory, for the trainer to report
        with open(stacks, "w", closefd=False, errors="backslashreplace") as file:
            file.write(format_error(error))
        raise SystemExit(1) from None
    row[PHASE] = Phase.LEFT


class _Loop:
    def __init__(self, worker: int, source: Recipe | Cargo, heart: Heart, channel: Channel) -> None:
        recipe: Recipe = source.load() if isinstance(source, Cargo) else source
        self._heart = heart
        self._channel = channel
        self._inheritance = Inheritance(recipe.dataset, forked=recipe is source and recipe.workers > 1)
        recipe.set_up_worker(worker)
        processes.remove_openmp_file(os.getpid())
        self._arena = Arena()
        self._fetcher = make_fetcher(recipe, heart, ArenaPackaging(self._arena))
        self._rng = _rng.capture()

    def run(self) -> None:
        while (message := self._receive()) is not None:
            if isinstance(message, Resume):
                _rng.restore(message.rng)
                self._rng = message.rng
                continue
            message = Order.rebuild(message)
            self._arena.take_back(message.freed, message.kept)
            if message.job is not None and message.keys is not None:
                outcome = self._do(message.job, message.keys, message.witnesses)
                changes, fds = self._arena.end_batch()
                _send(self._channel, self._heart, Result(message.job.serial, outcome, changes).flatten(), fds)
                if outcome.outage is not None:  # the fault may be this process's, so let another try
                    self._inheritance.let_go_of_the_rest()
                    return

    def _receive(self) -> Any:
        while (received := self._channel.receive()) is None and not self._channel.ended:
            self._heart.beat(Phase.IDLE)
            if not wait_for([self._channel], _IDLE_BEFORE_TRIM):
                self._arena.trim(0)
        self._heart.row[TAKEN] += 1
        return received and received[0]

    def _do(self, job: Job, keys: parcel.Sealed, witnesses: parcel.Sealed | None) -> Outcome:
        self._heart.beat(Phase.WAITING)
        self._heart.row[JOB] = job.serial
        if witnesses is not None:
            job = job._replace(witnesses=parcel.decode(witnesses))
        outcome = self._fetcher.fetch(job, parcel.decode(keys), self._rng)
        self._heart.beat(Phase.BATCH)
        if outcome.batch is not None:
            outcome.batch = parcel.seal(outcome.batch, self._arena)
        if (outcome.failures or outcome.cured or outcome.outage) and (hint := self._inheritance.hint()):
            _add_hint(outcome, hint)
        state = _rng.capture()
        if state != self._rng:
            outcome.rng = self._rng = state
        return outcome


def _add_hint(outcome: Outcome, hint: str) -> None:
    outcome.failures = {at: dataclasses.replace(failure, hint=hint) for at, failure in outcome.failures.items()}
    outcome.cured = [(at, dataclasses.replace(failure, hint=hint)) for at, failure in outcome.cured]
    outcome.outage = outcome.outage and dataclasses.replace(outcome.outage, hint=hint)


def _send(channel: Channel, heart: Heart, message: object, fds: Sequence[int] = ()) -> None:
    channel.send(message, fds)
    while channel.backlog:
        heart.pause(0.002)
        channel.flush()
