"""An epoch's position as of the last delivered batch, and its saved form, which docs/formats.md describes."""

from __future__ import annotations

import contextlib
import pickle
from array import array
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from .._faults.budget import Budget
from .._faults.keys import identify, public_key
from .._fetch.answers import Batch, faults_of
from .._fetch.dataset_state import are_equal
from .._fetch.fingerprint import fingerprint_of_keys
from .._fetch.stream_history import Checkpoint, EpochState, Step, StreamHistory
from .._fetch.tasks import SavedWorker, Task
from .._platform import generators
from .._platform.generator_states import RngState
from .plain import NotPlain, plain_key, plain_rng, plain_state, rng_from, state_from

_DRAWS_KEPT = 64
_SPARES_KEPT = 8
_OF_THE_WORKERS = ("base_seed", "job_epoch", "is_persistent", "dataset")
_HISTORY_FACTS = (
    *("position", "ahead", "restarts", "is_random", "length", "collating_draws", "ended", "first_item_seconds"),
    *("seconds", "never_ends", "seeds_itself", "old_fingerprints", "redraws", "open_keys"),
)
_EPOCH_STATES = ("start_state", "end_state")


class Drawn(NamedTuple):
    """A batch of keys that has not been delivered."""

    keys: list[Any]
    keys_before: int
    avoid: list[int]
    once: list[int]


class EpochPosition:
    """Refers to no process and no batch, so that it can outlive its iterator."""

    def __init__(self, workers: int, at_start: dict[str, Any], budget: Budget) -> None:
        self.at_start = at_start  # the seeds, and the states of the sampler and the dataset before the epoch began
        self.budget = budget
        self.finished = self.sampler_ended = False
        self.drawn = self.keys_drawn = self.delivered = self.next_worker = 0
        self.outstanding: dict[int, Drawn] = {}  # by the order of drawing
        self.last: tuple[int, list[Any]] | None = None
        # Recent batches' indices, each with its bad positions.
        self.spares: deque[tuple[int, list[int]]] = deque(maxlen=_SPARES_KEPT)
        self.rng_before_draw: dict[int, RngState] = {}
        # With no workers, from the start of a batch until it is delivered:
        self.rng_before_batch: RngState | None = None
        self.is_loading = False  # only until it is made or has failed
        self.generators_before_first: dict[str, Any] = {}
        self.workers = [SavedWorker() for _ in range(max(workers, 1))]
        self.trainers_draws: dict[int, RngState] = {}  # for a stream with no workers

    def note_draw(self, before: RngState) -> None:
        """For the first draw, and each later one that moved a global generator."""
        self.rng_before_draw[self.drawn] = before
        if len(self.rng_before_draw) > _DRAWS_KEPT:
            del self.rng_before_draw[sorted(self.rng_before_draw)[1]]

    def note_drawn(self, task: Task) -> None:
        task.index, self.drawn = self.drawn, self.drawn + 1
        self.outstanding[task.index] = Drawn(task.keys, self.keys_drawn, sorted(task.job.avoid), sorted(task.job.once))
        self.keys_drawn += len(task.keys)

    def note_handled(self, task: Task, delivered: bool) -> None:
        self.rng_before_batch = None
        drawn = self.outstanding.pop(task.index, None)
        if drawn is None:
            return
        worker = task.worker or 0
        self.last, self.next_worker = (task.index, drawn.keys), (worker + 1) % len(self.workers)
        self.delivered += delivered
        self.workers[worker].advance(task)
        if task.progress is None and delivered and isinstance(task.answer, Batch):
            self.spares.append((task.index, sorted({*task.job.avoid, *faults_of(task.answer).bad})))

    def save_workers(self) -> dict[str, Any]:
        """The part of `save` that persistent workers take into their next epoch."""
        return {**{name: self.at_start[name] for name in _OF_THE_WORKERS}, **save_workers(self.workers)}

    def save(self) -> dict[str, Any]:
        known = {index: drawn.keys for index, drawn in self.outstanding.items()}
        known.update([self.last] if self.last else [])
        bad, keys = [], {}
        for identity, met_at in self.budget.charges():
            with contextlib.suppress(NotPlain):
                bad.append([plain_key(identity), met_at])
        if self.at_start["sampler"]["own"]:  # only such a sampler can go on without giving them again
            with contextlib.suppress(NotPlain):
                keys = {at: [plain_key(each.keys), each.keys_before] for at, each in self.outstanding.items()}
                keys = keys if public_key(keys) == keys else {}
        return {
            **self.at_start,
            **self.save_workers(),
            "drawn": self.drawn,
            "keys_drawn": self.keys_drawn,
            "sampler_ended": self.sampler_ended,
            "delivered": self.delivered,
            "next_worker": self.next_worker,
            "outstanding": {index: [drawn.avoid, drawn.once] for index, drawn in self.outstanding.items()},
            "outstanding_keys": keys,
            "key_prints": {index: fingerprint_of_keys(keys) for index, keys in known.items()},
            "spares": [list(each) for each in self.spares],
            "samples_seen": self.budget.seen,
            "bad_samples": bad,
            "rng_before_draw": {index: plain_rng(state) for index, state in self.rng_before_draw.items()},
            "generators_before_first": self.generators_before_first,
            "trainers_draws": {position: plain_rng(state) for position, state in self.trainers_draws.items()},
            "rng": plain_rng(self.rng_before_batch or generators.capture()),
        }

    def load(self, saved: dict[str, Any], is_shared_anew: bool) -> None:
        """Load everything but the workers, and the keys, which only the sampler can give."""
        self.budget.resume(saved["samples_seen"], {identify(key): met_at for key, met_at in saved["bad_samples"]})
        self.rng_before_draw = {index: rng_from(state) for index, state in saved["rng_before_draw"].items()}
        self.generators_before_first = saved["generators_before_first"]
        if not is_shared_anew:
            self.delivered, self.sampler_ended = saved["delivered"], saved["sampler_ended"]
            self.spares.extend(map(tuple, saved["spares"]))
            self.trainers_draws = {at: rng_from(state) for at, state in saved["trainers_draws"].items()}


