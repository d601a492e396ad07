"""Where a worker begins on Linux."""

from __future__ import annotations

import os
from typing import Any

from .._platform.pages import map_shared
from .._transport.channel import Channel
from .._transport.status_page import StatusPage
from .isolation import isolate
from .loop import serve


def work(worker: int, source: Any, status_file: int, channel_fd: int, lifeline: int, stacks: int) -> None:
    isolate(lifeline, stacks)
    status_page = StatusPage(map_shared(status_file).handle())
    os.close(status_file)
    serve(worker, source, status_page, Channel(channel_fd, in_worker=True), stacks)
