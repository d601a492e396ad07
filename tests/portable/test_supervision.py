"""Dead, hung and leaking workers, on any system. Each new worker imports torch, so a test starts few."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import robustloader
from robustloader._faults import hangs

SPAWN = multiprocessing.get_context("spawn")
ONE_WORKER = {"num_workers": 1, "multiprocessing_context": "spawn"}
MIB = 1 << 20


def draws():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Frames:
    """Batches travel in shared memory. `fault` is called on each load of key 6."""

    def __init__(self, fault=None, length=12):
        self.fault, self.length, self.brightness = fault, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        if key == 6 and self.fault is not None:
            self.fault()
        return key, torch.full((128, 128), float(key + self.brightness))


class Handle:
    """As another library's lock or queue, it can be pickled only for a process that is starting."""

    def __getstate__(self):
        multiprocessing.context.assert_spawning(self)
        return {}


class Augmented(Frames):
    def __init__(self):
        super().__init__(length=24)
        self.handle = Handle()
        self.loads, self.shared = SPAWN.RawValue("i"), torch.zeros(1).share_memory_()

    def __getitem__(self, key):
        self.loads.value += 1
        self.shared += 1
        return *super().__getitem__(key), draws()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((key, draws()) for key in range(24))


def values(batches):
    return [[field.tolist() for field in batch] for batch in batches]


def keys(batches):
    return [key for batch in batches for key in batch[0].tolist()]


def torchs(dataset):
    return values(torch.utils.data.DataLoader(dataset, 2, generator=torch.Generator().manual_seed(0), **ONE_WORKER))


@pytest.mark.parametrize("make", [Augmented, Stream])
@pytest.mark.slow
def test_a_killed_worker_is_replaced_exactly(make):
    dataset, generator = make(), torch.Generator().manual_seed(0)
    with robustloader.DataLoader(dataset, 2, generator=generator, prefetch_factor=2, **ONE_WORKER) as loader:
        batches = iter(loader)
        first = [next(batches) for _ in range(3)]
        dataset.brightness = 100  # a replacement must not see this
        psutil.Process(loader.health.worker_pids[0]).kill()
        assert values([*first, *batches]) == torchs(make())
        assert loader.health.as_dict()["restarts"] == 1 and not loader.health.quarantine
    if make is Augmented:
        assert dataset.loads.value >= 24 and dataset.shared.item() >= 24


@pytest.mark.slow
def test_a_worker_killed_while_importing_leaves_no_thread_writing_its_jobs():
    with robustloader.DataLoader(range(200_000), 100_000, **ONE_WORKER) as loader:  # a job overfills the pipe
        batches = iter(loader)
        psutil.Process(loader.health.worker_pids[0]).kill()
        assert torch.cat(list(batches)).equal(torch.arange(200_000)) and loader.health.restarts == 1
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("robustloader")]


class Relative(Frames):
    def __getitem__(self, key):
        return key, os.path.getsize("data"), int(os.environ["BRIGHTNESS"])


