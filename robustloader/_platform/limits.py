"""The memory and CPU limits that the kernel enforces on this process, and its count of OOM kills.

The files are those of the kernel's admin guide: cgroup-v1/memory.rst, cgroup-v2.rst, sched-bwc.rst and proc.rst.
"""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import Iterator, NamedTuple

import psutil

from .system import is_linux

_NO_LIMIT = 1 << 60  # v1 writes the largest multiple of the page size


class Limit(NamedTuple):
    name: str
    total: int
    room: int  # the memory still available, counting the cache that the kernel would drop
    kills: bool = True  # at `memory.high` the kernel only slows the processes down


class OomKills(NamedTuple):
    """None where the kernel doesn't say."""

    in_cgroup: int | None
    on_host: int | None


class Limits:
    def __init__(self, root: str = "/") -> None:
        self._root = Path(root)
        self._version, self._levels = _find_cgroup(self._root, "memory")

    def tightest(self, that_kills: bool = False) -> Limit | None:
        """The limit with the least room, among the host's memory and this process's cgroups."""
        limits = (limit for limit in (*self._of_cgroups(), *self._of_host()) if limit.kills or not that_kills)
        return min(limits, key=lambda limit: limit.room, default=None)

    def kills_as_a_group(self) -> bool:
        """Whether the OOM killer ends a whole cgroup along with its victim, as on Kubernetes."""
        return any(_number(level / "memory.oom.group") for level in self._levels)

    def oom_kills(self) -> OomKills:
        file = "memory.oom_control" if self._version == 1 else "memory.events"
        counts = (_table(level / file).get("oom_kill") for level in self._levels)
        in_cgroup = next((count for count in counts if count is not None), None)
        return OomKills(in_cgroup, _table(self._root / "proc/vmstat").get("oom_kill"))

    def _of_host(self) -> Iterator[Limit]:
        if not is_linux():
            host = psutil.virtual_memory()
            yield Limit("the host's memory", host.total, host.available)
            return
        facts = _table(self._root / "proc/meminfo")
        if "MemTotal" in facts:
            guess = sum(facts.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)"))
            yield Limit("the host's memory", facts["MemTotal"] << 10, facts.get("MemAvailable", guess) << 10)

    def _of_cgroups(self) -> Iterator[Limit]:
        for level in self._levels:
            if self._version != 1:
                yield from self._of_v2(level)
            elif (limit := self._of_v1(level)) is not None:
                yield limit

    def _of_v2(self, level: Path) -> Iterator[Limit]:
        most, high, used = (_number(level / f"memory.{name}") for name in ("max", "high", "current"))
        if used is None or (most is None and high is None):  # the controller is off here, or they read "max"
            return
        facts = _table(level / "memory.stat")
        cache = sum(facts.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
        if most is not None:
            yield self._limit(level, most, used - cache)
        if high is not None:
            yield self._limit(level, high, used - cache, kills=False)

    def _of_v1(self, level: Path) -> Limit | None:
        if level != self._levels[0] and _number(level / "memory.use_hierarchy") == 0:
            return None  # its children aren't charged to it
        total = _number(level / "memory.limit_in_bytes")
        if total is None or (total >= _NO_LIMIT and level != self._levels[-1]):
            return None
        facts = _table(level / "memory.stat")
        # Includes a parent cgroup that isn't visible here.
        total = min(total, facts.get("hierarchical_memory_limit", total))
        used = _number(level / "memory.usage_in_bytes")
        if total >= _NO_LIMIT or used is None:
            return None
        return self._limit(level, total, used - facts.get("total_active_file", 0) - facts.get("total_inactive_file", 0))

    def _limit(self, level: Path, total: int, used: int, kills: bool = True) -> Limit:
        name = f"the {'limit' if kills else 'memory.high'} of cgroup /{level.relative_to(self._root)}"
        return Limit(name, total, max(0, total - max(0, used)), kills)


def cpu_quota(root: str = "/") -> float | None:
    """The cores' worth of time that this process's cgroups allow, if they set a limit."""
    version, levels = _find_cgroup(Path(root), "cpu")
    files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
    pairs = (" ".join(_text(level / file) for file in files).split() for level in levels)
    quotas = (int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdecimal())
    return min(quotas, default=None)


def _find_cgroup(root: Path, controller: str) -> tuple[int, list[Path]]:
    """The version, and this process's group with those above it. If v1 has the controller, v2 can't have it."""
    paths = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controller in controllers.split(","):
            paths[1] = path
        elif line.startswith("0::"):
            paths[2] = path
    version = min(paths, default=0)
    levels: list[Path] = []
    for top, mount in _mounts(root, version, controller):
        own = PurePosixPath(paths[version])
        # In a container the path may be the host's while the mount starts at the container's own group.
        below = own.relative_to(top).parts if top in (own, *own.parents) else ()
        if ".." in below or not mount.joinpath(*below).is_dir():
            below = ()
        levels = max(levels, [mount.joinpath(*below[:depth]) for depth in range(len(below), -1, -1)], key=len)
    return version, levels


def _mounts(root: Path, version: int, controller: str) -> Iterator[tuple[PurePosixPath, Path]]:
    """Each mount of the controller's hierarchy: the group at its top, and where it is."""
    for line in _text(root / "proc/self/mountinfo").splitlines():
        own, _, shared = (part.split() for part in line.partition(" - "))
        if len(own) < 5 or len(shared) < 3:
            continue
        is_v1 = shared[0] == "cgroup" and controller in shared[2].split(",")
        if (version == 1 and is_v1) or (version == 2 and shared[0] == "cgroup2"):
            yield PurePosixPath(_unescape(own[3])), root / _unescape(own[4]).lstrip("/")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
