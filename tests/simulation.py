"""The loader with its processes and its clock taken away, so that a schedule of faults takes milliseconds.

Every decision is the real one: the iterator, pool, state table, judges and fetchers are the package's.
Only the platform is replaced, by workers that run in this process when the trainer waits.
"""

import dataclasses
import functools
import importlib
import pickle
import pkgutil
import time
from collections import deque
from types import SimpleNamespace

from torch.utils.data._utils import worker as torch_worker

from robustloader import _fetch
from robustloader._engine import epochs, iterator, pool, runner, worker_actions
from robustloader._faults import backoff, pickled_error
from robustloader._faults.records import Death, Phase
from robustloader._fetch import failures
from robustloader._fetch.answers import Outage, SetBack
from robustloader._fetch.assembly import Packaging
from robustloader._fetch.choice import source_for
from robustloader._fetch.heartbeat import Heartbeat, Signal
from robustloader._fetch.jobs import FindPosition, Resume
from robustloader._platform import generators
from robustloader._processes.messages import JobMessage, Result
from robustloader._processes.supervisor import Left
from robustloader._processes.workers import Connected, SupervisorLost
from robustloader._transport.status_page import (
    BEAT,
    DRAWS,
    GOOD_KEY,
    ITEMS,
    JOB,
    NOTE,
    PASSED,
    PHASE,
    POSITION,
    StatusPage,
    size_for,
)

MOST_STEPS = 5000


class Die(Signal):
    """Ends the worker that is running. With no `death`, the supervisor and all the other workers go too."""

    def __init__(self, death):
        self.death = death


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 0.001)


class Pickling(Packaging):
    def pack(self, batch):
        return pickle.dumps(batch)


def copied(message):
    """So that the trainer and a worker share no object."""
    return pickle.loads(pickle.dumps(message))


class Process:
    """A worker's process, and the trainer's `Link` to it."""

    is_setting_up = is_starting = False
    beat = property(lambda self: self._row[BEAT])

    def __init__(self, spec, page, worker, post):
        self.inbox, self._row, self._note = deque(), page.workers[worker], page.notes[worker]
        for cell in set(range(len(self._row))) - {GOOD_KEY}:
            self._row[cell] = 0
        self._spec, self._worker, self._post = dataclasses.replace(spec), worker, post
        self._heartbeat = Heartbeat(post, page, worker)
        self._fetcher = self._info = None
        self._generators = None  # their state while another process runs
        self._rng = None  # the work loop's own record of them, which finding a position doesn't move

    def send(self, message):
        self.inbox.append(copied(message))

    def send_job(self, job, keys, known):
        self.send(JobMessage(job, keys, known, [], []))

    def note_awaited(self, serial):
        pass

    def claim(self, content):
        return content

    def unpack(self, claimed):
        return pickle.loads(claimed)

    @property
    def has_loaded(self):
        return bool(self._row[PASSED])

    def work(self):
        """Obey one message, with this process's own generators and worker info. False once it has left."""
        try:
            if self._fetcher is None:
                self._set_up()
            torch_worker._worker_info = self._info
            return self._obey(self.inbox.popleft())
        finally:
            torch_worker._worker_info = None

    def _set_up(self):
        self._spec.set_up_worker(self._worker)
        self._fetcher = source_for(self._spec).make_fetcher(self._heartbeat, Pickling())
        self._info = torch_worker._worker_info
        self._generators = self._rng = generators.capture()

    def _obey(self, message):
        """As `_processes/worker.py` does."""
        if isinstance(message, (Resume, FindPosition)) and message.rng is not None:
            self._generators = self._rng = message.rng
        if isinstance(message, Resume):
            return True
        if generators.capture() != self._generators:
            generators.restore(self._generators)
        job, keys = message.job, pickle.loads(message.keys)
        self._heartbeat.beat(Phase.WAITING)
        self._row[JOB] = job.serial
        if isinstance(message, FindPosition):
            result = Result(job.serial, self._fetcher.find_position(message, keys, self._rng))
        else:
            result = self._do(job._replace(**pickle.loads(message.known)) if message.known else job, keys)
        self._generators = generators.capture()
        self._post(copied(result))
        return not isinstance(result.answer, (Outage, SetBack))

    def _do(self, job, keys):
        answer = self._fetcher.fetch(job, keys, self._rng)
        before, self._rng = self._rng, generators.capture()
        rng, progress = self._rng if self._rng != before else None, self._fetcher.take_progress()
        return Result(job.serial, answer, rng, progress, landmark=self._fetcher.take_landmark())

    def death(self, reason):
        """What the supervisor would read from the heartbeat."""
        row, phase = self._row, Phase(self._row[PHASE])
        note = bytes(self._note[: row[NOTE]]) if phase is Phase.LOADING else b""
        facts = {"note": note, "items": row[ITEMS], "draws": bool(row[DRAWS]), "place": "one line"}
        return Death(self._worker, 1, "died", reason, phase, row[JOB], row[POSITION], row[PASSED], **facts)


