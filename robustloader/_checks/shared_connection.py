"""`shared_connection`: a worker uses a socket or a writable file that it inherited.

Every process of a job inherits sockets and log files that it never touches, so only a use counts. To see one, the
methods of sockets and of the dataset's files are wrapped, until the first finding. Libraries written in C that use
the descriptor directly are not seen.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import socket
import sys
from typing import Any, Callable, Collection, Mapping

from .._platform import descriptors
from .._platform.members import Member, members
from .._text import one_line

NAME = "shared_connection"
_RECEIVING, _SENDING = ("recv", "recv_into", "read"), ("send", "sendall", "write")
_FILE_METHODS = ("read", "read1", "readinto", "readline", "readlines", "seek", "write", "writelines")
_ON_FIRST_USE = "Open it in each worker, on first use or in worker_init_fn"


def _raw_file_of(value: Any) -> io.FileIO | None:
    if type(value) is io.TextIOWrapper:
        value = value.buffer
    if type(value) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom):
        value = value.raw
    return value if type(value) is io.FileIO and not value.closed else None


class SharedConnection:
    def __init__(
        self,
        roots: Mapping[str, Any],
        sockets: Collection[int],
        files: Collection[descriptors.Identity],
        report: Callable[[str, str], None],
    ) -> None:
        """`sockets` has the inodes of the inherited sockets, and `files` the files whose offsets are shared."""
        self._sockets = sockets
        self._report = report
        self._pid = os.getpid()
        self._undo = contextlib.ExitStack()
        self._socket_paths: dict[int, str] = {}  # of those that the dataset holds, by id
        for member in members(roots) if sockets or files else ():
            if issubclass(type(member.value), socket.socket):
                self._socket_paths[id(member.value)] = member.path
            elif (raw := _raw_file_of(member.value)) is not None and raw.mode != "ab":  # appends don't collide
                with contextlib.suppress(OSError):
                    if descriptors.identity_of(raw.fileno()) in files:
                        self._watch_file(member, raw)
        for kind in (socket.socket, getattr(sys.modules.get("ssl"), "SSLSocket", None)) if sockets else ():
            for name in _RECEIVING + _SENDING:
                if hasattr(kind, name):
                    self._watch_sockets(kind, name)

    def _found(self, text: str) -> None:
        if os.getpid() == self._pid:  # not in a process that the dataset has forked
            self._undo.close()
            self._report(NAME, text)

    def _watch_file(self, member: Member, raw: io.FileIO) -> None:
        advice = "; a file that is open for reading only needs no change" * (raw.readable() and raw.writable())
        text = (
            f"the worker uses the file {one_line(member.path)}, which was opened before the workers started. "
            f"They share one offset in it, so they read or overwrite each other's data. {_ON_FIRST_USE}{advice}."
        )

        def use(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            self._found(text)
            return method(*arguments, **options)

        for method in _FILE_METHODS:
            if method not in vars(member.value) and hasattr(member.value, method):
                setattr(member.value, method, functools.partial(use, getattr(member.value, method)))
                self._undo.callback(vars(member.value).pop, method, None)

    def _watch_sockets(self, kind: Any, name: str) -> None:
        method, is_receiving = getattr(kind, name), name in _RECEIVING

        def use(connection: socket.socket, *arguments: Any, **options: Any) -> Any:
            # Only sending, on a socket that isn't the dataset's, is what logging does.
            if (is_receiving or id(connection) in self._socket_paths) and self._is_inherited(connection):
                self._found(self._describe(connection))
            return method(connection, *arguments, **options)

        if name in vars(kind):
            self._undo.callback(setattr, kind, name, method)
        else:
            self._undo.callback(delattr, kind, name)
        setattr(kind, name, use)

    def _is_inherited(self, connection: socket.socket) -> bool:
        try:
            return connection.type == socket.SOCK_STREAM and os.fstat(connection.fileno()).st_ino in self._sockets
        except OSError:
            return False

    def _describe(self, connection: socket.socket) -> str:
        peer: Any = ""
        with contextlib.suppress(OSError):
            peer = connection.getpeername()
        peer = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else peer
        path = self._socket_paths.get(id(connection))
        return (
            f"the worker uses a connection{one_line(f' to {peer}') * bool(peer)}{one_line(f' ({path})') * bool(path)} "
            "that was opened before the workers started. They all share it, so one can get the reply to another's "
            f"request. {_ON_FIRST_USE}; or close it before the loader starts, if its client then reconnects."
        )
