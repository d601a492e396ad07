"""The limits of `ulimit`, above all those on memory files and on sending their descriptors."""

from __future__ import annotations

import contextlib
import sys
from typing import Iterator, Sequence

from .system import is_linux

with contextlib.suppress(ImportError):  # Windows has no such limits
    import resource

_SPARE_FOR_THREADS = 32
_ALWAYS_RESERVED = 128


def soft_limit(name: str) -> int:
    """The limit `RLIMIT_<name>`, or `sys.maxsize` if there is none."""
    if sys.platform == "win32":
        return sys.maxsize
    limit = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def show_limit(name: str) -> str:
    limit = soft_limit(name)
    return "unlimited" if limit == sys.maxsize else str(limit)


def largest_file() -> int:
    """`ulimit -f` holds for memory files too."""
    return soft_limit("FSIZE")


def unused_pages_are_free() -> bool:
    """Whether the untouched part of a mapped memory file costs nothing that is limited."""
    return is_linux() and soft_limit("AS") == sys.maxsize


@contextlib.contextmanager
def in_flight_share(share: float, fds: Sequence[int]) -> Iterator[None]:
    """Make Linux refuse to send `fds` if more than `share` of the allowed descriptors are already in flight.

    Linux counts all the descriptors that the user has sent and not yet received, and compares that with the sender's
    `ulimit -n`. The count can't be read, so the limit is lowered for a moment instead.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Other threads may open files meanwhile. A new descriptor is the lowest free one, so it shows how many are open.
    needed = min(max(fds) + _SPARE_FOR_THREADS, soft - _ALWAYS_RESERVED)
    _limit_descriptors(max(int(share * soft), needed), hard)
    try:
        yield
    finally:
        _limit_descriptors(soft, hard)


def _limit_descriptors(soft: int, hard: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