# The saved form of each worker's generators, stream and dataset.


def save_workers(workers: list[SavedWorker]) -> dict[str, Any]:
    """A dataset's state is saved unpickled: nested in a pickle, it would bypass `weights_only`."""
    return {
        "worker_rngs": [plain_rng(each.rng) for each in workers],
        "trails": [_save_history(each.history) for each in workers],
        "dataset_states": [each.dataset_state and [_unpickled(each.dataset_state)] for each in workers],
    }


def load_workers(saved: dict[str, Any]) -> list[SavedWorker]:
    return [
        SavedWorker(rng_from(rng), _load_history(history), state and _pickled(state[0]))
        for rng, history, state in zip(saved["worker_rngs"], saved["trails"], saved["dataset_states"])
    ]


def with_shared_values(saved: dict[str, Any], at_save: Any, now: Any) -> dict[str, Any]:
    """Bring up to date what persistent workers' datasets share with the trainer's, which the script may have changed.

    The last two are states of the trainer's. A value is shared if it had changed alike there and in the worker.
    """

    def updated(own: Any, first: Any, then: Any, latest: Any) -> Any:
        if are_equal(own, then) and not are_equal(own, first):
            return latest
        if any(type(each) is not dict for each in (own, first, then, latest)):
            return own
        return {
            name: updated(part, first.get(name), then.get(name), latest.get(name, part)) for name, part in own.items()
        }

    if not all(each and "own" in each for each in (saved["dataset"], at_save, now)):
        return saved
    trainers = saved["dataset"]["own"], at_save["own"], now["own"]
    return {**saved, "dataset_states": [each and [updated(each[0], *trainers)] for each in saved["dataset_states"]]}


def _unpickled(state: bytes) -> Any:
    return plain_state(pickle.loads(state))


def _pickled(plain: Any) -> bytes:
    return pickle.dumps(state_from(plain))


def _save_history(history: StreamHistory) -> dict[str, Any]:
    states = {name: getattr(history, name) for name in _EPOCH_STATES}
    return {
        **{name: getattr(history, name) for name in _HISTORY_FACTS},
        **{name: each and [each.state and _unpickled(each.state), each.counts] for name, each in states.items()},
        "epoch": history.epoch,
        "counter": history.counter,
        "taken": None if history.taken is None else torch.from_numpy(np.array(history.taken, np.int64)),
        "origin": plain_rng(history.origin),
        "prints": [list(pair) for pair in history.outer_fingerprints()],
        "rng_at": {position: plain_rng(state) for position, state in history.rng_at.items()},
        "checkpoints": [
            [position, plain_rng(rng), state and _unpickled(state)] for position, rng, state in history.checkpoints
        ],
    }


def _load_history(saved: dict[str, Any]) -> StreamHistory:
    history = StreamHistory(epoch=saved["epoch"], counter=saved.get("counter", ""))
    history.advance(Step(saved["position"], [tuple(pair) for pair in saved["prints"]], None, {}))
    vars(history).update({name: saved[name] for name in _HISTORY_FACTS})
    history.taken = None if saved["taken"] is None else array("q", saved["taken"].numpy().tobytes())
    history.origin = rng_from(saved["origin"])
    history.rng_at = {position: rng_from(state) for position, state in saved["rng_at"].items()}
    for name in _EPOCH_STATES:
        if each := saved[name]:
            setattr(history, name, EpochState(each[0] and _pickled(each[0]), each[1]))
    for position, rng, state in saved["checkpoints"]:
        history.checkpoints.append(Checkpoint(position, rng_from(rng), state and _pickled(state)))
    return history
