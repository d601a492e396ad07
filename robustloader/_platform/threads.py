"""What another process's threads are waiting for, as Linux's /proc shows it."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import signal

import psutil

# The numbers of futex, and of the call behind libc's epoll_wait.
_CALLS = {"x86_64": (202, 232), "aarch64": (98, 22), "riscv64": (98, 22), "ppc64le": (221, 238), "s390x": (238, 251)}
_FUTEX, _EPOLL_WAIT = _CALLS.get(platform.machine(), (None, None))
_FOR_EVER = 0xFFFFFFFF  # -1, as epoll's timeout
_WAIT, _WAIT_BITSET, _PRIVATE, _REAL_TIME = 0, 9, 128, 256
_FIELD = re.compile(rb"^(\w+):\s+(\S+)", re.MULTILINE)
_WATCHED = re.compile(rb"^tfd:\s+(\d+)", re.MULTILINE)
_SOCKET = re.compile(r"socket:\[(\d+)\]")


class DeadlockProof:
    """Proves that a process will never run again.

    Only a process's own threads can end a private futex wait that has no timeout. So it is deadlocked if all of them
    are in one at the same moment. They can't all be read at one moment, but if none has run between two looks, all
    were asleep throughout.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._sleepers: dict[str, int] | None = None

    def look(self) -> bool:
        """Whether this look and the one before it make the proof. Never, where /proc doesn't tell."""
        before, self._sleepers = self._sleepers, None
        with contextlib.suppress(OSError, KeyError, ValueError, psutil.Error):
            self._sleepers = _sleepers(self._pid)
            if self._sleepers and self._sleepers == before:
                return not _has_children(self._pid) and not _may_have_set_an_alarm(self._pid)
        return False


def _sleepers(pid: int) -> dict[str, int] | None:
    """How often each thread has left the CPU, if each is waiting for another."""
    switches = {}
    for thread in _threads(pid):
        if not _waits_for_a_thread(thread):
            return None
        status = _status(thread)
        if status[b"State"] != b"S":  # a stopped thread still shows its call, though it may have been woken
            return None
        switches[thread] = int(status[b"voluntary_ctxt_switches"]) + int(status[b"nonvoluntary_ctxt_switches"])
    return switches


def _waits_for_a_thread(thread: str) -> bool:
    words = _read(f"{thread}/syscall").split()
    if len(words) < 5:  # it is in no system call
        return False
    call, first, second, _, timeout = (int(word, 0) for word in words[:5])
    if call == _FUTEX:
        return second & ~_REAL_TIME in (_WAIT | _PRIVATE, _WAIT_BITSET | _PRIVATE) and not timeout
    return call == _EPOLL_WAIT and timeout & _FOR_EVER == _FOR_EVER and _is_idle_tokio(thread, epoll=first)


def _is_idle_tokio(thread: str, epoll: int) -> bool:
    """polars starts this runtime, which parks one thread in epoll.

    It always watches an eventfd that only its own threads write to. In other hands, the kernel might write to one.
    """
    if not _read(f"{thread}/comm").startswith(b"tokio-"):
        return False
    watched = _WATCHED.findall(_read(f"{thread}/fdinfo/{epoll}"))
    return [os.readlink(f"{thread}/fd/{int(fd)}") for fd in watched] == ["anon_inode:[eventfd]"]


def _has_children(pid: int) -> bool:
    try:
        return any(_read(f"{thread}/children") for thread in _threads(pid))
    except FileNotFoundError:  # not every kernel lists them, and psutil has to read every process
        return bool(psutil.Process(pid).children())


def _may_have_set_an_alarm(pid: int) -> bool:
    """An alarm ends any wait. /proc shows no timer, but it shows a handler that was not inherited from this process."""
    its, ours = (int(_status(f"/proc/{process}")[b"SigCgt"], 16) for process in (pid, "self"))
    return bool(its & ~ours & 1 << (signal.SIGALRM - 1))


def count_waits(pid: int) -> int:
    """How often the process's threads have had to wait for something."""
    return sum(int(_status(thread).get(b"voluntary_ctxt_switches", 0)) for thread in _threads(pid))


def sockets_of(pid: int) -> set[int]:
    """Their inodes."""
    inodes = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if match := _SOCKET.fullmatch(os.readlink(f"/proc/{pid}/fd/{fd}")):
                inodes.add(int(match[1]))
    return inodes


def _threads(pid: int) -> list[str]:
    return [f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]


def _status(folder: str) -> dict[bytes, bytes]:
    return dict(_FIELD.findall(_read(f"{folder}/status")))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
