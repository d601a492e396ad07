"""Where a worker begins on systems other than Linux."""

from __future__ import annotations

import _thread
import faulthandler
import os
import sys
import time
from typing import Any

from .._platform.pages import map_shared
from .._transport.pipes import WorkersEnd, WorkersPipes
from .._transport.status_page import BEAT, STACK_END, STACK_WANTED, THEN_EXIT, Row, StatusPage
from .before_imports import ignore_terminal
from .loop import serve
from .stack_dumps import record_last_stack

_POLL = 0.05


def work(worker: int, source: Any, status_file: int, pipes: WorkersPipes, stacks: int) -> None:
    ignore_terminal()  # the script may have set handlers as it was imported
    if sys.platform != "win32":
        from .._platform import signals

        signals.set_for_a_worker()
    status_page = StatusPage(map_shared(status_file).handle())
    os.close(status_file)
    row = status_page.workers[worker]
    # Not through `threading`, whose threads the dataset and its libraries can see and wait for.
    _thread.start_new_thread(_dump_stacks_on_request, (row, stacks, os._exit))
    record_last_stack(stacks)
    row[BEAT] += 1  # the imports are done
    serve(worker, source, status_page, WorkersEnd(pipes), stacks)


def _dump_stacks_on_request(row: Row, stacks: int, exit_now: Any) -> None:
    """It polls, since Windows has no signal to ask for a stack with. A hang that holds the GIL leaves no stack."""
    while True:
        time.sleep(_POLL)
        if request := row[STACK_WANTED]:
            row[STACK_WANTED] = 0
            faulthandler.dump_traceback(stacks)
            if request == THEN_EXIT:
                exit_now(1)
            row[STACK_END] = os.fstat(stacks).st_size
