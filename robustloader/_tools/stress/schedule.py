"""The rounds, and their faults. A seed and a round's number decide all of it."""

from __future__ import annotations

import random
from enum import Enum
from typing import NamedTuple

BATCH_SIZE, WORKERS, MOST_TUNED_WORKERS = 4, 2, 5
_CALM = 10  # fault-free batches at each end of an epoch, but for an outage at the start
_GAP = 6  # batches between faults: more than torch prefetches, so that most recoveries don't overlap
_LEAK_GAP = 28
_FAULTS_IN_A_LONG_ROUND = 70


class Kind(Enum):
    KILL = "killed worker"
    SEGFAULT = "segfault"
    FREEZE = "frozen worker"
    HANG = "hang"
    ERROR = "passing error"
    OUTAGE = "outage"
    SUPERVISOR = "killed supervisor"
    LEAK = "leak"
    RAISES = "bad sample: raises"
    NONE = "bad sample: None"
    CRASHES = "bad sample: crashes"
    HANGS = "bad sample: hangs"
    BAD_RUN = "a run of bad samples"
    IN_PLACE = "bad, edited in place"  # a bad sample in a dataset that edits its stored arrays as it loads
    UNLUCKY = "unlucky draw"
    PARTIAL = "partial outage"
    EARLY = "outage at the start"
    LOST_STORAGE = "storage lost for good"
    TRAINER = "killed trainer"


REASONS = {Kind.RAISES: "error", Kind.NONE: "none", Kind.CRASHES: "crash", Kind.HANGS: "hang"}
REASONS.update(dict.fromkeys((Kind.BAD_RUN, Kind.IN_PLACE), "error"))
_SINGLE = (Kind.RAISES, Kind.NONE, Kind.CRASHES, Kind.HANGS)
# These faults advance the generators, so under torch's seeding their rounds' dataset seeds each sample itself.
RESEEDED = (*REASONS, Kind.UNLUCKY)
FROM_OUTSIDE = (Kind.KILL, Kind.SUPERVISOR, Kind.TRAINER)
DEATHS = (Kind.KILL, Kind.SEGFAULT, Kind.FREEZE, Kind.HANG)
_PASSING = (*DEATHS, Kind.ERROR, Kind.OUTAGE, Kind.SUPERVISOR)
# Each kind occurs once, and then at random with these weights. Kinds that cost a timeout are rare.
_WEIGHTS = {Kind.KILL: 30, Kind.SEGFAULT: 30, Kind.ERROR: 20, Kind.SUPERVISOR: 8, Kind.OUTAGE: 3}
_WEIGHTS.update({Kind.FREEZE: 1, Kind.HANG: 1, Kind.RAISES: 15, Kind.NONE: 25, Kind.CRASHES: 15})
_WEIGHTS.update({Kind.UNLUCKY: 30, Kind.BAD_RUN: 10, Kind.IN_PLACE: 30, Kind.PARTIAL: 3})

MAP, STREAM, RANKS = LAYOUTS = ("map-style", "stream", "2 ranks")
_CYCLE: list[tuple[str, tuple[Kind, ...]]] = [
    (MAP, ()),
    (MAP, (*_PASSING, Kind.PARTIAL, Kind.EARLY)),
    (MAP, (*_SINGLE, Kind.KILL, Kind.SEGFAULT)),
    (STREAM, _PASSING),
    (STREAM, (*_SINGLE, Kind.KILL, Kind.SEGFAULT)),
    (RANKS, (*_PASSING, Kind.RAISES, Kind.NONE, Kind.CRASHES)),
    (MAP, (Kind.LEAK,)),
    (STREAM, (Kind.LEAK,)),
    (STREAM, (Kind.LOST_STORAGE,)),
    (RANKS, (Kind.LOST_STORAGE,)),
    (MAP, (Kind.TRAINER,)),
    (MAP, (Kind.UNLUCKY, Kind.BAD_RUN, Kind.ERROR, Kind.KILL, Kind.SEGFAULT)),
    (STREAM, (Kind.UNLUCKY, Kind.BAD_RUN, Kind.PARTIAL, Kind.EARLY, Kind.KILL)),
    (RANKS, (Kind.PARTIAL, Kind.EARLY, Kind.UNLUCKY, Kind.KILL)),
    (MAP, (Kind.IN_PLACE, Kind.NONE, Kind.ERROR, Kind.OUTAGE, Kind.KILL)),
]
ROUNDS_IN_A_CYCLE = len(_CYCLE)
_SEEDED_BY_SAMPLE = (2, 11, 13)  # places in the first cycle. In every second cycle it is the other map-style rounds.
_WITH_LESS_WORK = (0, 1)  # places whose faults all pass, since the next epoch would meet a bad sample again


