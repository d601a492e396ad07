"""The cores that a rank has."""

from __future__ import annotations

import math
from typing import NamedTuple


class Cores(NamedTuple):
    on_host: int
    allowed: int  # by the affinity mask
    quota: float | None  # of the cgroup
    ranks: int  # on this host
    has_own_mask: bool  # the launcher has given this rank cores of its own

    @property
    def share(self) -> float:
        """How many this rank can use without taking any from another."""
        by_mask = self.allowed if self.has_own_mask else self.allowed / self.ranks
        return min(by_mask, min(self.on_host, self.quota or self.on_host) / self.ranks)


def workers_to_fill(cores: float, seconds: float, cpu: float) -> int:
    """How many workers keep the cores busy, if work that takes `seconds` on a free core uses `cpu` of it."""
    return max(1, math.ceil(cores - 0.25), int(cores * seconds / max(cpu, 1e-9)))
