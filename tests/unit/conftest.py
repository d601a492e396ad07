"""A unit test fails if it starts a process."""

import multiprocessing.forkserver
import multiprocessing.util
import sys

import pytest

STARTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen"}


class ProcessGuard:
    def __init__(self):
        self.is_on, self.attempts = False, []
        sys.addaudithook(self._audit)  # it can't be removed, and the system tests may run next

    def _audit(self, event, _):
        if self.is_on and event in STARTS:
            self.refuse(event)

    def refuse(self, how):
        self.attempts.append(how)
        pytest.fail(f"a unit test may not start a process ({how}). Move it to tests/system.")


@pytest.fixture(scope="session")
def _guard():
    return ProcessGuard()


@pytest.fixture(autouse=True)
def process_guard(_guard, monkeypatch):
    # `spawn` and `forkserver` raise no audit event, and a running fork server needs no more than a message.
    monkeypatch.setattr(multiprocessing.util, "spawnv_passfds", lambda *_: _guard.refuse("multiprocessing"))
    monkeypatch.setattr(multiprocessing.forkserver, "connect_to_new_process", lambda _: _guard.refuse("forkserver"))
    _guard.is_on, _guard.attempts = True, []
    yield _guard
    _guard.is_on = False
    assert not _guard.attempts, "it tried to start a process"  # even if the refusal was caught
