"""Where a worker begins on Linux. It imports no torch until the script has had its turn."""

from __future__ import annotations

import multiprocessing
import os
from typing import Any

from .._platform import signals
from .._platform.pages import map_shared
from .._platform.spawning import import_script
from .._transport.channel import Channel
from .._transport.status_page import BEAT, StatusPage
from .isolation import isolate


def work(
    worker: int, source: Any, script: dict[str, Any], status_file: int, channel_fd: int, lifeline: int, stacks: int
) -> None:
    isolate(lifeline, stacks)
    status_page, channel = StatusPage(map_shared(status_file).handle()), Channel(channel_fd, in_worker=True)
    os.close(status_file)
    process: Any = multiprocessing.current_process()  # some programs pick a GPU or a seed by its number
    process._identity = (*process._identity[:-2], process._identity[-2] + worker)
    if script:
        import_script(script)
        signals.outlive_job_wide_signals()  # the script may have set handlers
    from .loop import serve

    status_page.workers[worker][BEAT] += 1  # the imports are done
    serve(worker, source, status_page, channel, stacks)