class SimulatedWorkers:
    """The pool's `Workers`."""

    supervisor_pid = 1

    def __init__(self, world, spec, workers):
        self._world, self._spec = world, spec
        self._processes, self._news, self._page = {}, deque(), StatusPage(bytearray(size_for(spec.workers)))
        for worker in range(workers):
            self.request(worker, is_retry=False)

    def request(self, worker, is_retry):
        if worker not in self._processes:
            process = Process(self._spec, self._page, worker, lambda message: self._news.append((worker, message)))
            self._processes[worker] = process
            self._news.append((worker, Connected(process)))

    def note_known_hang(self, trace):
        pass

    def return_blocks(self, at_end_of_epoch):
        pass

    def flush(self):
        pass

    def wait(self, seconds, for_worker):
        """One worker obeys one message, whichever the schedule says."""
        turn = self._world.next_turn()
        busy = [worker for worker, process in self._processes.items() if process.inbox]
        if busy:
            self._run(busy[turn % len(busy)])
        self._world.clock.sleep(0 if busy or self._news else seconds)

    def _run(self, worker):
        process = self._world.running = self._processes[worker]
        try:
            if not process.work():
                del self._processes[worker]
                self._news.append((worker, Left(worker)))
        except Die as die:
            del self._processes[worker]
            if (death := die.death) is None:
                self._news.append((None, SupervisorLost(self.supervisor_pid, -9, never_ran=False)))
                return
            self._news.append((worker, death))
            if death.reason is None or death.phase not in (Phase.STARTING, Phase.CONTROL):
                self.request(worker, is_retry=False)  # the supervisor doesn't wait to be asked

    def messages(self):
        while self._news:
            yield self._news.popleft()

    def shut_down(self, seconds=0):
        self._processes.clear()
        self._news.clear()
        return []


class World:
    """While `monkeypatch` lasts, every loader with workers gets simulated ones."""

    def __init__(self, monkeypatch):
        self.clock, self.running = Clock(), None
        self.begin([0])
        names = [module.name for module in pkgutil.walk_packages(_fetch.__path__, f"{_fetch.__name__}.")]
        for module in (epochs, iterator, pool, worker_actions, *map(importlib.import_module, names)):
            if vars(module).get("time") is time:
                monkeypatch.setattr(module, "time", self.clock)
        monkeypatch.setattr(backoff, "_jitter", SimpleNamespace(uniform=lambda low, high: low))
        # Describing errors would take most of the time, and no sample here has a file.
        monkeypatch.setattr(failures, "files_behind", lambda *_: (None, []))
        for module in (failures, pickled_error):
            monkeypatch.setattr(module, "format_error", repr)
        monkeypatch.setattr(runner, "_platform_for", self._platform_for)

    def _platform_for(self, context, source, loader_state, reporter):
        launch = functools.partial(SimulatedWorkers, self, source.spec)
        return pool.Platform(launch, pickle.dumps, forks=True, keeps_positions=True)

    def begin(self, turns):
        """`turns` picks, over and over, which of the busy workers runs next."""
        self._turns, self._steps, self.clock.now = turns, 0, 0.0

    def next_turn(self):
        self._steps += 1
        assert self._steps < MOST_STEPS, "the schedule doesn't end"
        return self._turns[self._steps % len(self._turns)]

    def kill_worker(self, reason):
        """For a sample to call. The heartbeat is read now, since unwinding changes it as no real death would."""
        raise Die(self.running.death(reason))

    def kill_supervisor(self):
        raise Die(None)
