"""Messages between two processes on Linux, either of which can die at any moment.

A message arrives whole or not at all, and nothing here blocks. A message that is too large for a packet goes in a
memory file, which can be read even if the sender then dies. If a limit rules that out, it goes in pieces.
"""

from __future__ import annotations

import array
import contextlib
import errno
import mmap
import pickle
import select
import socket
from collections import deque
from typing import Any, Callable, NamedTuple, Sequence

from .._platform import forks, libc, rlimits
from .._platform.descriptors import close_all
from . import LARGEST_PACKET

MOST_DESCRIPTORS = 128
_IN_FILE, _PIECE, _LAST_PIECE = b"file", b"+", b"."  # no pickle starts with these
# Shares of the limit on descriptors in flight. Loaders that aren't being read must leave room for the descriptor that a
# supervisor sends with each new worker.
_SHARE_FOR_BLOCKS, _SHARE_FOR_FILES = 0.5, 0.75
_FLUSH_INTERVAL = 0.01  # poll() can't report the end of every condition that blocks a send
_FD_SPACE = socket.CMSG_SPACE((MOST_DESCRIPTORS + 1) * array.array("i").itemsize)
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)


def socket_pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return ours.detach(), theirs.detach()


class _Packet(NamedTuple):
    data: Sequence[Any]  # buffers
    fds: Sequence[int] = ()
    share: float = 1.0  # of the descriptors allowed in flight, over which a worker's packet is refused
    if_refused: Callable[[], list[_Packet]] | None = None  # without it, a refused packet waits
    ends_message: bool = True


def _pickled(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def _packets_for(
    content: bytes, fds: Sequence[int] = (), without_fds: Callable[[], object] | None = None
) -> list[_Packet]:
    if_refused = (lambda: _packets_for(_pickled(without_fds()))) if fds and without_fds is not None else None
    if len(content) <= LARGEST_PACKET:
        return [_Packet([content], fds, _SHARE_FOR_BLOCKS, if_refused)]
    try:
        file = libc.memory_file_of(content)
    except OSError:  # such as `ulimit -f`
        if if_refused is None:
            return _pieces_of(content, fds)
        close_all(fds)
        return if_refused()
    if fds:
        return [_Packet([_IN_FILE], [*fds, file], _SHARE_FOR_BLOCKS, if_refused)]
    return [_Packet([_IN_FILE], [file], _SHARE_FOR_FILES, lambda: _pieces_of(content, ()))]


def _pieces_of(content: bytes, fds: Sequence[int]) -> list[_Packet]:
    whole, step = memoryview(content), LARGEST_PACKET - len(_PIECE)
    *pieces, last = (whole[start : start + step] for start in range(0, len(whole), step))
    return [*(_Packet([_PIECE, piece], ends_message=False) for piece in pieces), _Packet([_LAST_PIECE, last], fds)]


class Channel:
    def __init__(self, fd: int, in_worker: bool = False) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
        self._socket.setblocking(False)
        self._in_worker = in_worker
        self._outbox: deque[_Packet] = deque()
        self._pieces = bytearray()
        self.fd = fd
        self.sent = 0
        self.is_full = False  # the backlog is waiting for the other end to read
        self.ended = False  # the other end is closed, and all that it sent has been read
        forks.keep_from_children(self)

    def send(self, message: object, fds: Sequence[int] = (), without_fds: Callable[[], object] | None = None) -> None:
        """Send it now, or queue it for `flush`. Closes the descriptors once they are sent.

        If they can't be sent, `without_fds` makes a message to send instead.
        """
        content = _pickled(message)
        if not fds and not self._outbox and len(content) <= LARGEST_PACKET:  # as for nearly every batch
            try:
                self._socket.send(content, _NO_SIGNAL)
            except OSError:
                pass  # `flush` meets the same error, and deals with it
            else:
                self.sent += 1
                return
        self._outbox.extend(_packets_for(content, fds, without_fds))
        self.flush()

    @property
    def backlog(self) -> int:
        return len(self._outbox)

    def flush(self) -> None:
        self.is_full = False
        while self._outbox:
            packet = self._outbox[0]
            try:
                self._transmit(packet)
            except ConnectionError:
                pass  # the reader is dead, which is reported in another way
            except OSError as error:
                if error.errno == errno.ETOOMANYREFS and packet.if_refused is not None:
                    instead = packet.if_refused()
                    close_all(self._outbox.popleft().fds)
                    self._outbox.extendleft(reversed(instead))
                    continue
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS, errno.ENOBUFS):
                    raise
                self.is_full = error.errno == errno.EAGAIN
                return
            self._outbox.popleft()
            self.sent += packet.ends_message
            close_all(packet.fds)

    def _transmit(self, packet: _Packet) -> None:
        if not packet.fds:
            self._socket.sendmsg(packet.data, (), _NO_SIGNAL)
            return
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", packet.fds))]
        with rlimits.in_flight_share(packet.share, packet.fds) if self._in_worker else contextlib.nullcontext():
            self._socket.sendmsg(packet.data, rights, _NO_SIGNAL)

    def finish_sending(self, while_waiting: Callable[[], None]) -> None:
        while self._outbox:
            while_waiting()
            poller = select.poll()
            if self.is_full:
                poller.register(self.fd, select.POLLOUT)
            poller.poll(_FLUSH_INTERVAL * 1000)
            self.flush()

    def wait(self, seconds: float) -> bool:
        """Returns whether there is something to read."""
        return bool(wait_for([self], seconds))

    def receive(self) -> tuple[Any, Sequence[int]] | None:
        """The next message and its descriptors, if one is waiting."""
        while (received := self._receive_packet()) is not None:
            packet, fds = received
            if packet == _IN_FILE:
                with open(fds.pop(), "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
                    return pickle.loads(pages), fds
            if not packet.startswith((_PIECE, _LAST_PIECE)):
                return pickle.loads(packet), fds
            self._pieces += memoryview(packet)[1:]
            if packet.startswith(_LAST_PIECE):
                content, self._pieces = self._pieces, bytearray()
                return pickle.loads(content), fds
        return None

    def _receive_packet(self, was_reset: bool = False) -> tuple[bytes, list[int]] | None:
        try:
            packet, rights, flags, _ = self._socket.recvmsg(LARGEST_PACKET, _FD_SPACE, _CLOEXEC)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            # Linux raises this once, before the dead peer's last messages. gVisor raises it after them, on every call.
            if not was_reset:
                return self._receive_packet(was_reset=True)
            packet = b""
        if not packet:
            self.ended = True
            return None
        fds = array.array("i", rights[0][2]).tolist() if rights else []
        if flags & _TRUNCATED:
            close_all(fds)
            raise OSError(errno.EMFILE, "Too many open files to receive a batch: raise `ulimit -n`")
        return packet, fds

    def stop_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        """Shut the socket down, so that the other end sees end of file even if a third process holds a copy."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self.ended = True
        self._socket.close()
        while self._outbox:
            close_all(self._outbox.popleft().fds)


def wait_for(channels: Sequence[Channel], seconds: float, also: int | None = None) -> set[int]:
    """Wait for something to read, or for the time to flush again. Returns the readable descriptors."""
    poller = select.poll()
    for channel in channels:
        if channel.backlog:
            seconds = min(seconds, _FLUSH_INTERVAL)
        if not channel.ended:
            poller.register(channel.fd, select.POLLIN | select.POLLOUT * channel.is_full)
    if also is not None:
        poller.register(also, select.POLLIN)
    return {fd for fd, events in poller.poll(max(seconds, 0) * 1000) if events != select.POLLOUT}
