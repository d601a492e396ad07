"""Standard output is for the result alone, and standard error for all else."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from typing import Any, Iterator

from tqdm import tqdm


@contextlib.contextmanager
def prints_diverted() -> Iterator[None]:
    """What a dataset prints, in any process or language, goes to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def end_on_sigterm_as_on_ctrl_c() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def progress_bar(total: float | None, unit: str) -> tqdm[Any]:
    """Shown only on a terminal."""
    tqdm.monitor_interval = 0  # its thread would be running when workers are forked
    return tqdm(total=total, unit=unit, file=sys.stderr, disable=None, leave=False, dynamic_ncols=True, miniters=0)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))
