"""spawn, forkserver, multiprocess, and running with no supervisor."""

import contextlib
import multiprocessing
import os
import pickle
import queue
import sys
import threading

import multiprocess
import psutil
import pytest
import torch
from support import (
    Large,
    Samples,
    assert_same,
    clean_run,
    fail,
    is_gone,
    keys_of,
    kill,
    kill_self,
    reasons,
    robust,
    segfault,
    wait_until,
)

from robustloader import LoaderError, WorkerDied

OPTIONS = {"batch_size": 4, "num_workers": 2}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_recovery_is_the_same_and_only_spawned_workers_are_new_interpreters(method):
    loader = robust(Samples(80, {77: segfault}), multiprocessing_context=method, **OPTIONS)
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 3:
            commands = [open_command(pid) for pid in (loader.health.supervisor_pid, *loader.health.worker_pids)]
            kill(loader.health.worker_pids[0])
    assert_same(batches[:19], clean_run(Samples(76), **OPTIONS))
    assert reasons(loader) == {77: "crash"} and (len(set(commands)) > 1) == (method == "spawn")


def open_command(pid):
    with open(f"/proc/{pid}/cmdline") as file:
        return file.read()


@pytest.mark.parametrize("context", ["spawn", multiprocess.get_context("spawn")], ids=["standard", "multiprocess"])
@pytest.mark.slow
def test_closures_travel_with_shared_values_and_tensors(context):
    value, tensor = multiprocessing.get_context("spawn").Value("i", 5), torch.zeros(8)

    def mark():
        with value.get_lock():
            value.value += 1
        tensor[torch.utils.data.get_worker_info().id] = 1

    loader = robust(Samples(8, always=mark), collate_fn=lambda s: len(s), multiprocessing_context=context, **OPTIONS)
    assert list(loader) == [4, 4]
    assert value.value == 13 and tensor.sum() == 2


LOCK, SET_UP = threading.Lock(), []


def set_up(worker):
    SET_UP.append(worker)


@pytest.mark.slow
def test_a_closure_sees_its_own_modules_and_a_local_class_its_parent():
    class Local(Samples):
        def __getitem__(self, key):
            with LOCK:
                return super().__getitem__(key)[0], SET_UP, module.SET_UP

    module = sys.modules[__name__]
    loader = robust(Local(2), batch_size=None, num_workers=2, worker_init_fn=set_up, multiprocessing_context="spawn")
    assert list(loader) == [[0, [0], [0]], [1, [1], [1]]]


def test_what_cannot_be_pickled_is_named(tmp_path):
    dataset = Samples()
    with open(tmp_path / "log", "w") as log:
        log.write("precious")
        log.flush()
        for part, name in (((key for key in "ab"), "generator"), (log, "open for writing")):
            dataset.sources = {"fine": 1, "odd": part}
            with pytest.raises(pickle.PicklingError, match=rf"""dataset\.sources\['odd'\].*{name}.*"fork\""""):
                iter(robust(dataset, multiprocessing_context="spawn", **OPTIONS))
    assert (tmp_path / "log").read_text() == "precious"


@pytest.mark.slow
def test_a_notebooks_classes(program):
    source = """
        import collections, numpy as np, robustloader, torch
        Pair = collections.namedtuple("Pair", "key twice")
        class Broken(Exception): pass
        class Three(torch.utils.data.Dataset):
            def __len__(self): return 3
            def twice(self, key): return np.int64(2 * key)
        class Pairs(Three):
            def __getitem__(self, key):
                if key == 2: raise Broken(key)
                return Pair(key, self.twice(key))
        batches = iter(robustloader.DataLoader(Pairs(), 2, num_workers=1, multiprocessing_context="spawn",
                                               on_error="raise"))
        pair = next(batches)
        print(type(pair) is Pair, pair.twice.tolist())
        try: next(batches)
        except Broken as error: print(error.args)
    """
    assert program(source, from_stdin=True).succeed() == "True [0, 2]\n(2,)\n"


