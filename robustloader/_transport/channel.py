"""Messages between two processes, either of which can die at any moment.

A message is one packet, so it arrives whole or not at all, and nothing here blocks. One that is too
large for a packet travels in a memory file, which needs nothing more from its sender either.
"""

from __future__ import annotations

import array
import atexit
import contextlib
import errno
import mmap
import os
import pickle
import select
import socket
from collections import deque
from typing import Any, Sequence

from .._system import forks, libc

LARGEST_PACKET = 64 << 10
MOST_DESCRIPTORS = 128
_IN_FILE = b"file"
_FD_SPACE = socket.CMSG_SPACE((MOST_DESCRIPTORS + 1) * array.array("i").itemsize)
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)


def socket_pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return ours.detach(), theirs.detach()


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


class Channel:
    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
        self._socket.setblocking(False)
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self.fd = fd
        self.sent = 0
        self.ended = False  # the other end is closed, and all that it sent has been read
        forks.keep_from_children(self)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Send it now, or queue it for `flush`. Closes the descriptors once they are sent."""
        packet = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if len(packet) > LARGEST_PACKET:
            packet, fds = _IN_FILE, [*fds, libc.memory_file_of(packet)]
        self._outbox.append((packet, fds))
        self.flush()

    @property
    def backlog(self) -> int:
        return len(self._outbox)

    def flush(self) -> None:
        while self._outbox:
            packet, fds = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            try:
                self._socket.sendmsg([packet], rights, _NO_SIGNAL)
            except ConnectionError:
                pass  # the reader is dead, which is reported in another way
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS, errno.ENOBUFS):
                    return
                raise
            self._outbox.popleft()
            self.sent += 1
            close_all(fds)

    def receive(self) -> tuple[Any, Sequence[int]] | None:
        """The next message and its descriptors, if one is waiting."""
        try:
            packet, rights, flags, _ = self._socket.recvmsg(LARGEST_PACKET, _FD_SPACE, _CLOEXEC)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # said once, ahead of what the dead peer had sent
            return self.receive()
        if not packet:
            self.ended = True
            return None
        fds = array.array("i", rights[0][2]).tolist() if rights else []
        if flags & _TRUNCATED:
            close_all(fds)
            raise OSError(errno.EMFILE, "Too many open files to receive a batch: raise `ulimit -n`")
        if packet != _IN_FILE:
            return pickle.loads(packet), fds
        with open(fds.pop(), "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
            return pickle.loads(pages), fds

    def stop_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        """Close it, so that the other end sees that even if a third process holds a copy."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def leave_open_until_exit(self) -> None:
        """The other end takes its closing to mean that this process has nothing left to do.

        atexit lets go of its arguments once every handler has run, which is before the slow unloading of torch.
        """
        atexit.register(id, _Closer(self))

    def close(self) -> None:
        self.ended = True
        self._socket.close()
        while self._outbox:
            close_all(self._outbox.popleft()[1])


class _Closer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __del__(self) -> None:
        self._channel.close()


def wait_for(channels: Sequence[Channel], seconds: float, also: int | None = None) -> set[int]:
    """Wait for something to read, or for the time to flush again. Returns the readable descriptors."""
    poller = select.poll()
    for channel in channels:
        if channel.backlog:
            seconds = min(seconds, 0.01)  # not every refusal to send has an event for its end
        if not channel.ended:
            poller.register(channel.fd, select.POLLIN)
    if also is not None:
        poller.register(also, select.POLLIN)
    return {fd for fd, _ in poller.poll(max(seconds, 0) * 1000)}