class Fault(NamedTuple):
    kind: Kind
    rank: int
    batch: int
    position: int
    draw: float  # from 0 to 1: which worker, or how long

    @property
    def samples(self) -> int:
        """How many consecutive samples the fault affects. A run of bad samples covers at least one whole batch."""
        return 2 * BATCH_SIZE + int(self.draw * BATCH_SIZE) if self.kind is Kind.BAD_RUN else 1


class Round(NamedTuple):
    number: int
    seed: int
    layout: str
    batches: int  # for each rank
    faults: list[Fault]
    lockstep: bool = False
    seeding: str = "worker"
    autotune: bool = False
    does_less: bool = False  # with a cache and `overlap_epochs`, and with an epoch after the one that has the faults

    @property
    def ranks(self) -> int:
        return 2 if self.layout == RANKS else 1

    @property
    def samples(self) -> int:
        return self.batches * BATCH_SIZE * self.ranks

    def has(self, *kinds: Kind) -> bool:
        return any(fault.kind in kinds for fault in self.faults)


def round_at(seed: int, number: int, is_builtin: bool, is_stream: bool) -> Round:
    """The first cycle is short, and so is every round on a user's dataset, which may be slow."""
    layout, kinds = _CYCLE[number % len(_CYCLE)]
    if is_stream:  # only `guarded` lets a stream go on from a sample that always fails
        layout = STREAM if layout == MAP else layout
        kinds = tuple(kind for kind in kinds if kind not in (*RESEEDED, Kind.PARTIAL, Kind.EARLY) or kind is Kind.NONE)
    rng = random.Random(f"{seed} {number}")
    chosen = list(kinds)
    if is_builtin and number >= len(_CYCLE) and len(kinds) > 1:
        chosen += rng.choices(kinds, [_WEIGHTS.get(kind, 0) for kind in kinds], k=_FAULTS_IN_A_LONG_ROUND)
    rng.shuffle(chosen)
    cycle, place = divmod(number, len(_CYCLE))
    seeds_samples = (place in _SEEDED_BY_SAMPLE) != cycle % 2 and layout != STREAM and not is_stream
    is_tuned = seeds_samples and place % 2 == cycle // 2 % 2 and Kind.LEAK not in kinds
    return _lay_out(rng, number, layout, chosen)._replace(
        seeding="sample" if seeds_samples else "worker",
        autotune=is_tuned,
        does_less=is_builtin and seeds_samples and cycle % 2 == 1 and place in _WITH_LESS_WORK,
    )


def round_of_one(seed: int, kind: Kind, is_stream: bool) -> Round:
    return _lay_out(random.Random(f"{seed} {kind.name}"), 0, STREAM if is_stream else MAP, [kind])


def _lay_out(rng: random.Random, number: int, layout: str, kinds: list[Kind]) -> Round:
    faults, batch = [], _CALM
    for kind in kinds:
        batch += rng.randrange(2)
        rank = rng.randrange(2) if layout == RANKS else 0
        struck = rng.randrange(WORKERS) if kind is Kind.EARLY else batch
        faults.append(Fault(kind, rank, struck, rng.randrange(BATCH_SIZE), rng.random()))
        batch += span_of(kind)
    batches = (batch + _CALM) // WORKERS * WORKERS
    lockstep = layout == RANKS and (Kind.LOST_STORAGE in kinds or rng.random() < 0.5)
    return Round(number, rng.randrange(1 << 31), layout, batches, faults, lockstep)


def span_of(kind: Kind) -> int:
    """How many batches a fault of this kind can delay."""
    return _LEAK_GAP if kind is Kind.LEAK else _GAP + 4 * (kind is Kind.BAD_RUN)
