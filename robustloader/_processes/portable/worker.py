"""Where a worker begins on systems other than Linux. `set_up` runs before torch or the script is imported."""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal
import sys
import time
from typing import Any

from ..._platform import families
from ..._platform.pages import map_shared
from ..._platform.surroundings import Surroundings
from ..._transport.pipes import WorkersEnd, WorkersPipes
from ..._transport.status_page import BEAT, STACK_END, STACK_WANTED, THEN_EXIT, Row, StatusPage
from ..stacks import record_last_stack

_POLL = 0.05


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


def work(worker: int, source: Any, status_file: int, pipes: WorkersPipes, stacks: int) -> None:
    ignore_terminal()  # the script may have set handlers as it was imported
    if sys.platform != "win32":
        from ..._platform import signals

        signals.set_for_a_worker()
    status_page = StatusPage(map_shared(status_file).handle())
    os.close(status_file)
    row = status_page.workers[worker]
    # Not through `threading`, whose threads the dataset and its libraries can see and wait for.
    _thread.start_new_thread(_dump_stacks_on_request, (row, stacks, os._exit))
    record_last_stack(stacks)
    from ..worker import serve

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
