"""Standard output is for the result alone, and standard error for all else."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import sys
from typing import Any, Iterator

from tqdm import tqdm

from .arguments import UsageError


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


def page_module(command: str, path: str) -> Any:
    """Call it before the work, so that a wrong --html is known at once."""
    if path.endswith((".jsonl", ".txt", ".py")):
        raise UsageError(f"--html would write over {path!r}, whose name is not that of a page")
    try:
        return importlib.import_module(f"..{command}.page", __package__)
    except ImportError as error:
        raise UsageError(f"--html needs two more packages ({error}): pip install jinja2 matplotlib") from None


def write_page(path: str, page: str) -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise UsageError(f"can't write {path!r}: {error.strerror}") from None


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))
