"""How a cache's nameless files reach the workers, whoever starts them and however.

multiprocessing hands each new process its parent's configuration, so the files go in that, by the cache's name. This
module must stay quick to import, since a supervisor passes them on.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
from typing import Any, Tuple

from .._platform import libc
from .._platform.descriptors import close_all
from .._platform.handover import Descriptor

TALLY_BYTES = 32 << 10
Files = Tuple[Descriptor, ...]  # the tally; and unless it has a folder, the index and the entries
_MOST_CACHES = 64  # a fork server takes about 250 descriptors, and each new process is given those of all


def _inherited(key: str) -> dict[str, Any]:
    found: dict[str, Any] = multiprocessing.current_process()._config.setdefault(key, {})  # type: ignore[attr-defined]
    return found


def _shared() -> dict[str, Files]:
    return _inherited("robustloader caches")


def versions() -> dict[str, int]:
    """How often each cached function's inputs had changed when this process was given its copy of them."""
    return _inherited("robustloader cache versions")


def is_importing_for_a_parent() -> bool:
    """Its configuration has yet to arrive."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def files_of(name: str, in_memory: bool) -> Files:
    """Those that this process has inherited, or else new ones."""
    if name not in _shared():
        if len(_shared()) >= _MOST_CACHES:
            gc.collect()
        if len(_shared()) >= _MOST_CACHES:
            raise RuntimeError(
                f"a process can have {_MOST_CACHES} caches, since each keeps files open. Call cached once, and give "
                "the result to every dataset; or decorate a method, whose objects each get their own entries."
            )
        sizes = (TALLY_BYTES, 0, 0) if in_memory else (TALLY_BYTES,)
        _shared()[name] = tuple(Descriptor(libc.memory_file(size, b"cache of robustloader")) for size in sizes)
    return _shared()[name]


def release(name: str) -> None:
    versions().pop(name, None)
    close_all(_shared().pop(name, ()))


def own_for_appending(fd: int) -> int:
    """A new descriptor, with an offset that is this process's own where the system allows."""
    try:
        return os.open(f"/proc/self/fd/{fd}", os.O_RDWR | os.O_APPEND)
    except OSError:
        own = os.dup(fd)
    if os.name == "posix":
        import fcntl

        fcntl.fcntl(own, fcntl.F_SETFL, os.O_APPEND)
    return own
