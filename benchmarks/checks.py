"""What the checks for wrong data cost, and what a `SharedList` saves."""

from __future__ import annotations

import gc
import pickle
import random
import statistics
import time
from typing import Any, Callable, Iterator

import psutil
import torch
from epoch import consume
from loaders.common import arguments
from processes import adopt_orphans, isolated
from report import Options, Report
from workloads import WORKLOADS, make

from robustloader import DataLoader, SharedList

MIB = 1 << 20
PAIRS_PER_ROUND = 60  # one pair is about 10% out, and the target is 2%
OBJECTS, RECORDS, WORKERS = 10_000_000, 2_000_000, 8


def in_pairs(timed: Callable[[str | None], float], pairs: int) -> list[tuple[float, float]]:
    """With checks and without. Each goes first in half of the pairs."""
    orders = (("warn", None)[:: 1 if pair % 2 else -1] for pair in range(pairs))
    return [(times["warn"], times[None]) for times in ({each: timed(each) for each in order} for order in orders)]


def epoch_ratios(name: str, scale: float) -> list[float]:
    adopt_orphans()
    dataset = make(WORKLOADS[name], scale)

    def timed(checks: str | None) -> float:
        return consume(lambda: DataLoader(**arguments(dataset), checks=checks), dataset.batches).seconds

    return [on / off for on, off in in_pairs(timed, PAIRS_PER_ROUND)]


def epoch_ratio(name: str, options: Options) -> float:
    rounds = [isolated(epoch_ratios, name, options.scale) for _ in range(options.rounds)]
    return statistics.median(ratio for ratios in rounds for ratio in ratios)


class Labels(torch.utils.data.Dataset):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> int:
        row = self.rows[index]
        return row["label"] + len(row["path"])


def records(count: int) -> Iterator[dict[str, Any]]:
    return ({"path": f"images/{index:09}.jpg", "label": 1000 + index} for index in range(count))


def added_milliseconds(objects: int, pairs: int) -> tuple[float, float]:
    """To `iter()`, and to the first batch. Persistent workers have the most checks."""
    dataset = Labels(list(records(objects // 3)))  # a dict, a string and a number
    gc.collect()

    def timed(checks: str | None, batches: int) -> float:
        with DataLoader(dataset, 32, num_workers=2, persistent_workers=True, checks=checks) as loader:
            began = time.perf_counter()
            list(zip(range(batches), loader))
            return time.perf_counter() - began

    to_iter, to_first = (in_pairs(lambda checks: timed(checks, batches), pairs) for batches in (0, 1))  # noqa: B023
    return tuple(1e3 * statistics.median(on - off for on, off in each) for each in (to_iter, to_first))


def tree_bytes() -> int:
    """Shared pages count once."""
    this = psutil.Process()
    return sum(each.memory_full_info().pss for each in (this, *this.children(recursive=True)))


def memory_of(keep: Callable[[Any], Any] | None, count: int) -> tuple[int, int]:
    """Of one copy, and of all processes once every record has been read. With no `keep`, the workers have no data."""
    before = tree_bytes()
    rows = None if keep is None else keep(records(count))
    one_copy = tree_bytes() - before
    dataset = range(count) if rows is None else Labels(rows)
    # A list of shuffled keys would itself be a tenth of the memory.
    order = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=2 * count)
    with DataLoader(dataset, 1000, sampler=order, num_workers=WORKERS, persistent_workers=True, checks=None) as loader:
        for _ in loader:
            pass
        return one_copy, tree_bytes() - before


def read_ratio(count: int, rounds: int) -> float:
    shared, pickles = SharedList(records(count)), [pickle.dumps(row, -1) for row in records(count)]
    loads, ratios = pickle.loads, []
    for _ in range(5 * rounds):
        indices = [random.randrange(count) for _ in range(count // 20)]
        began = time.perf_counter()
        for index in indices:
            shared[index]
        between = time.perf_counter()
        for index in indices:
            loads(pickles[index])
        ratios.append((between - began) / (time.perf_counter() - between))
    return statistics.median(ratios)


def measure(options: Options) -> Report:
    pairs, objects, count = PAIRS_PER_ROUND * options.rounds, int(OBJECTS * options.scale), int(RECORDS * options.scale)
    rows: list[tuple[str, float, float | None]] = [
        (f"An epoch of `{name}` with checks / without", epoch_ratio(name, options), 1.02) for name in ("tiny", "nested")
    ]
    to_iter, to_first = isolated(added_milliseconds, objects, pairs // 6)
    rows.append((f"ms added to `iter()`, with {objects:,} objects", to_iter, 20))
    rows.append(("ms added to its first batch", to_first, None))
    empty = isolated(memory_of, None, count)[1]
    for name, keep, limit in (("list", list, None), ("SharedList", SharedList, 1.2)):
        one_copy, total = isolated(memory_of, keep, count)
        label = f"{WORKERS} workers on {count:,} dicts in a `{name}` / one copy ({one_copy // MIB} MiB)"
        rows.append((label, (total - empty) / one_copy, limit))
    rows.append(("Reading an item / `pickle.loads` of it", isolated(read_ratio, count, options.rounds), 1.5))
    report = Report({name: value for name, value, _ in rows})
    table = report.table("Checks and SharedList", ["Measure", "Result", "Target"])
    table.extend([name, value, limit and report.at_most(name, value, limit)] for name, value, limit in rows)
    return report
