"""The cores that this process may use, and how many ranks share them."""

from __future__ import annotations

import contextlib
import os
from typing import Sequence

import psutil
import torch

from .._core.cores import Cores
from .._core.costs import Placement
from .limits import cpu_quota

# As torchrun, Open MPI, Intel's MPI and SLURM set them. SLURM's may look like "4(x2),3".
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")
_MOST_THREADS = 4


def cores() -> Cores:
    on_host = os.cpu_count() or 1
    own = allowed_cores(os.getpid()) or on_host
    return Cores(on_host, own, cpu_quota(), _local_ranks(), own < (allowed_cores(os.getppid()) or own))


def allowed_cores(pid: int) -> int | None:
    with contextlib.suppress(AttributeError, psutil.Error, OSError):  # macOS has no masks
        return len(psutil.Process(pid).cpu_affinity())
    return None


def _local_ranks() -> int:
    for name in _LOCAL_RANKS:
        number = os.environ.get(name, "").split(",")[0].partition("(")[0]
        if number.isdecimal() and int(number):
            return int(number)
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 1
    ranks = torch.distributed.get_world_size()  # as under Lightning's own launcher: one for each GPU, or all are here
    return min(ranks, torch.cuda.device_count() if torch.cuda.is_initialized() else ranks)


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