@pytest.mark.slow
def test_a_replacement_has_the_first_workers_folder_and_environment_and_edits_are_reported(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "data").write_text("abc")
    (edited := tmp_path / "edited.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "edited", __import__("edited"))
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("BRIGHTNESS", "1")
    with robustloader.DataLoader(Relative(), None, prefetch_factor=2, recovery_timeout=5, **ONE_WORKER) as loader:
        batches = iter(loader)
        first = next(batches)
        monkeypatch.chdir(tmp_path.parent), monkeypatch.setenv("BRIGHTNESS", "2"), edited.write_text("GAMMA = 2")
        psutil.Process(loader.health.worker_pids[0]).kill()
        assert [first, *batches] == [[key, 3, 1] for key in range(12)]
    assert f"edited since the workers started: {edited}." in caplog.text


class Captioned(Frames):
    def __getitem__(self, key):
        socket.setdefaulttimeout(30)
        return *super().__getitem__(key), "x" * 300_000


def test_a_default_timeout_for_sockets_changes_nothing():
    socket.setdefaulttimeout(30)
    try:
        with robustloader.DataLoader(Captioned(length=40), 2, **ONE_WORKER) as loader:
            assert keys(loader) == list(range(40)) and not loader.health.restarts
    finally:
        socket.setdefaulttimeout(None)


if sys.platform != "win32":

    def test_only_a_kill_ends_a_worker_and_is_no_samples_fault_though_sigchld_is_ignored(caplog):
        before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            with robustloader.DataLoader(Frames(), 1, prefetch_factor=2, **ONE_WORKER) as loader:
                batches = iter(loader)
                (pid,) = loader.health.worker_pids
                os.kill(pid, signal.SIGINT)  # while it imports
                first = [next(batches)]
                os.kill(pid, signal.SIGTERM)
                first += [next(batches) for _ in range(4)]
                assert not loader.health.restarts
                os.kill(pid, signal.SIGKILL)
                assert keys([*first, *batches]) == list(range(12)) and loader.health.restarts == 1
        finally:
            signal.signal(signal.SIGCHLD, before)
        assert "ignores SIGCHLD" in caplog.text

    def test_a_job_for_a_dead_worker_does_not_end_a_trainer_that_takes_sigpipe(tmp_path):
        source = """
import signal
from robustloader._transport.pipes import TrainersEnd

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
channel = TrainersEnd(on_message=print, on_end=print)
channel.start()  # no process has the other end
channel.send("job")
channel.finish(60)
"""
        with script(source, tmp_path) as trainer:
            assert trainer.wait(200) == 0

    def test_a_worker_may_print_as_it_imports_on_a_terminal_that_stops_background_writers(tmp_path):
        source = """
import fcntl, termios
if __name__ != "__main__":
    print("importing", flush=True)
else:
    from test_supervision import *
    fcntl.ioctl(1, termios.TIOCSCTTY, 0)
    modes = termios.tcgetattr(1)
    modes[3] |= termios.TOSTOP
    termios.tcsetattr(1, termios.TCSANOW, modes)
    assert keys(robustloader.DataLoader(Frames(), timeout=100, **ONE_WORKER)) == list(range(12))
"""
        screen, terminal = os.openpty()
        try:
            with script(source, tmp_path, stdout=terminal, start_new_session=True) as trainer:
                assert os.read(screen, 100).split() == [b"importing"]  # macOS lets it exit only once this is read
                assert trainer.wait(200) == 0
        finally:
            os.close(screen), os.close(terminal)

    def test_a_stack_that_was_asked_for_and_came_late_does_not_make_a_kill_a_crash(tmp_path, monkeypatch):
        """With SIGCHLD ignored, as always on Windows, a stack is the only sign that a worker ended itself."""

        def stall_and_be_killed():
            if (kills := len(os.listdir(tmp_path))) < 4:
                (tmp_path / str(kills)).touch()
                ctypes.PyDLL(None).usleep(1_700_000)  # holding the GIL delays the answer
                time.sleep(0.15)
                os.kill(os.getpid(), signal.SIGKILL)

        monkeypatch.setattr(hangs, "FIRST_REPORT", 1.0)
        before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            options = {"num_workers": 1, "multiprocessing_context": "fork"}
            with robustloader.DataLoader(Frames(stall_and_be_killed), **options) as loader:
                assert keys(loader) == list(range(12)) and not loader.health.quarantine
        finally:
            signal.signal(signal.SIGCHLD, before)


if psutil.LINUX:

    def test_a_full_temporary_folder_is_named(monkeypatch):
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
        with pytest.raises(OSError, match="set TMPDIR") as raised:
            list(robustloader.DataLoader(Frames(), **ONE_WORKER))
        assert tempfile.gettempdir() in str(raised.value)


def crash():
    faulthandler._sigsegv()


def exit_abruptly():
    os._exit(3)


def hang():
    threading.Event().wait()


@pytest.mark.parametrize(("fault", "reason"), [(crash, "crash"), (exit_abruptly, "crash"), (hang, "hang")])
@pytest.mark.slow
def test_a_sample_that_ends_its_worker_is_named_with_its_line(fault, reason):
    timeout = 3 if fault is hang else "auto"
    with robustloader.DataLoader(Frames(fault), 4, on_error="skip", sample_timeout=timeout, **ONE_WORKER) as loader:
        assert keys(loader) == [key for key in range(12) if key != 6]
        (record,) = loader.health.quarantine
    assert (record.key, record.reason) == (6, reason) and f"in {fault.__name__}" in record.traceback
    assert f'File "{__file__}"' in record.traceback


class Leaking:
    leaked = []

    def __len__(self):
        return 14

    def __getitem__(self, key):
        self.leaked.append(np.ones(50 * MIB, np.uint8))
        return key, 50 * len(self.leaked)


@pytest.mark.slow
def test_a_leaking_worker_is_recycled_within_its_budget():
    with robustloader.DataLoader(Leaking(), 1, memory_budget=700 * MIB, **ONE_WORKER) as loader:
        batches = list(loader)
        assert keys(batches) == list(range(14)) and not loader.health.quarantine
    assert max(leaked.item() for _, leaked in batches) < 650


class StartsAProgramAndHangs:
    def __len__(self):
        return 1

    def __getitem__(self, key):
        program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print(os.getpid(), program.pid, flush=True)
        if sys.platform == "win32":  # either call holds the GIL
            ctypes.PyDLL("kernel32").Sleep(600_000)
        else:
            ctypes.PyDLL(None).sleep(600)


@contextlib.contextmanager
def script(source, folder, as_command=False, **streams):
    path = folder / "train.py"
    path.write_text(source)
    command = [sys.executable, "-c", source] if as_command else [sys.executable, str(path)]
    roots = os.path.dirname(os.path.dirname(robustloader.__file__)), os.path.dirname(__file__)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(roots)}
    with subprocess.Popen(command, env=environment, text=True, **streams) as trainer:
        try:
            yield trainer
        finally:
            trainer.kill()


