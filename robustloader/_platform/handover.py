"""Handing an open file to another process. Python has descriptors everywhere, but Windows passes handles."""

from __future__ import annotations

import errno
import multiprocessing.context
import os
import socket
import struct
import sys
import time
from multiprocessing import reduction
from typing import Any

if sys.platform == "win32":
    import msvcrt

    _READ_AND_WRITE = 0xC0000000

    def _handle_for_child(handle: int) -> Any:
        return multiprocessing.context.get_spawning_popen().duplicate_for_child(handle)

    def _for_child(fd: int) -> Any:
        return _handle_for_child(msvcrt.get_osfhandle(fd))

    def _descriptor_of(native: Any) -> int:
        return msvcrt.open_osfhandle(native, os.O_NOINHERIT)

    class _InheritedPipe:
        """multiprocessing's own pickling leaves a handle open here for good, if the child dies before it unpickles."""

        def __init__(self, pipe: Any) -> None:
            self._pipe = pipe

        def __reduce__(self) -> tuple[Any, ...]:
            pipe = self._pipe
            return type(pipe), (_handle_for_child(pipe.fileno()), pipe.readable, pipe.writable)

    pipe_for_child = _InheritedPipe

    def send_descriptor(connection: Any, fd: int, receiver_pid: int) -> None:
        """Not `send_handle`, which gives no right to read."""
        connection.send(reduction.DupHandle(msvcrt.get_osfhandle(fd), _READ_AND_WRITE, receiver_pid))

    def receive_descriptor(connection: Any) -> int:
        """It arrives even if the sender has died since."""
        return _descriptor_of(connection.recv().detach())

else:
    _for_child = reduction.DupFd
    _FD = struct.Struct("i")

    def pipe_for_child(pipe: Any) -> Any:
        return pipe

    def _socket_of(connection: Any) -> socket.socket:
        duplicate = socket.socket(fileno=os.dup(connection.fileno()))
        duplicate.setblocking(True)  # a default timeout has just made the connection non-blocking too
        return duplicate

    def send_descriptor(connection: Any, fd: int, receiver_pid: int) -> None:
        """Not `send_handle`, which may wait for an answer, and breaks under `socket.setdefaulttimeout`."""
        with _socket_of(connection) as sender:
            while True:
                try:
                    sender.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd))])
                    return
                except OSError as error:
                    if error.errno != errno.EMSGSIZE:  # macOS gives that for a full buffer, and doesn't wait
                        raise
                time.sleep(0.001)

    def receive_descriptor(connection: Any) -> int:
        with _socket_of(connection) as receiver:
            content, attached, _, _ = receiver.recvmsg(1, socket.CMSG_SPACE(_FD.size))
        if not content:
            raise EOFError
        if not attached or len(attached[0][2]) < _FD.size:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return _descriptor_of(_FD.unpack_from(attached[0][2])[0])

    def _descriptor_of(native: Any) -> int:
        fd: int = native if isinstance(native, int) else native.detach()
        os.set_inheritable(fd, False)
        return fd


class Descriptor(int):
    """A file descriptor among a new process's arguments, which that process inherits."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (_for_child(int(self)),)


def _adopt(native: Any) -> Descriptor:
    return Descriptor(_descriptor_of(native))
