"""`robustloader report`."""

from __future__ import annotations

import argparse
import os
import sys

from ..._text import count
from ..report.account import BadFiles, account_of
from ..report.tally import Tally
from ..report.text import as_text
from . import output
from .arguments import UsageError


def main(options: argparse.Namespace) -> int:
    folder = options.folder or os.environ.get("ROBUSTLOADER_LOG_DIR")
    if not folder:
        raise UsageError("report needs a log folder (see robustloader report --help)")
    page = options.html and output.page_module("report", options.html)
    if options.bad_files and options.json:
        raise UsageError("--bad-files prints one path to a line, and doesn't take --json")
    bad_files = BadFiles()
    try:
        tally = Tally(folder, bad_files.add) if options.bad_files else Tally(folder)
    except OSError as error:
        raise UsageError(f"can't read the log folder {folder!r}: {error.strerror}") from None
    if not tally.events and not tally.quarantines:
        if tally.problems:
            more = f" (and {count(tally.problem_count - 1, 'more problem')})" * (tally.problem_count > 1)
            raise UsageError(f"nothing could be read: {tally.problems[0]}{more}")
        raise UsageError(f"{folder!r} has no event log. A loader writes one if given log_dir or ROBUSTLOADER_LOG_DIR.")
    account = account_of(tally)
    if page:
        output.write_page(options.html, page.as_html(tally, account))
    if options.bad_files:
        sys.stdout.writelines(f"{path}\n" for path in bad_files.paths)
        if unknown := bad_files.samples_with_no_file:
            print(f"robustloader: the file is not known for {count(unknown, 'bad sample')}", file=sys.stderr)
    elif options.json:
        output.print_json(account)
    else:
        print("\n".join(as_text(account)), flush=True)
    for problem in tally.problems:
        print(f"robustloader: not read: {problem}", file=sys.stderr)
    if (unlisted := tally.problem_count - len(tally.problems)) > 0:
        print(f"robustloader: and {count(unlisted, 'more such line')}", file=sys.stderr)
    return 0
