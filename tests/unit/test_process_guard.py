"""The guard in conftest.py sees each way of starting a process."""

import multiprocessing
import os
import subprocess

import pytest
from support import Samples

from robustloader import DataLoader

WAYS = {
    "fork": lambda: os.fork() or os._exit(0),
    "subprocess": lambda: subprocess.run(["true"]),
    "system": lambda: os.system("true"),
    "spawn": lambda: multiprocessing.get_context("spawn").Process().start(),
    "forkserver": lambda: multiprocessing.get_context("forkserver").Process().start(),
    "loader": lambda: list(DataLoader(Samples(), num_workers=1)),
}


@pytest.mark.parametrize("way", WAYS)
def test_starting_a_process_is_refused(way, process_guard):
    with pytest.raises(pytest.fail.Exception, match="may not start a process"):
        WAYS[way]()
    assert process_guard.attempts.pop()
