"""The entry point."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import sys
from typing import Sequence

from ..._text import one_line
from .arguments import UsageError, parse


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a key may have letters that this locale lacks
            stream.reconfigure(errors="backslashreplace")
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        status: int = importlib.import_module(f".{options.command}", __package__).main(options)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"robustloader: {one_line(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