@pytest.mark.parametrize(
    "state",
    [
        "pool = ThreadPoolExecutor(1); pool.submit(int).result(); draw = lambda: pool.submit(os.getpid).result()",
        "rng = np.random.default_rng(); draw = lambda: rng.random()",
        "device, opener = os.openpty(), os.getpid(); draw = lambda: opener",
    ],
    ids=["thread", "generator", "device"],
)
@pytest.mark.slow
def test_workers_are_spawned_when_a_fork_would_lose_or_share_a_modules_state(state, program):
    source = f"""
        import os, numpy as np, robustloader
        from concurrent.futures import ThreadPoolExecutor
        {state}
        class Draws:
            def __len__(self): return 2
            def __getitem__(self, key): return draw()
        if __name__ == "__main__":
            print(len(set(robustloader.DataLoader(Draws(), None, num_workers=2, multiprocessing_context="spawn"))))
    """
    assert program(source).succeed() == "2\n"


@pytest.mark.parametrize("state", ["", "rng = random.Random()"], ids=["forked workers", "spawned workers"])
@pytest.mark.slow
def test_no_process_warns_of_an_unclosed_resource(state, program):
    source = f"""
        import random, warnings, robustloader
        warnings.simplefilter("always", ResourceWarning)
        {state}
        if __name__ == "__main__":
            print(len(list(robustloader.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))))
    """
    assert program(source).succeed() == "4\n"


@pytest.mark.slow
def test_the_file_system_sharing_strategy(program):
    source = """
        from support import *
        if __name__ == "__main__":
            torch.multiprocessing.set_sharing_strategy("file_system")
            loader = robust(torch.utils.data.TensorDataset(torch.arange(6)), num_workers=3,
                            multiprocessing_context="spawn")
            print(keys_of(loader) == keys_of(loader) == [[key] for key in range(6)])
    """
    before = set(psutil.Process().children(recursive=True))
    assert program(source).succeed() == "True\n"
    for child in set(psutil.Process().children(recursive=True)) - before:
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name().startswith("torch_shm"):
                wait_until(lambda pid=child.pid: is_gone(pid))  # torch's manager outlives its last client by 2 s


@pytest.mark.slow
def test_a_script_with_no_main_guard(program):
    trainer = program("""
        import robustloader
        list(robustloader.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))
    """)
    assert trainer.finish() == 1
    assert 'if __name__ == "__main__"' in trainer.err.splitlines()[-1]


class OwnMethod(multiprocessing.context.ForkContext):
    """As loky's context, whose start method is none of Python's."""

    def get_start_method(self, allow_none=False):
        return "its own"


UNSUPERVISED = {**OPTIONS, "multiprocessing_context": OwnMethod()}


def test_unsupervised_bad_samples_are_handled_and_one_warning_says_what_is_off(caplog):
    options = {**UNSUPERVISED, "shuffle": True}
    loader = robust(Samples(), **options)
    assert_same([*loader, *loader], clean_run(Samples(), epochs=2, **options))
    assert len(caplog.records) == 1 and "not supervised" in caplog.text
    loader = robust(Samples(6, {0: fail, 1: fail, 3: fail}), **{**UNSUPERVISED, "batch_size": 2})
    assert keys_of(loader) == [[2, 2], [2, 2], [4, 5]]
    with pytest.raises(WorkerDied, match="without a supervisor"):
        list(robust(Samples(always=kill_self), **options))


class ReadsAFile:
    """When it is unpickled."""

    def __init__(self, read):
        self.read = read

    def __reduce__(self):
        return self.read, ()


def read_a_missing_file():
    raise FileNotFoundError("no such file")


def read_a_flaky_file():
    if next(read_a_flaky_file.failures, False):
        raise OSError("stale file handle")


