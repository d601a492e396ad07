"""`robustloader report`."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any, Callable

from ..._core.text import count
from ..report.account import account_of
from ..report.tally import Tally
from ..report.text import as_text
from . import output
from .arguments import UsageError


def main(options: argparse.Namespace) -> int:
    folder = options.folder or os.environ.get("ROBUSTLOADER_LOG_DIR")
    if not folder:
        raise UsageError("report needs a log folder (see robustloader report --help)")
    as_html = _page_maker(options.html) if options.html else None
    try:
        tally = Tally(folder)
    except OSError as error:
        raise UsageError(f"can't read the log folder {folder!r}: {error.strerror}") from None
    if not tally.events and not tally.quarantines:
        if tally.problems:
            more = f" (and {count(tally.problem_count - 1, 'more problem')})" * (tally.problem_count > 1)
            raise UsageError(f"nothing could be read: {tally.problems[0]}{more}")
        raise UsageError(f"{folder!r} has no event log. A loader writes one if given log_dir or ROBUSTLOADER_LOG_DIR.")
    account = account_of(tally)
    if as_html is not None:
        _write(options.html, as_html(tally, account))
    if options.json:
        output.print_json(account)
    else:
        print("\n".join(as_text(account)), flush=True)
    for problem in tally.problems:
        print(f"robustloader: not read: {problem}", file=sys.stderr)
    if (unlisted := tally.problem_count - len(tally.problems)) > 0:
        print(f"robustloader: and {count(unlisted, 'more such line')}", file=sys.stderr)
    return 0


def _page_maker(path: str) -> Callable[[Tally, dict[str, Any]], str]:
    if path.endswith((".jsonl", ".txt")):
        raise UsageError(f"--html would write over {path!r}, whose name is not that of a page")
    try:
        from ..report.page import as_html
    except ImportError as error:
        raise UsageError(f"--html needs two more packages ({error}): pip install jinja2 matplotlib") from None
    return as_html


def _write(path: str, page: str) -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise UsageError(f"can't write {path!r}: {error.strerror}") from None
