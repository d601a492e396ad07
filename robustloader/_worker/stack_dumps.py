"""Having a worker write its Python stack to a file when it crashes or exits abruptly."""

from __future__ import annotations

import faulthandler
import os
from typing import NoReturn

from .._platform import forks


def record_last_stack(stacks: int) -> None:
    faulthandler.disable()
    faulthandler.enable(stacks)
    real_exit = os._exit

    def exit_with_stack(status: int) -> NoReturn:
        faulthandler.dump_traceback(stacks)
        real_exit(status)

    def leave_children_out() -> None:
        faulthandler.disable()
        os._exit = real_exit

    os._exit = exit_with_stack
    forks.in_each_child(leave_children_out)
