"""The system's own names and figures, for messages. This module imports on any system."""

from __future__ import annotations

import signal


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def process_limit() -> str:
    import resource

    most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return "unlimited" if most == resource.RLIM_INFINITY else str(most)
