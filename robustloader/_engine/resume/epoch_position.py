"""An epoch's position as of the last delivered batch, and its saved form, which docs/resuming.md describes."""

from __future__ import annotations

import contextlib
import pickle
from collections import deque
from typing import Any, NamedTuple

from ..._core.answers import Batch, faults_of
from ..._core.budget import Budget
from ..._core.keys import identify
from ..._core.rng_state import RngState
from ..._core.stream_history import Checkpoint, EpochState, Step, StreamHistory
from ..._core.tasks import Task
from ..._platform import generators
from ..._sources.fingerprint import fingerprint
from .plain import NotPlain, plain_key, plain_rng, rng_from

_DRAWS_KEPT = 64
_SPARES_KEPT = 8


class Drawn(NamedTuple):
    """A batch of keys that has not been delivered."""

    keys: list[Any]
    avoid: list[int]
    once: list[int]


class EpochPosition:
    """Refers to no process and no batch, so that it can outlive its iterator."""

    def __init__(self, workers: int, at_start: dict[str, Any], budget: Budget) -> None:
        self.at_start = at_start  # the seeds, and the sampler's state before `iter(sampler)`
        self.budget = budget
        self.finished = False
        self.drawn = self.delivered = self.next_worker = 0
        self.outstanding: dict[int, Drawn] = {}  # by the order of drawing
        self.last: tuple[int, list[Any]] | None = None
        # Recent batches' indices, each with its bad positions.
        self.spares: deque[tuple[int, list[int]]] = deque(maxlen=_SPARES_KEPT)
        self.rng_before_draw: dict[int, RngState] = {}
        self.generators_before_first: dict[str, Any] = {}
        self.worker_rngs: list[RngState | None] = [None] * max(workers, 1)
        self.histories = [StreamHistory() for _ in self.worker_rngs]
        self.trainers_draws: dict[int, RngState] = {}  # for a stream with no workers

    def note_draw(self, before: RngState) -> None:
        if self.drawn == 0 or generators.capture() != before:
            self.rng_before_draw[self.drawn] = before
            if len(self.rng_before_draw) > _DRAWS_KEPT:
                del self.rng_before_draw[sorted(self.rng_before_draw)[1]]

    def note_drawn(self, task: Task) -> None:
        task.index, self.drawn = self.drawn, self.drawn + 1
        self.outstanding[task.index] = Drawn(task.keys, sorted(task.job.avoid), sorted(task.job.once))

    def note_handled(self, task: Task, delivered: bool) -> None:
        drawn = self.outstanding.pop(task.index, None)
        if drawn is None:
            return
        worker = task.worker or 0
        self.last, self.next_worker = (task.index, drawn.keys), (worker + 1) % len(self.histories)
        self.delivered += delivered
        self.worker_rngs[worker] = task.rng or self.worker_rngs[worker]
        if task.progress is not None:
            self.histories[worker].advance(Step(*task.progress.step))
        elif delivered and isinstance(task.answer, Batch):
            self.spares.append((task.index, sorted({*task.job.avoid, *faults_of(task.answer).bad})))

    def save(self) -> dict[str, Any]:
        known = {index: drawn.keys for index, drawn in self.outstanding.items()}
        known.update([self.last] if self.last else [])
        bad = []
        for identity, met_at in self.budget.charges():
            with contextlib.suppress(NotPlain):
                bad.append([plain_key(identity), met_at])
        return {
            **self.at_start,
            "drawn": self.drawn,
            "delivered": self.delivered,
            "next_worker": self.next_worker,
            "outstanding": {index: [drawn.avoid, drawn.once] for index, drawn in self.outstanding.items()},
            "key_prints": {index: fingerprint(keys) for index, keys in known.items()},
            "spares": [list(each) for each in self.spares],
            "samples_seen": self.budget.seen,
            "bad_samples": bad,
            "rng_before_draw": {index: plain_rng(state) for index, state in self.rng_before_draw.items()},
            "generators_before_first": self.generators_before_first,
            "worker_rngs": [plain_rng(state) for state in self.worker_rngs],
            "trails": [_save_history(history) for history in self.histories],
            "trainers_draws": {position: plain_rng(state) for position, state in self.trainers_draws.items()},
            "rng": plain_rng(generators.capture()),
        }

    def load(self, saved: dict[str, Any]) -> None:
        """Load everything but the keys, which only the sampler can give."""
        self.drawn, self.delivered, self.next_worker = saved["drawn"], saved["delivered"], saved["next_worker"]
        self.spares.extend(map(tuple, saved["spares"]))
        self.budget.resume(saved["samples_seen"], {identify(key): met_at for key, met_at in saved["bad_samples"]})
        self.rng_before_draw = {index: rng_from(state) for index, state in saved["rng_before_draw"].items()}
        self.generators_before_first = saved["generators_before_first"]
        self.worker_rngs = [rng_from(state) for state in saved["worker_rngs"]]
        self.histories = load_histories(saved)
        self.trainers_draws = {position: rng_from(state) for position, state in saved["trainers_draws"].items()}


_HISTORY_FACTS = (
    *("position", "ahead", "restarts", "is_random", "length", "collating_draws", "has_crashed", "ended"),
    *("first_item_seconds", "epoch_counts", "later_counts"),
)


def _save_history(history: StreamHistory) -> dict[str, Any]:
    """A dataset's state is saved unpickled: nested in a pickle, it would bypass `weights_only`."""
    start = history.start_state
    return {
        **{name: getattr(history, name) for name in _HISTORY_FACTS},
        "has_begun": history.epoch >= 0,
        "origin": plain_rng(history.origin),
        "prints": [list(pair) for pair in history.outer_fingerprints()],
        "rng_at": {position: plain_rng(state) for position, state in history.rng_at.items()},
        "lacks_items": history.lacks_items,
        "start_state": start and [start.state and pickle.loads(start.state), start.counts],
        "checkpoints": [
            [position, plain_rng(rng), state and pickle.loads(state)] for position, rng, state in history.checkpoints
        ],
    }


def load_histories(saved: dict[str, Any]) -> list[StreamHistory]:
    return [_load_history(each) for each in saved["trails"]]


def _load_history(saved: dict[str, Any]) -> StreamHistory:
    history = StreamHistory(epoch=0 if saved["has_begun"] else -1)
    history.advance(Step(saved["position"], [tuple(pair) for pair in saved["prints"]], None, {}, ()))
    vars(history).update({name: saved[name] for name in _HISTORY_FACTS})
    history.origin = rng_from(saved["origin"])
    # Older states lack these three.
    history.rng_at = {position: rng_from(state) for position, state in saved.get("rng_at", {}).items()}
    history.lacks_items = saved.get("lacks_items", False)
    if start := saved.get("start_state"):
        history.start_state = EpochState(start[0] and pickle.dumps(start[0]), start[1])
    for position, rng, state in saved["checkpoints"]:
        history.checkpoints.append(Checkpoint(position, rng_from(rng), state and pickle.dumps(state)))
    return history
