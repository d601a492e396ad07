"""What a worker does first on systems other than Linux, before it imports torch or the script."""

from __future__ import annotations

import signal
import sys
from typing import Any

from .._platform import families
from .._platform.surroundings import Surroundings


def ignore_terminal() -> None:
    if sys.platform == "win32":
        for number in (signal.SIGINT, signal.SIGBREAK):  # they go to every process of the console
            signal.signal(number, signal.SIG_IGN)
    else:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or a print could stop it, once it has left the foreground


def set_up(ticket: Any, surroundings: Surroundings | None) -> None:
    ignore_terminal()
    families.join(ticket)
    if surroundings is not None:
        surroundings.restore()
