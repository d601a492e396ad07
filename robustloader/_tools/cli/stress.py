"""`robustloader stress`."""

from __future__ import annotations

import argparse
import sys

from . import output, targets
from .arguments import UsageError


def main(options: argparse.Namespace) -> int:
    if not sys.platform.startswith("linux"):
        raise UsageError("stress needs Linux")
    sys.dont_write_bytecode = True  # nothing is written beside the user's files
    output.end_on_sigterm_as_on_ctrl_c()
    with output.prints_diverted():
        dataset = None if options.dataset is None else targets.find_dataset(options.dataset)
        # Imported after the user's module, which may need to configure torch first.
        from ..stress.harness import Extent, run
        from ..stress.survey import Unfit

        with output.progress_bar(100, "%") as bar:
            bar.bar_format = "{l_bar}{bar}| {elapsed}{postfix}"

            def show(share: float, faults: int) -> None:
                bar.set_postfix_str(f"{faults} faults", refresh=False)
                bar.update(100 * share - bar.n)

            extent = Extent(options.round, options.rounds, options.faults, options.duration)
            try:
                result = run(dataset, options.dataset, options.seed, extent, options.compare, show)
            except Unfit as unfit:
                raise UsageError(str(unfit)) from None
    if options.json:
        output.print_json(result.as_dict())
    else:
        print(result)
    return 1 if not result.ok else 130 if result._was_interrupted else 0
