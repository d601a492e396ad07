import gc

import psutil
import pytest

from robustloader._platform.system import AVOID_LINUX


@pytest.fixture(autouse=True)
def _as_on_other_systems(monkeypatch):
    """Linux's own code has the system tests."""
    monkeypatch.setenv(AVOID_LINUX, "1")


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    def workers():
        return {child for child in psutil.Process().children(recursive=True) if not is_a_helper(child)}

    before = workers()
    yield
    gc.collect()  # so that an error in a finaliser fails this test, and not a later one
    assert not psutil.wait_procs(workers() - before, timeout=10)[1]


def is_a_helper(process):
    """Python's resource tracker and torch's manager of shared memory may stay."""
    try:
        return any(name in " ".join(process.cmdline()) for name in ("resource_tracker", "torch_shm_manager"))
    except psutil.NoSuchProcess:
        return True
