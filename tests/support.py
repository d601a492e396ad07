"""Datasets with real faults, and comparison with torch."""

import contextlib
import ctypes
import dataclasses
import faulthandler
import inspect
import logging
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import preloaded
import psutil
import torch

import robustloader
from robustloader._platform.system import is_linux

TorchLoader = torch.utils.data.DataLoader
HAS_IN_ORDER = "in_order" in inspect.signature(TorchLoader.__init__).parameters
HAS_GETITEMS = torch.__version__ >= "2"
SIGKILL = signal.SIGTERM if psutil.WINDOWS else signal.SIGKILL  # on Windows, no process can handle SIGTERM
# Names in /proc/PID/maps. The code for other systems keeps its blocks in nameless temporary files.
BLOCK_NAME = re.compile("memfd:robustloader" if is_linux() else r"/#\d+ \(deleted\)")


def draws():
    """From all three generators. Gaussians come in pairs, so one stays cached."""
    return torch.tensor([random.gauss(0, 1), np.random.normal(), torch.randn(()).item()], dtype=torch.float64)


class Samples(torch.utils.data.Dataset):
    """Sample k is (k, three random numbers). A fault is called first, and its result, if any, is the sample."""

    def __init__(self, length=40, faults=None, always=None):
        self.length, self.faults, self.always = length, faults or {}, always

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        sample = key, draws()
        for fault in (self.always, self.faults.get(key)):
            result = fault and fault()
            if result is not None:
                return None if result is NONE else result
        return sample


class Rows(torch.utils.data.Dataset):
    """Sample k is `load(k)`."""

    def __init__(self, length, load):
        self.length, self.load = length, load

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return self.load(key)


class Large(torch.utils.data.Dataset):
    """Samples large enough to travel in the arena."""

    def __init__(self, length=40, size=16384):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return torch.full((self.size,), float(key)), key


class Counter:
    def __init__(self, path):
        self.path = str(path)
        Path(path).touch()

    def bump(self):
        fd = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(fd, b".")
        value = os.lseek(fd, 0, os.SEEK_CUR)
        os.close(fd)
        return value

    @property
    def value(self):
        return os.path.getsize(self.path)

    def first(self, times, fault):
        """The fault, the first few times that it is reached by any process."""
        return lambda: fault() if self.bump() <= times else None

    def counting(self, fault):
        return self.first(float("inf"), fault)


NONE = "stands for None"


def give_none():
    return NONE


def fail():
    raise ValueError("this sample is broken")


def segfault():
    faulthandler._read_null() if psutil.WINDOWS else ctypes.string_at(0)  # ctypes would catch it on Windows


def exit_abruptly():
    os._exit(3)


def kill_self():
    os.kill(os.getpid(), SIGKILL)


def freeze():
    psutil.Process().suspend()


def hang_holding_the_gil():
    while True:
        ctypes.PyDLL("kernel32").Sleep(1000_000) if psutil.WINDOWS else ctypes.PyDLL(None).sleep(1000)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {inspect.getsource(condition).strip()}"
        time.sleep(0.005)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_fork_server(pid):
    """Or the resource tracker, which waits for it. They are Python's own, and shut torch down at leisure."""
    try:
        process = psutil.Process(pid)
        command = " ".join(process.cmdline())  # empty at the very end
        return not process.name().startswith("robust-") and (not command or "from multiprocessing." in command)
    except psutil.NoSuchProcess:
        return True


def kill(pid, number=SIGKILL):
    with contextlib.suppress(OSError if psutil.WINDOWS else ProcessLookupError):
        os.kill(pid, number)


def mapped_blocks(pid="self"):
    """The sizes of the shared blocks that a process maps, by inode."""
    blocks = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if psutil.LINUX else ():
        if BLOCK_NAME.search(line):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            blocks[line.split()[4]] = end - start
    return blocks


def seed_all(seed=7):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def rng_states():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def robust(dataset, **options):
    seed_all()
    return robustloader.DataLoader(dataset, **options)


def torch_loader(dataset, **options):
    """Its batches are the same under any start method, but only under `fork` does it take closures."""
    options.setdefault("multiprocessing_context", "fork" if options.get("num_workers") and psutil.LINUX else None)
    return TorchLoader(dataset, **options)


def clean_run(dataset, epochs=1, **options):
    """torch's batches, from the seed that `robust` sets."""
    seed_all()
    loader = torch_loader(dataset, **options)
    return [batch for _ in range(epochs) for batch in loader]


def keys_of(batches):
    return [batch[0].tolist() for batch in batches]


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def warnings_in(caplog):
    """The first line of each."""
    return [record.getMessage().splitlines()[0] for record in caplog.records if record.levelno >= logging.WARNING]


def reasons(loader):
    return {record.key: record.reason for record in loader.health.quarantine}


def notes_of(error):
    return "\n".join(getattr(error, "__notes__", []))


def _bits(tensor):
    flat = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return ctypes.string_at(flat.data_ptr(), flat.numel() * flat.element_size()) if flat.numel() else b""


