"""`processes` for Windows, which has no signals and can only spawn."""

from __future__ import annotations

import contextlib
import multiprocessing
from typing import Any, Callable

_TIME_TO_DIE = 2.0


class Child:
    why_status_is_lost = None  # Windows keeps it

    def __init__(self, popen: Any) -> None:
        self._popen = popen
        self.pid: int = popen.pid
        self.handle: int = popen.sentinel

    def poll(self) -> int | None:
        status: int | None = self._popen.poll()
        return status

    def send(self) -> None:
        with contextlib.suppress(PermissionError):  # it is ending already
            self._popen.kill()

    def end(self) -> None:
        self.send()
        self._popen.wait(_TIME_TO_DIE)


def start(method: str, name: str, target: Callable[..., None], *arguments: Any) -> Child:
    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=target, args=arguments, name=name, daemon=False)
    return Child(process._Popen(process))
