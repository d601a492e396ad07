"""Nothing is left behind, however the trainer ends.

Checked by ending a real trainer in mid-epoch, and looking for its processes and theirs. Every system test also fails if
it leaves a process, a descriptor or shared memory (conftest.py). In depth: test_lifecycle.py.
"""

import signal

import pytest
from support import is_gone, kill, wait_until

TRAINER = """
    import subprocess, time
    from support import *

    def start_a_program(_):
        global child
        child = subprocess.Popen(["sleep", "600"])

    options = {"num_workers": 2, "worker_init_fn": start_a_program, "multiprocessing_context": "fork"}
    batches = iter(robust(Large(), **options))
    next(batches), next(batches)
    print("training")
    time.sleep(600)
"""


@pytest.mark.linux_code
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_no_process_outlives_the_trainer(program, name):
    trainer = program(TRAINER)
    trainer.wait_for("training")
    family = trainer.family()
    assert len(family) >= 5  # the supervisor, two workers, and their programs
    kill(trainer.pid, getattr(signal, name))
    trainer.finish()
    wait_until(lambda: all(map(is_gone, family)), seconds=10)
