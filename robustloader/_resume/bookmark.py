"""An epoch's position as of the last delivered batch, and its saved form. docs/resuming.md describes that."""

from __future__ import annotations

import contextlib
import pickle
from collections import deque
from typing import Any, NamedTuple

from .. import _rng
from .._fetch.fingerprint import fingerprint
from .._fetch.jobs import Outcome
from .._policy.budget import Budget
from .._policy.keys import identify
from .._policy.trail import Checkpoint, EpochState, Step, Trail
from .._rng import RngState
from .._trainer.tasks import Task
from .plain import NotPlain, plain_key, plain_rng, rng_from

_DRAWS_KEPT = 64
_SPARES_KEPT = 8


class Drawn(NamedTuple):
    """A batch of keys that has not been delivered."""

    keys: list[Any]
    avoid: list[int]
    once: list[int]


class Bookmark:
    """It refers to no process and no batch, so it can outlive its iterator."""

    def __init__(self, workers: int, at_start: dict[str, Any], budget: Budget) -> None:
        self.at_start = at_start  # the seeds, and the sampler's state before `iter(sampler)`
        self.budget = budget
        self.finished = False
        self.drawn = self.delivered = self.next_worker = 0
        self.outstanding: dict[int, Drawn] = {}  # by the order of drawing
        self.last: tuple[int, list[Any]] | None = None
        self.spares: deque[tuple[int, list[int]]] = deque(maxlen=_SPARES_KEPT)  # each with its bad positions
        self.rng_before_draw: dict[int, RngState] = {}
        self.generators_before_first: dict[str, Any] = {}
        self.worker_rngs: list[RngState | None] = [None] * max(workers, 1)
        self.trails = [Trail() for _ in self.worker_rngs]
        self.trainers_draws: dict[int, RngState] = {}  # for a stream with no workers

    def note_draw(self, before: RngState) -> None:
        if self.drawn == 0 or _rng.capture() != before:
            self.rng_before_draw[self.drawn] = before
            if len(self.rng_before_draw) > _DRAWS_KEPT:
                del self.rng_before_draw[sorted(self.rng_before_draw)[1]]

    def note_drawn(self, task: Task) -> None:
        task.index, self.drawn = self.drawn, self.drawn + 1
        self.outstanding[task.index] = Drawn(task.keys, sorted(task.job.avoid), sorted(task.job.once))

    def note_handled(self, task: Task, outcome: Outcome, delivered: bool) -> None:
        drawn = self.outstanding.pop(task.index, None)
        if drawn is None:
            return
        worker = task.worker or 0
        self.last, self.next_worker = (task.index, drawn.keys), (worker + 1) % len(self.trails)
        self.delivered += delivered
        self.worker_rngs[worker] = outcome.rng or self.worker_rngs[worker]
        if outcome.step is not None:
            self.trails[worker].advance(Step(*outcome.step))
        elif delivered and outcome.loaded:
            self.spares.append((task.index, sorted({*task.job.avoid, *outcome.failures})))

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
            "trails": [_save_trail(trail) for trail in self.trails],
            "trainers_draws": {position: plain_rng(state) for position, state in self.trainers_draws.items()},
            "rng": plain_rng(_rng.capture()),
        }

    def load(self, saved: dict[str, Any]) -> None:
        """All but what needs the keys, which only the sampler can give."""
        self.drawn, self.delivered, self.next_worker = saved["drawn"], saved["delivered"], saved["next_worker"]
        self.spares.extend(map(tuple, saved["spares"]))
        self.budget.resume(saved["samples_seen"], {identify(key): met_at for key, met_at in saved["bad_samples"]})
        self.rng_before_draw = {index: rng_from(state) for index, state in saved["rng_before_draw"].items()}
        self.generators_before_first = saved["generators_before_first"]
        self.worker_rngs = [rng_from(state) for state in saved["worker_rngs"]]
        self.trails = load_trails(saved)
        self.trainers_draws = {position: rng_from(state) for position, state in saved["trainers_draws"].items()}


_TRAIL_FACTS = (
    *("position", "ahead", "restarts", "is_random", "length", "collating_draws", "has_crashed", "ended"),
    *("first_item_seconds", "epoch_counts", "later_counts"),
)


def _save_trail(trail: Trail) -> dict[str, Any]:
    """A dataset's state goes in as itself: hidden in a pickle, it would get past `weights_only`."""
    start = trail.start_state
    return {
        **{name: getattr(trail, name) for name in _TRAIL_FACTS},
        "has_begun": trail.epoch >= 0,
        "origin": plain_rng(trail.origin),
        "prints": [list(pair) for pair in trail.outer_prints()],
        "rng_at": {position: plain_rng(state) for position, state in trail.rng_at.items()},
        "lacks_items": trail.lacks_items,
        "start_state": start and [start.state and pickle.loads(start.state), start.counts],
        "checkpoints": [
            [position, plain_rng(rng), state and pickle.loads(state)] for position, rng, state in trail.checkpoints
        ],
    }


def load_trails(saved: dict[str, Any]) -> list[Trail]:
    return [_load_trail(each) for each in saved["trails"]]


def _load_trail(saved: dict[str, Any]) -> Trail:
    trail = Trail(epoch=0 if saved["has_begun"] else -1)
    trail.advance(Step(saved["position"], [tuple(pair) for pair in saved["prints"]], None, {}, ()))
    vars(trail).update({name: saved[name] for name in _TRAIL_FACTS})
    trail.origin = rng_from(saved["origin"])
    # Older states lack these three.
    trail.rng_at = {position: rng_from(state) for position, state in saved.get("rng_at", {}).items()}
    trail.lacks_items = saved.get("lacks_items", False)
    if start := saved.get("start_state"):
        trail.start_state = EpochState(start[0] and pickle.dumps(start[0]), start[1])
    for position, rng, state in saved["checkpoints"]:
        trail.checkpoints.append(Checkpoint(position, rng_from(rng), state and pickle.dumps(state)))
    return trail
