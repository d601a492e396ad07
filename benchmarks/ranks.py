"""What the checks between ranks cost, with many simulated ranks on one real `TCPStore`.

Each simulated rank has a connection of its own, and the loader's own code for what its thread does each second. They
are replicas in groups of 8, under a `DistributedSampler`, and each meets the same bad sample once.
"""

from __future__ import annotations

import datetime
import resource
import time
from typing import Any

import torch
import torch.distributed as dist
from processes import isolated
from report import Options, Report
from torch.utils.data import DistributedSampler

from robustloader._fetch.fingerprint import fingerprint
from robustloader._ranks import overlap, replicas
from robustloader._ranks.failure_watcher import SharedNotices

RANKS, GROUP, SECONDS, STEP = (256, 1024), 8, 6, 0.1
FILES = [f"{number}.jpg" for number in range(100_000)]


class Counted:
    calls = 0

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        Counted.calls += 1
        return getattr(self._store, name)


class Rank:
    def __init__(self, rank: int, ranks: int, port: int) -> None:
        self._share = rank // GROUP
        self._store = Counted(dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=60)))
        self._notices, self._replicas = SharedNotices(self._store), replicas.Replicas(rank)
        self._deal = overlap.Deal(DistributedSampler(FILES, ranks // GROUP, self._share), FILES, rank, ranks)
        overlap._deals.clear()  # each rank would have a process of its own
        self._deal.enrol()

    def live(self, second: int, images: torch.Tensor) -> None:
        replicas._times_seen.clear()
        for index in range(round(second / STEP), round((second + 1) / STEP)):
            is_bad = index == 25
            digest = fingerprint((images, self._share, index))
            self._replicas.note_batch(replicas.Seen(1, index, digest, is_bad, "bad" if is_bad else None))
        findings = [None if self._deal.is_settled else self._deal.exchange(self._store)]
        if any([*findings, self._replicas.exchange(self._store), self._notices.read()]):
            raise SystemExit("a check raised a false alarm")


def simulate(ranks: int) -> dict[str, float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    everyone, images = [Rank(rank, ranks, host.port) for rank in range(ranks)], torch.rand(64, 3, 224, 224)
    began, own, total = time.perf_counter(), time.thread_time(), time.process_time()
    for second in range(SECONDS):
        for rank in everyone:
            rank.live(second, images)
    seconds, served = time.perf_counter() - began, time.process_time() - total - (time.thread_time() - own)
    return {"calls": Counted.calls / SECONDS, "server": served / SECONDS, "share": seconds / ranks / SECONDS}


def measure(options: Options) -> Report:
    report = Report({ranks: isolated(simulate, ranks) for ranks in RANKS})
    few, many = report.data.values()
    table = report.table("Simulated ranks", ["Measure", *(f"{ranks:,} ranks" for ranks in RANKS), "Target"])
    linear = report.at_most("the calls", many["calls"], 1.05 * few["calls"] * RANKS[1] / RANKS[0])
    table.append(["Calls of the store a second", few["calls"], many["calls"], linear])
    table.append(["% of a core that its server uses", 100 * few["server"], 100 * many["server"], None])
    small = report.at_most("the share of a step", 100 * many["share"], 1)
    table.append(["% of a 100 ms step, in the trainer and its thread", 100 * few["share"], 100 * many["share"], small])
    return report
