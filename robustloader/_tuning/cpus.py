"""The cores that this process may use, and how many ranks share them."""

from __future__ import annotations

import contextlib
import math
import os
from typing import NamedTuple, Sequence

import psutil

from .._platform.limits import cpu_quota

# For torchrun, Open MPI, Intel's MPI and SLURM: the number of ranks on the host, and a variable that only a rank has.
_LAUNCHERS = {
    "LOCAL_WORLD_SIZE": "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALNRANKS": "MPI_LOCALRANKID",
    "SLURM_STEP_TASKS_PER_NODE": "SLURM_STEP_ID",
}
_MOST_THREADS = 4


def cores() -> Cores:
    on_host = os.cpu_count() or 1
    own = allowed_cores(os.getpid()) or on_host
    ranks, mark = _local_ranks()
    return Cores(on_host, own, cpu_quota(), ranks, own < (allowed_cores(_launcher(mark)) or own))


def allowed_cores(pid: int) -> int | None:
    with contextlib.suppress(AttributeError, psutil.Error, OSError):  # macOS has no masks
        return len(psutil.Process(pid).cpu_affinity())
    return None


def _local_ranks() -> tuple[int, str | None]:
    """With the variable that marks the processes of one rank, if there is one."""
    import torch  # here, since `report` reads diagnoses without it

    is_in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    world = torch.distributed.get_world_size() if is_in_a_job else 1
    for name, mark in _LAUNCHERS.items():
        if ranks := _number_in(name):
            in_each_task = world // (_number_in("SLURM_NTASKS") or world) if name.startswith("SLURM") else 1
            return (ranks * in_each_task, None) if in_each_task > 1 else (ranks, mark)
    # As under Lightning's own launcher: one for each GPU, or all are here.
    return min(world, torch.cuda.device_count() if torch.cuda.is_initialized() else world), None


def _number_in(variable: str) -> int:
    """SLURM's may look like "4(x2),3"."""
    number = os.environ.get(variable, "").split(",")[0].partition("(")[0]
    return int(number) if number.isdecimal() else 0


def _launcher(mark: str | None) -> int:
    """The pid of the nearest ancestor that is not part of this rank, as a wrapping script is."""
    pid = os.getppid()
    with contextlib.suppress(psutil.Error, OSError):
        while mark and mark in os.environ and psutil.Process(pid).environ().get(mark) == os.environ[mark]:
            pid = psutil.Process(pid).ppid()
    return pid


def placement() -> tuple[Placement, list[int]]:
    """With the ids of the busy threads: those that have had a quarter of the busiest one's CPU time."""
    cores: tuple[int, ...] = ()
    times: dict[int, float] = {}
    with contextlib.suppress(AttributeError, psutil.Error, OSError):
        times = {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
        cores = tuple(psutil.Process().cpu_affinity())
    busy = [thread for thread, seconds in times.items() if seconds >= max(max(times.values()) / 4, 0.02)]
    return Placement(cores, max(1, len(busy))), busy


def queued_seconds(threads: Sequence[int] = ()) -> float:
    """How long the main thread, or these on average, have waited for a core. Always 0 where the system doesn't say."""
    paths = [f"/proc/self/task/{thread}/schedstat" for thread in threads[:_MOST_THREADS]] or ["/proc/self/schedstat"]
    nanoseconds = 0
    for path in paths:
        with contextlib.suppress(OSError, IndexError), open(path, "rb", buffering=0) as file:
            nanoseconds += int(file.read(128).split()[1])
    return nanoseconds / len(paths) / 1e9


class Cores(NamedTuple):
    """The cores that a rank has."""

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


class Placement(NamedTuple):
    """How a worker uses the cores."""

    cores: tuple[int, ...]  # that it may run on; empty if that isn't known
    busy_threads: int
