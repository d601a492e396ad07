"""Places that differ from a root shell on plain Linux: an ordinary user's limits, and a sandbox."""

import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import Forked
from support import MIB, Large, assert_same, clean_run, program_environment, robust, wait_until

from robustloader._transport.channel import Channel, socket_pair

pytestmark = pytest.mark.usefixtures("forking")


def succeeds(function):
    done = Forked(function).finish()
    assert (done.status, done.err) == (0, ""), done.err


class Fields:
    """Each field of a batch of two takes a block."""

    def __init__(self, on_load=int):
        self.on_load = on_load

    def __len__(self):
        return 40

    def __getitem__(self, key):
        self.on_load()
        return [torch.full((8192,), 100.0 * key + field) for field in range(40)]


def test_unread_loaders_leave_an_ordinary_user_room_for_another():
    """Linux limits the descriptors that a user has in flight to `ulimit -n`. Root is exempt."""

    def train():
        options = {"batch_size": 2, "num_workers": 2, "prefetch_factor": 4, "timeout": 20}
        expected = clean_run(Fields(), batch_size=2)
        list(robust(Fields(), **options))  # another user may not be able to read the modules
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        if os.getuid() == 0:
            os.setuid(65534)
        loads = torch.zeros(2).share_memory_()
        counted = Fields(lambda: loads[torch.utils.data.get_worker_info().id].add_(1))
        unread = iter(robust(counted, **options))
        wait_until(lambda: loads.sum() == 16)  # 320 blocks
        assert_same(list(robust(Fields(), **options)), expected)
        assert_same(list(unread), expected)

    succeeds(train)


BATCHES = {
    "a tensor at the limit": lambda key: torch.full((6 * MIB,), key, dtype=torch.uint8),
    "an array over it": lambda key: np.full(7 * MIB, key, np.uint8),
    "bytes over it": lambda key: bytes([key]) * 7 * MIB,
    "small tensors that pass it together": lambda key: [torch.full((4000,), key) for _ in range(220)],
}


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.slow_cases
def test_a_file_size_limit(name):
    def train():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 * MIB, 6 * MIB))
        options = {"batch_size": None, "num_workers": 2, "collate_fn": BATCHES[name]}
        loader = robust(range(6), **options)
        assert_same(list(loader), clean_run(range(6), **options))
        assert loader.health.restarts == 0

    succeeds(train)


def test_keys_that_pass_a_file_size_limit():
    def train():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 17, 1 << 17))
        loader = robust(range(600_000), batch_size=200_000, num_workers=2, collate_fn=list)
        assert [key for batch in loader for key in batch] == list(range(600_000))
        assert_same(list(robust(Large(), batch_size=4, num_workers=2)), clean_run(Large(), batch_size=4))

    succeeds(train)


@pytest.mark.slow
def test_a_spawned_dataset_that_passes_a_file_size_limit(program):
    source = """
        import resource
        from support import *
        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
            rows = np.arange(MIB // 2).reshape(8, -1)
            loader = robust(rows, num_workers=1, multiprocessing_context="spawn")
            print(np.array_equal(torch.cat(list(loader)), rows))
    """
    assert program(source).succeed() == "True\n"


def test_a_message_whose_sender_dies_between_its_packets_never_arrives():
    def train():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        sender, receiver = map(Channel, socket_pair())
        sender.send("whole"), sender.send(bytes(64 * MIB))
        assert sender.sent == 1 and sender.backlog
        sender.close()
        assert list(iter(receiver.receive, None)) == [("whole", [])] and receiver.ended

    succeeds(train)


@pytest.fixture
def under_gvisor(tmp_path):
    if not shutil.which("runsc"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs runsc")
    sandbox = ["runsc", "--network=none", "--ignore-cgroups", "--root", str(tmp_path / "state"), "do"]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "cwd": tmp_path, "timeout": 100}
    trial = subprocess.run([*sandbox, "/bin/true"], **options)
    if trial.returncode:
        pytest.skip(f"runsc can't start a sandbox here: {trial.stderr.strip()}")

    def run(source):
        path = f"PYTHONPATH={program_environment()['PYTHONPATH']}"
        python = ["/usr/bin/env", path, "KMP_TOPOLOGY_METHOD=flat", sys.executable]  # or conda's OpenMP aborts
        done = subprocess.run([*sandbox, *python, "-c", source], **options)
        assert done.returncode == 0, done.stderr[-2000:]

    return run


@pytest.mark.extras
@pytest.mark.slow
def test_killed_workers_under_gvisor(under_gvisor):
    """Prefetching is shallower than the gap between kills, so that each kill finds a living worker that has work."""
    under_gvisor("""if True:
        from support import *
        options = {"batch_size": 4, "num_workers": 2, "prefetch_factor": 2, "multiprocessing_context": "fork"}
        loader = robust(Large(400), **options)
        assert_same(with_kills(loader, range(5, 90, 15)), clean_run(Large(400), batch_size=4))
        assert loader.health.restarts == 6 and not loader.health.quarantine
    """)


@pytest.mark.extras
@pytest.mark.slow
def test_a_slow_sample_under_gvisor(under_gvisor):
    """After 10 s the supervisor reads /proc/PID/io, in which gVisor names a field differently."""
    under_gvisor("""if True:
        from support import *
        loader = robust(Samples(2, {1: lambda: time.sleep(11.5)}), num_workers=1, multiprocessing_context="fork")
        assert keys_of(loader) == [[0], [1]] and loader.health.restarts == 0
    """)


@pytest.mark.extras
@pytest.mark.slow
def test_under_gvisor_a_mapped_file_is_not_counted_against_the_budget_and_a_leak_is(under_gvisor):
    under_gvisor("""if True:
        from support import *
        np.lib.format.open_memmap("rows.npy", "w+", np.uint8, (40, 8 * MIB))
        rows, leaked = np.load("rows.npy", "r"), []
        options = {"num_workers": 1, "memory_budget": 150 * MIB, "multiprocessing_context": "fork"}
        mapped = robust(Rows(40, lambda key: key + int(rows[key, ::4096].sum())), **options)
        assert list(mapped) == list(range(40)) and mapped.health.restarts == 0
        leaky = robust(Rows(40, lambda key: leaked.append(np.ones(8 * MIB, np.uint8)) or key), **options)
        assert list(leaky) == list(range(40)) and leaky.health.restarts > 0
    """)


@pytest.mark.extras
@pytest.mark.slow
def test_under_gvisor_a_worker_that_is_stopped_as_it_starts_does_not_end_the_trainer(under_gvisor):
    """gVisor sends SIGHUP to a session leader's group if one member ends while another is stopped."""
    under_gvisor("""if True:
        import subprocess
        from support import *

        def hold_up_workers():
            if os.getppid() != trainer:
                wait_until(lambda: os.path.exists("go"))

        def train():
            loader = robust(Samples(4), num_workers=1, multiprocessing_context="fork")
            batches = iter(loader)
            wait_until(lambda: loader.health.worker_pids)
            worker = psutil.Process(loader.health.worker_pids[0])
            worker.suspend()
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
            subprocess.run(["touch", "go"])
            worker.resume()
            assert keys_of(batches) == [[0], [1], [2], [3]]

        if os.fork():
            status = os.wait()[1]
            assert status == 0, status
        else:
            os.setsid()
            trainer = os.getpid()
            os.register_at_fork(after_in_child=hold_up_workers)
            train()
    """)