def test_unsupervised_unpickling_that_fails_once_leaves_no_trace(capfd):
    def collate(samples):
        return torch.utils.data.default_collate(samples), ReadsAFile(read_a_flaky_file)

    read_a_flaky_file.failures = iter([True])
    loader = robust(Samples(), collate_fn=collate, timeout=10, **UNSUPERVISED)
    assert_same([batch for batch, _ in loader], clean_run(Samples(), **OPTIONS))
    assert loader.health.as_dict()["retried"] == 1 and "Traceback" not in capfd.readouterr().err


def test_unsupervised_a_sample_that_cannot_be_unpickled_costs_only_itself():
    dataset = Samples(12, {5: lambda: (5, ReadsAFile(read_a_missing_file))})
    options = {"collate_fn": list, "timeout": 10, **UNSUPERVISED}
    loader = robust(dataset, on_error="skip", **options)
    assert [key for batch in loader for key, _ in batch] == [key for key in range(12) if key != 5]
    assert reasons(loader) == {5: "collate"}
    batches = iter(robust(dataset, on_error="raise", **options))
    next(batches)
    with pytest.raises(FileNotFoundError):
        next(batches)
    assert [batch[0][0] for batch in batches] == [8]


def test_the_import_needs_nothing_that_only_linux_has(program):
    source = """
        import os, signal, socket, sys, torch, psutil
        for module, names in ((signal, "SIGRTMIN SIGUSR1 SIGKILL"), (socket, "MSG_NOSIGNAL CMSG_SPACE"),
                              (os, "register_at_fork")):
            for name in names.split():
                delattr(module, name)
        sys.modules["fcntl"] = sys.modules["resource"] = None
        import robustloader
        loader = robustloader.DataLoader([1, None], 2)
        loader.on_error = "skip"
        print(list(loader), loader.health.as_dict()["skipped"])
        import robustloader._tools.cli.scan
    """
    trainer = program(source)
    assert (trainer.finish(), trainer.out) == (0, "[tensor([1])] 1\n"), trainer.err


class ThreadProcess(threading.Thread):
    """As MONAI's: a thread with a made-up pid."""

    pid = os.getpid()

    def run(self):
        try:
            super().run()
        finally:
            torch.utils.data._utils.worker._worker_info = None


class ThreadQueue(queue.Queue):
    close = cancel_join_thread = lambda self: None


class ThreadContext(multiprocessing.context.SpawnContext):
    Process, Queue = ThreadProcess, ThreadQueue


def test_a_context_of_threads_is_never_signalled():
    loader = robust(Large(size=4), multiprocessing_context=ThreadContext(), **OPTIONS)
    assert [keys.tolist() for _, keys in loader] == [list(range(first, first + 4)) for first in range(0, 40, 4)]
    assert loader.health.worker_pids == []


def test_a_supervisor_that_is_still_importing_dies_with_the_trainer(program):
    trainer = program("""
        import time
        if __name__ == "__main__":
            import robustloader
            iter(robustloader.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))
        print("importing")
        time.sleep(100)
    """)
    trainer.wait_for("importing")
    family = trainer.family()
    kill(trainer.pid)
    wait_until(lambda: all(map(is_gone, family)), 2)


class InterruptsTheTrainer:
    """Unpickling it in the trainer raises KeyboardInterrupt, as Ctrl-C at that moment would."""

    def __reduce__(self):
        return interrupt_in, (os.getppid(),)


def interrupt_in(trainer):
    if os.getpid() == trainer:
        raise KeyboardInterrupt


def test_ctrl_c_in_mid_message_ends_an_epoch_that_has_no_supervisor():
    """New workers would repeat the random numbers of the epoch so far."""
    dataset = Samples(faults={5: InterruptsTheTrainer})
    batches = iter(robust(dataset, batch_size=None, num_workers=1, multiprocessing_context=OwnMethod()))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    with pytest.raises(LoaderError, match="Without a supervisor they can't be replaced"):
        next(batches)
