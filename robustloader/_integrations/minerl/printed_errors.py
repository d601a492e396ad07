"""Captures the errors that minerl and FFmpeg print instead of raising."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import re
import sys
import tempfile
import threading
from typing import Iterator

_FFMPEG_LINE = re.compile(r"\[[\w,]+ @ (?:0x)?[0-9a-f]+\] ?(.*)")
_OPENCV_LINE = re.compile(r"\[ ?(?:WARN|ERROR):|OpenCV|VIDEOIO|\s*Last message repeated|$")
_locks: dict[int, threading.Lock] = {}  # by pid, since a lock that is held at a fork stays held


class PrintedErrors(io.StringIO):
    """The captured errors. Also replaces `sys.stderr`, where minerl prints a traceback while handling an error."""

    def __init__(self) -> None:
        super().__init__()
        self.error: BaseException | None = None
        self.decoder_errors: list[str] = []
        self._thread = threading.current_thread()
        self._outer = sys.exc_info()[1]

    def write(self, text: str) -> int:
        return len(text) if self._note_error() else super().write(text)

    def filter(self, record: logging.LogRecord) -> bool:
        self._note_error()
        return threading.current_thread() is not self._thread

    def _note_error(self) -> bool:
        error = sys.exc_info()[1] if threading.current_thread() is self._thread else None
        if error is not None and error is not self._outer and self.error is None:
            self.error = error
        return error is not None and error is self.error


@contextlib.contextmanager
def capture_errors() -> Iterator[PrintedErrors]:
    """Capture those errors. Any other output to standard error is written out afterwards."""
    printed = PrintedErrors()
    logger = logging.getLogger("minerl.data.data_pipeline")
    logger.addFilter(printed)
    try:
        with _locks.setdefault(os.getpid(), threading.Lock()), _divert_descriptor(printed), contextlib.redirect_stderr(
            printed
        ):
            yield printed
    finally:
        logger.removeFilter(printed)
        if printed.getvalue():
            sys.stderr.write(printed.getvalue())


@contextlib.contextmanager
def _divert_descriptor(printed: PrintedErrors) -> Iterator[None]:
    with _scratch_file() as file:
        saved = os.dup(2)
        try:
            os.dup2(file.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            # By default OpenCV lets FFmpeg print errors only.
            verbose = "OPENCV_FFMPEG_DEBUG" in os.environ or "OPENCV_FFMPEG_LOGLEVEL" in os.environ
            for line in file.read().decode(errors="replace").splitlines():
                if (match := _FFMPEG_LINE.search(line)) and not verbose:
                    printed.decoder_errors.append(match[1])
                elif not _OPENCV_LINE.match(line):
                    os.write(2, f"{line}\n".encode())


def _scratch_file() -> io.BufferedRandom:
    if not sys.platform.startswith("linux"):
        return tempfile.TemporaryFile()
    from ..._platform import libc

    return open(libc.memory_file(), "r+b")
