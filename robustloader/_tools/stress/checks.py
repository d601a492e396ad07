"""Checks a round's observations against the five promises."""

from __future__ import annotations

from collections import Counter
from typing import Iterator, NamedTuple

from ..._text import count, duration, one_line, show_key
from .faulty import STORAGE_DOWN
from .schedule import DEATHS, REASONS, STREAM, Kind, Round
from .trainers import TIME_TO_LEAVE, Verdict
from .trial import Observation, numbers_struck
from .workload import Workload

PROMISES = {
    1: "Drop-in",
    2: "A fault that passes leaves no trace",
    3: "A bad sample costs that sample only",
    4: "Never silent, never stuck",
    5: "Nothing is left behind",
}


class Breach(NamedTuple):
    promise: int
    text: str


def breaches_in(verdict: Verdict, plan: Round, workload: Workload) -> Iterator[Breach]:
    if verdict.is_stuck:
        yield Breach(4, f"no batch and no error came for {duration(workload.stuck_after)}")
        return
    if verdict.left_behind:
        yield Breach(5, f"{duration(TIME_TO_LEAVE)} after the trainer, still running: {', '.join(verdict.left_behind)}")
    observed = []
    for rank, (seen, status) in enumerate(zip(verdict.results, verdict.statuses)):
        prefix = f"rank {rank}: " * (plan.ranks > 1)
        if not isinstance(seen, Observation):
            how = f"ended with status {status}" if seen is None else f"raised {one_line(seen[-600:])}"
            yield Breach(4, f"{prefix}the trainer {how}")
            continue
        observed.append(seen)
        for check in (_ending, _batches, _records):
            yield from (Breach(promise, prefix + text) for promise, text in check(seen, plan, workload))
    if len(steps := {len(seen.delivered) for seen in observed}) > 1:
        yield Breach(3, f"the ranks took different numbers of steps: {sorted(steps)}")


def _promise_of(plan: Round) -> int:
    return 3 if plan.has(*REASONS) else 2 if plan.faults else 1


def _ending(seen: Observation, plan: Round, _: Workload) -> Iterator[Breach]:
    if plan.has(Kind.TRAINER):
        return
    if plan.has(Kind.LOST_STORAGE):
        if STORAGE_DOWN not in (seen.error or ""):
            yield Breach(4, f"the storage was lost, and the epoch ended with {seen.error or 'no error'}")
    elif seen.error is not None:
        yield Breach(
            _promise_of(plan), f"after {count(len(seen.delivered), 'batch', 'batches')} it raised {seen.error}"
        )
    elif len(seen.delivered) != len(seen.clean):
        yield Breach(_promise_of(plan), f"it gave {len(seen.delivered)} batches, and torch {len(seen.clean)}")
    elif seen.next_epoch_differs:
        yield Breach(_promise_of(plan), "the next epoch, from the cache and begun early, was not the clean run's")
    elif not seen.has_torchs_rng_state:
        yield Breach(1, "the trainer's generators were not left as torch leaves them")
    if seen.descriptors_left:
        yield Breach(5, f"descriptors stayed open: {show_key(seen.descriptors_left)}")


def _bad_samples(seen: Observation) -> dict[int, str]:
    bad = (fault for fault in seen.faults if fault.kind in REASONS)
    return {number: REASONS[fault.kind] for fault in bad for number in numbers_struck(fault, seen.clean)}


def _batches(seen: Observation, plan: Round, workload: Workload) -> Iterator[Breach]:
    """Reports only the first wrong batch, since later ones follow from it."""
    if seen.changed:
        yield Breach(1, f"batch {seen.changed[0]} changed after it was delivered")
    bad, clean_run = _bad_samples(seen), "torch's" if plan.seeding == "worker" else "the clean run's"
    good = {number for batch in seen.clean for number in batch.numbers} - bad.keys()
    # Under torch's seeding the dataset seeds itself, so these are the same on a new draw.
    unlucky = (fault for fault in seen.faults if fault.kind is Kind.UNLUCKY and plan.seeding == "sample")
    redrawn = {number for fault in unlucky for number in numbers_struck(fault, seen.clean)}
    for index, (ours, theirs) in enumerate(zip(seen.delivered, seen.clean)):
        holes = [position for position, number in enumerate(theirs.numbers) if number in bad]
        fits = (
            number in good if position in holes else number == theirs.numbers[position]
            for position, number in enumerate(ours.numbers)
        )
        is_whole = not holes and redrawn.isdisjoint(theirs.numbers)
        expected = theirs.digest if is_whole else seen.rebuilt.get(index, ours.digest)
        changed = [
            number
            for number, one, other in zip(theirs.numbers, ours.checksums, theirs.checksums)
            if one != other and number in good and number not in redrawn
        ]
        if len(ours.numbers) != len(theirs.numbers) or not all(fits):
            yield Breach(
                _promise_of(plan), f"batch {index} has samples {ours.numbers}, and {clean_run} {theirs.numbers}"
            )
        elif ours.substituted != holes:
            yield Breach(3, f"batch {index} has substitutes at {holes}, and health says {ours.substituted}")
        elif changed and workload.is_repeatable:
            yield Breach(_promise_of(plan), f"the good samples {changed} of batch {index} differ from {clean_run}")
        elif ours.digest != expected and workload.is_repeatable:
            yield Breach(_promise_of(plan), f"the content of batch {index} differs from {clean_run}")
        else:
            continue
        return


def _known_by_position(plan: Round, workload: Workload) -> set[str]:
    """The quarantine reasons whose records have a stream position as their key, not a sample's number."""
    if workload.data.is_stream:
        return set(REASONS.values())
    # A user's samples go to a `collate_fn`, and `guarded` leaves a None for that to judge.
    return {REASONS[Kind.NONE]} if plan.layout == STREAM and not workload.is_builtin else set()


def _records(seen: Observation, plan: Round, workload: Workload) -> Iterator[Breach]:
    if plan.has(Kind.TRAINER) or (seen.error is not None and not plan.has(Kind.LOST_STORAGE)):
        return
    bad, logged = _bad_samples(seen), Counter(kind for kind, _ in seen.events)
    unkeyed = _known_by_position(plan, workload)
    ours, due = (
        Counter((None if reason in unkeyed else key, reason) for key, reason in records.items())
        for records in (seen.quarantine, bad)
    )
    if not unkeyed and (good := [key for key in seen.ever_quarantined if key not in bad]):
        yield Breach(3, f"good samples were quarantined: {show_key(good)}")
    elif ours != due:
        yield Breach(3 if bad else 2, f"the quarantine is {show_key(seen.quarantine)}, not {show_key(bad)}")
    elif logged["quarantine"] != len(bad):
        yield Breach(4, f"{logged['quarantine']} of {count(len(bad), 'bad sample')} were logged")
    if not plan.faults and seen.events:
        yield Breach(1, f"a run with no fault logged: {', '.join(logged)}")
    if seen.leak_went_unchecked:
        yield Breach(4, "a worker grew to 1.5 times memory_budget, and was left running")
    named = {pid for _, pid in seen.events}
    for fault, (pid, parent) in zip(seen.faults, seen.victims):
        if fault.kind is Kind.LEAK:
            is_logged = bool(logged["recycle"] or pid in named)
        elif fault.kind is Kind.UNLUCKY:
            is_logged = bool(logged["redraw"])
        else:  # a worker that died with its supervisor is covered by the supervisor's event
            is_logged = fault.kind not in (*DEATHS, Kind.SUPERVISOR) or pid in named or parent in named
        if pid and not is_logged:
            yield Breach(4, f"the {fault.kind.value} at batch {fault.batch} was not logged")
