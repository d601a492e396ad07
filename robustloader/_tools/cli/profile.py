"""`robustloader profile`."""

from __future__ import annotations

import argparse
import os
import time
import warnings

from ..._text import show_error
from . import output, targets
from .arguments import UsageError


def main(options: argparse.Namespace) -> int:
    targets.split(options.dataset)
    page = options.html and output.page_module("profile", options.html)
    path = options.html and os.path.abspath(options.html)  # before the dataset can change folder
    os.environ.pop("ROBUSTLOADER_LOG_DIR", None)  # the trials are no part of a run
    output.end_on_sigterm_as_on_ctrl_c()
    with output.prints_diverted():
        found = targets.find_dataset(options.dataset)
        # Imported after the user's module, which may need to configure torch first.
        from ..profile import text, trials
        from ..profile.trials import Target

        warnings.filterwarnings("ignore", "This DataLoader will create")
        began = time.monotonic()
        with output.progress_bar(options.duration, " s") as bar:
            bar.bar_format = "{percentage:3.0f}%|{bar}| {elapsed}"
            try:
                result = trials.profile(
                    Target.of(found),
                    options.duration,
                    lambda: bar.update(min(time.monotonic() - began, options.duration) - bar.n),
                )
            except trials.NoBatch as error:
                raise UsageError(f"{options.dataset} {error}") from None
            except Exception as error:
                raise UsageError(f"loading {options.dataset} raised {show_error(error)}") from None
    if page:
        output.write_page(path, page.as_html(options.dataset, result))
    if options.json:
        output.print_json(result)
    else:
        print("\n".join(text.as_text(result)))
    return 0
