"""The loader with its processes and its clock taken away, so that a schedule of faults takes a millisecond.

Every decision is the real one: the iterator, pool, lanes, recovery, judge and fetcher are the package's.
Only the crew is replaced, by workers that run in this process when the trainer waits.
"""

import pickle
from collections import deque
from types import SimpleNamespace

from robustloader._core import backoff
from robustloader._core.faults import Death, Phase
from robustloader._engine import iterator, pool, recovery
from robustloader._platform import generators
from robustloader._sources import attempts, heartbeat
from robustloader._sources.assembly import Packaging
from robustloader._sources.heartbeat import Heartbeat, Signal
from robustloader._sources.keyed.fetcher import KeyFetcher
from robustloader._transport import encoding
from robustloader._transport.arena import Changes
from robustloader._transport.messages import JobMessage, Left, Result, Resume, Started
from robustloader._transport.status_page import JOB, PASSED, PHASE, POSITION, private_row


class Die(Signal):
    def __init__(self, reason, takes_supervisor=False):
        self.reason, self.takes_supervisor = reason, takes_supervisor


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 0.001)


class Mailbox:
    backlog, ended = 0, False

    def __init__(self):
        self.fd, self.waiting, self.sent = self, deque(), deque()
        self.send = self.sent.append

    def receive(self):
        return (self.waiting.popleft(), [None]) if self.waiting else None

    def flush(self):
        pass


class Packed(Packaging):
    def pack(self, batch):
        return pickle.dumps((pickle.dumps(batch), [], []))


class Worker:
    """Also the trainer's link to it."""

    dispatched, resumed, waking_since, epoch, known_good = 0, False, None, -1, 0
    loans = SimpleNamespace(update=lambda *_: None, settle=lambda: ([], []), has_large_returns=False)

    def __init__(self, spec):
        self.channel, self.row = Mailbox(), private_row()
        self.send, self.close = self.channel.send, self.channel.flush
        self._fetcher = KeyFetcher(spec, Heartbeat(self.row, True, self.channel.waiting.append), Packed())

    def work(self):
        """False once it has left."""
        message = self.channel.sent.popleft()
        if isinstance(message, Resume):
            return True
        job, keys, known_good_keys, *_ = JobMessage.rebuild(message)
        job = (
            job._replace(**dict(zip(("known_good_keys", "good_batch"), encoding.decode(known_good_keys))))
            if known_good_keys
            else job
        )
        self.row[JOB] = job.serial
        outcome = self._fetcher.fetch(job, encoding.decode(keys), generators.capture())
        self.channel.waiting.append(Result(job.serial, outcome, Changes([], [])).flatten())
        return outcome.outage is None

    def death(self, worker, reason):
        row, phase = self.row, Phase(self.row[PHASE])
        passed = row[PASSED] if phase in (Phase.LOADING, Phase.SIFTING) else 0
        return Death(worker, 1, "died", reason, phase, row[JOB], row[POSITION], passed, place="one line")


class World:
    def __init__(self, monkeypatch):
        self.clock = Clock()
        for module in (attempts, heartbeat, iterator, pool, recovery):
            monkeypatch.setattr(module, "time", self.clock)
        monkeypatch.setattr(backoff, "_jitter", SimpleNamespace(uniform=lambda low, high: low))
        monkeypatch.setattr(pool, "Crew", self._new_crew)
        monkeypatch.setattr(pool, "wait_for", self._step)
        self.turns, self.steps = [0], 0

    def _new_crew(self, spec, method, vitals):
        self._spec, self._workers = spec, {}
        self._crew = crew = SimpleNamespace(links={}, channel=Mailbox(), has_run=True, was_lost=False)
        crew.supervisor = SimpleNamespace(pid=1, poll=lambda: -9)
        crew.has_failed, crew.dismiss = lambda _: False, lambda by_force=False: []
        crew.connect = lambda worker, pid, fd: crew.links.update({worker: self._unheard[worker].popleft()})
        self._unheard = [deque() for _ in range(spec.workers)]
        for worker in range(spec.workers):
            self._start(worker)
        return crew

    def _start(self, worker):
        if worker not in self._workers:
            self._workers[worker] = Worker(self._spec)
            self._unheard[worker].append(self._workers[worker])
            self._crew.channel.waiting.append(Started(worker, 1))

    def _step(self, channels, seconds):
        """One worker does one job, whichever the schedule says."""
        self.steps += 1
        assert self.steps < 5000, "the schedule doesn't end"
        while self._crew.channel.sent:
            self._start(self._crew.channel.sent.popleft().worker)
        busy = [number for number, worker in self._workers.items() if worker.channel.sent]
        if busy:
            self._run(busy[self.turns[self.steps % len(self.turns)] % len(busy)])
        readable = {channel for channel in channels if channel.waiting or channel.ended}
        self.clock.sleep(0 if readable or busy else seconds)
        return readable

    def _run(self, number):
        news = self._crew.channel
        try:
            if self._workers[number].work():
                return
            news.waiting.append(Left(number))
        except Die as die:
            news.ended = die.takes_supervisor
            news.waiting.extend([self._workers[number].death(number, die.reason)] * (not news.ended))
        del self._workers[number]