def assert_same(ours, theirs, path="batch"):
    """Bit for bit, with types, strides and the order of keys."""
    assert type(ours) is type(theirs), path
    if isinstance(ours, torch.Tensor):
        facts = [(each.dtype, each.layout, each.requires_grad, each.shape, each.device) for each in (ours, theirs)]
        assert facts[0] == facts[1], path
        if ours.layout != torch.strided:
            assert_same(ours.to_dense(), theirs.to_dense(), path)
        else:
            assert ours.numel() == 0 or ours.stride() == theirs.stride(), path
            assert _bits(ours) == _bits(theirs), path
    elif isinstance(ours, np.ndarray):
        facts = [(each.dtype, each.shape, each.strides, each.flags.writeable) for each in (ours, theirs)]
        assert facts[0] == facts[1], path
        assert ours.tolist() == theirs.tolist() if ours.dtype.kind == "O" else ours.tobytes() == theirs.tobytes(), path
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs), path
        for name in ours:
            assert_same(ours[name], theirs[name], f"{path}[{name!r}]")
    elif isinstance(ours, (list, tuple)):
        assert len(ours) == len(theirs), path
        for index, pair in enumerate(zip(ours, theirs)):
            assert_same(*pair, f"{path}[{index}]")
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs), path)
    else:
        assert ours == theirs, path


def as_main(source):
    """Under `forkserver`, the default from Python 3.14, the rest of a script runs in its children too."""
    return 'if __name__ == "__main__":\n' + textwrap.indent(textwrap.dedent(source), "    ")


def program_environment():
    tests = Path(__file__).parent
    path = os.pathsep.join(map(str, [tests, tests / "system", Path(robustloader.__file__).parents[1]]))
    return {**os.environ, "PYTHONPATH": path, "PYTHONWARNINGS": "ignore:This DataLoader will create"}


_READ_AFTER_IMPORT = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"}


class Program:
    """A script in a session of its own, with its output in files.

    It finds torch already imported, unless it is `fresh`. A launcher, standard input, or an `env` that
    says more than a rank's place in a job, makes it so too.
    """

    def __init__(self, folder, source, *arguments, from_stdin=False, launcher=(), env=None, fresh=False):
        folder.mkdir()
        script = folder / "script.py"
        script.write_text(textwrap.dedent(source))
        self._out, self._err = folder / "out", folder / "err"
        fresh = fresh or from_stdin or launcher or set(env or ()) - _READ_AFTER_IMPORT or not preloaded.server
        command = ["-" if from_stdin else str(script), *map(str, arguments)]
        env = {**program_environment(), **(env or {})}
        with open(script) as stdin, open(self._out, "w") as out, open(self._err, "w") as err:
            if fresh:
                self.process = subprocess.Popen(
                    [sys.executable, "-u", *launcher, *command],
                    stdin=stdin,
                    stdout=out,
                    stderr=err,
                    cwd=folder,
                    env=env,
                    start_new_session=True,
                )
            else:
                self.process = preloaded.Fork(command, folder, env, [script, self._out, self._err])
        self.pid = self.process.pid

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def wait_for(self, word):
        wait_until(lambda: word in self.out or self.process.poll() is not None, 60)
        assert word in self.out, self.err

    def family(self):
        return [process.pid for process in psutil.Process(self.pid).children(recursive=True)]

    def finish(self):
        return self.process.wait(200)

    def succeed(self):
        assert (self.finish(), self.err) == (0, ""), self.err
        return self.out

    def close(self):
        if self.process.poll() is None:
            for pid in self.family():
                kill(pid)
        self.process.kill()
        self.process.wait()


def with_kills(loader, moments, victim=lambda index: index % 2):
    """An epoch in which a worker is killed after each of these batches."""
    batches = []
    for index, batch in enumerate(loader):
        batches.append(batch)
        if index in moments:
            pids = wait_until(lambda: loader.health.worker_pids)
            pid = pids[victim(index) % len(pids)]
            kill(pid)
            wait_until(lambda: is_gone(pid))  # noqa: B023
    return batches


def own_share(items):
    info = torch.utils.data.get_worker_info()
    return list(items)[info.id :: info.num_workers] if info else list(items)


class Generated(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def down_while(flag):
    """A fault for storage that is down while that file exists."""

    def read():
        if flag.exists():
            raise OSError(5, "Input/output error")

    return read


@contextlib.contextmanager
def outage_ending_after(flag, seconds, once=None):
    """The storage comes back that long after it goes down, or after `once` is true."""
    done = threading.Event()

    def repair():
        wait_until(lambda: (once or flag.exists)() or done.is_set(), 100)
        done.wait(seconds)
        flag.unlink(missing_ok=True)

    thread = threading.Thread(target=repair)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


MIB, GIB = 1 << 20, 1 << 30
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def lay_out(root, files):
    """Each file appears whole, since a supervisor may be reading it."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"draft{os.getpid()}")
        draft.write_text(f"{content}\n")
        draft.rename(path)
    return root