def is_running(process):
    try:
        return process.is_running() and (psutil.WINDOWS or process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("hangs_in_import", [False, True])
@pytest.mark.slow
def test_nothing_outlives_a_killed_trainer(hangs_in_import, tmp_path):
    source = f"""
from test_supervision import *
if __name__ == "__main__":
    list(robustloader.DataLoader(StartsAProgramAndHangs(), **ONE_WORKER))
elif {hangs_in_import}:
    StartsAProgramAndHangs()[0]
"""
    with script(source, tmp_path, stdout=subprocess.PIPE) as trainer:
        worker, program = (psutil.Process(int(pid)) for pid in trainer.stdout.readline().split())
    deadline = time.monotonic() + 30
    while is_running(worker) or is_running(program):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_a_script_with_no_main_guard_is_told_so(tmp_path):
    source = (
        "import robustloader\nlist(robustloader.DataLoader(range(4), num_workers=1, multiprocessing_context='spawn'))"
    )
    with script(source, tmp_path, stderr=subprocess.PIPE) as trainer:
        output = trainer.communicate(timeout=200)[1]
    assert trainer.returncode == 1 and 'if __name__ == "__main__"' in output.splitlines()[-1]


START_METHODS = sorted(set(multiprocessing.get_all_start_methods()) - {"fork"})


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.slow
def test_a_replacement_imports_the_script_in_the_first_workers_folder_and_environment(method, tmp_path):
    source = f"""
import os
AT_IMPORT = os.environ.get("BRIGHTNESS", "unset"), os.getcwd(), hash("cat")

def collate(keys):
    return AT_IMPORT, os.environ.get("BRIGHTNESS")

if __name__ == "__main__":
    from test_supervision import *
    if {method == "forkserver"}:
        __import__("multiprocessing.forkserver").forkserver.ensure_running()
    os.environ.update(BRIGHTNESS="1", PYTHONHASHSEED="1")
    options = dict(num_workers=1, multiprocessing_context={method!r})
    loader = robustloader.DataLoader(range(8), collate_fn=collate, prefetch_factor=1, **options)
    batches = iter(loader)
    first = next(batches)
    os.environ.update(BRIGHTNESS="2", PYTHONHASHSEED="2")
    os.chdir("..")
    psutil.Process(loader.health.worker_pids[0]).kill()
    assert list(batches) == [first] * 7 and loader.health.restarts == 1
    assert first[0][1] == AT_IMPORT[1] and os.environ["PYTHONHASHSEED"] == "2"
"""
    with script(source, tmp_path, cwd=tmp_path) as trainer:
        assert trainer.wait(200) == 0


@pytest.mark.slow
def test_a_replacement_imports_from_the_folder_where_an_interactive_program_began(tmp_path):
    (tmp_path / "beside.py").write_text("def collate(keys): return keys[0]")
    source = """
from test_supervision import *
import beside
os.chdir("..")
loader = robustloader.DataLoader(range(8), collate_fn=beside.collate, prefetch_factor=1, **ONE_WORKER)
batches = iter(loader)
first = next(batches)
os.environ["BRIGHTNESS"] = "2"
psutil.Process(loader.health.worker_pids[0]).kill()
assert [first, *batches] == list(range(8))
"""
    with script(source, tmp_path, as_command=True, cwd=tmp_path) as trainer:
        assert trainer.wait(200) == 0


@pytest.mark.slow
def test_a_handler_that_the_script_sets_at_import_does_not_run_in_workers(tmp_path):
    source = """
import signal, sys
signal.signal(signal.SIGINT, lambda *_: sys.exit("Ctrl-C is the trainer's to handle"))

def collate(keys):
    signal.raise_signal(signal.SIGINT)
    return keys[0]

if __name__ == "__main__":
    from test_supervision import *
    assert list(robustloader.DataLoader(range(3), collate_fn=collate, on_error="raise", **ONE_WORKER)) == [0, 1, 2]
"""
    with script(source, tmp_path) as trainer:
        assert trainer.wait(200) == 0


@pytest.mark.slow
def test_a_worker_that_dies_while_importing_is_reported_however_much_it_was_sent(tmp_path):
    source = """
import os, signal
if __name__ != "__main__":
    os._exit(3)
from test_supervision import *

if hasattr(signal, "SIGPIPE"):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
list(robustloader.DataLoader([SPAWN.RawValue("i") for _ in range(5000)], **ONE_WORKER))
"""
    with script(source, tmp_path, stderr=subprocess.PIPE) as trainer:
        output = trainer.communicate(timeout=200)[1]
    assert trainer.returncode == 1 and "exited with status 3" in output.splitlines()[-1]
