"""Programs that are correct with torch's loader. Each runs on that too, and must get the same."""

import functools
import itertools
import multiprocessing
import multiprocessing.util
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import Generated, Rows, Samples, as_main, fail, flat, is_gone, kill, kill_self, seed_all, wait_until
from torch.utils import data

import robustloader
from robustloader import DataLoader, LoaderError, StatefulDataLoader

pytestmark = pytest.mark.linux_code


@pytest.fixture(params=[data.DataLoader, DataLoader], ids=["torch", "ours"])
def make(request, forking, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


on_both = pytest.mark.parametrize("module", ["torch.utils.data", "robustloader"])


# What the dataset shares with the trainer


def test_a_shared_value_is_as_fresh_after_a_slow_sample_and_after_many_quick_ones(make):
    step, lags = multiprocessing.RawValue("i", 0), []
    for batch in make(Rows(400, lambda key: time.sleep(0.2 * (key == 10)) or step.value), num_workers=2):
        lags.append(step.value - int(batch))
        step.value += 1
    assert max(lags) <= 4


@pytest.mark.parametrize("collate", [None, lambda sample: {"row": sample}])
def test_a_write_to_a_shared_sample_reaches_the_dataset(make, collate):
    table = torch.zeros(4, 6, dtype=torch.int16).share_memory_()
    for batch in make(Rows(4, lambda key: table[key, 1::2]), batch_size=None, num_workers=1, collate_fn=collate):
        (batch["row"] if collate else batch).add_(1)
    assert table.tolist() == [[0, 1] * 3] * 4


def test_a_shared_sample_outlives_its_worker_and_the_trainers_memory(forking, counter):
    def load(key):
        return die_once() if key == 3 and died.value == 0 else dataset.table[key]

    def die_once():
        died.bump(), kill_self()

    died, dataset = counter(), Rows(8, load)
    dataset.table = torch.arange(8).share_memory_()
    with DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True, checks=None) as loader:
        assert all(row.is_shared() for row in loader) and loader.health.restarts == 1
        del dataset.table
        assert list(map(int, loader)) == list(range(8))


class Table(data.Dataset):
    def __init__(self):
        self.table = torch.zeros(4, 2).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, key):
        return self.table[key]


@on_both
@pytest.mark.parametrize("strategy, method", [("file_system", "fork"), ("file_descriptor", "spawn")])
@pytest.mark.slow
def test_and_however_it_is_shared(program, module, strategy, method):
    source = f"""
        torch.multiprocessing.set_sharing_strategy("{strategy}")
        dataset = Table()
        for row in DataLoader(dataset, None, num_workers=1, multiprocessing_context="{method}"):
            row += 1
        assert dataset.table.sum() == 8
    """
    program(f"from test_no_harm import *\nfrom {module} import DataLoader\n" + as_main(source)).succeed()


# How workers start and end


def test_a_streams_clean_up_runs_after_a_break(make, workers):
    def logged():
        try:
            with open(f"seen{os.getpid()}", "w") as file:
                for item in itertools.count():
                    print(item, file=file)
                    yield item + os.getpid()
        finally:
            Path(f"done{os.getpid()}").touch()

    for step, _ in enumerate(make(Generated(logged), 10, num_workers=workers)):
        if step == 3:
            break
    assert len(list(Path().glob("done*"))) == max(workers, 1)
    assert all(len(path.read_text().split()) >= 20 for path in Path().glob("seen*"))


def test_an_iterator_that_the_dataset_keeps_goes_on_after_a_break(make):
    items = (item for item in range(100))
    loader = make(Generated(lambda: items), 10)
    assert [next(iter(loader))[0].item() for _ in range(3)] == [0, 10, 20]


@pytest.mark.slow
def test_a_slow_finaliser_gets_to_finish(make):
    def upload():
        time.sleep(2), Path("uploaded").touch()

    list(
        make(range(4), num_workers=1, worker_init_fn=lambda _: multiprocessing.util.Finalize(None, upload, (), None, 0))
    )
    assert os.path.exists("uploaded")


def start_program(command, _):
    Path("pid").write_text(str(subprocess.Popen(["sh", "-c", command]).pid))


def test_a_workers_program_gets_to_finish_and_is_not_waited_for(make):
    command = "until [ -e go ]; do sleep 0.02; done; touch uploaded"
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        list(make(range(4), num_workers=1, worker_init_fn=functools.partial(start_program, command)))
    socket.create_server(address).close()  # no process still has the trainer's
    Path("go").touch()
    wait_until(Path("uploaded").exists, 4)


@pytest.mark.parametrize("ending", ["exit", "kill"])
@pytest.mark.slow
def test_that_program_has_five_seconds_unless_the_trainer_is_killed(program, tmp_path, ending):
    source = f"""
        from test_no_harm import *
        os.chdir({str(tmp_path)!r})
        start = functools.partial(start_program, "sleep 2; touch uploaded; exec sleep 100")
        list(DataLoader(range(4), num_workers=1, worker_init_fn=start, multiprocessing_context="fork"))
        {"kill_self()" * (ending == "kill")}
    """
    program(source, fresh=True).finish()
    wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())), 8)
    assert (tmp_path / "uploaded").exists() == (ending == "exit")


SPAWNED = """
    import atexit, os, sys
    os.environ["SET_BEFORE_TORCH"] = str("torch" not in sys.modules)
    import numpy as np, torch
    from {module} import DataLoader

    with open("imports", "a") as file:
        print(os.environ["SET_BEFORE_TORCH"], file=file)
    NOISE = {{"rng": np.random.default_rng()}}

    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, key):
            return NOISE["rng"].integers(1 << 60)

    def start(worker):
        atexit.register(lambda: open(f"exit{{worker}}", "w").close())

    if __name__ == "__main__":
        loader = DataLoader(Noise(), num_workers=2, worker_init_fn=start, multiprocessing_context="spawn")
        assert len(set(map(int, loader))) == 20
        assert open("imports").read().split() == ["True"] * 3
        assert all(os.path.exists(f"exit{{at}}") for at in range(2))
"""


@on_both
@pytest.mark.slow
def test_each_spawned_worker_imports_the_script_and_exits_as_python_does(program, module):
    program(SPAWNED.format(module=module), fresh=True).succeed()


def test_the_supervisor_can_do_without_torch():
    check = "import robustloader._processes.linux.supervisor, robustloader._transport.pickled_dataset, sys"
    check += "; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_stream", [False, True])
def test_an_interrupted_loop_whose_traceback_is_kept_leaves_no_process(forking, is_stream):
    def load(key):
        if key == 9:
            os.kill(trainer, signal.SIGUSR1)
        return time.sleep(0.05 * (key > 8)) or key

    trainer, before, others = os.getpid(), signal.signal(signal.SIGUSR1, interrupt), psutil.Process().children()
    dataset = Generated(lambda: map(load, range(100))) if is_stream else Rows(100, load)
    try:
        with pytest.raises(KeyboardInterrupt) as kept:
            for _ in DataLoader(dataset, 4, num_workers=1):
                pass
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert kept.value and not set(psutil.Process().children()) - set(others)


def test_an_interrupted_iterator_lets_its_workers_go_and_can_go_on(forking, counter):
    def load(key):
        if key == 21 and once.bump() == 1:
            time.sleep(0.2), os.kill(trainer, signal.SIGINT), time.sleep(0.2)
        return key + random.random()

    trainer, once, seen = os.getpid(), counter(), []
    seed_all()
    batches = iter(loader := DataLoader(Rows(48, load), 4, num_workers=2))
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert not loader.health.worker_pids
    seen.extend(batches)
    seed_all()
    assert flat(seen) == flat(data.DataLoader(Rows(48, load), 4, num_workers=2))


CELL = """
from {module} import DataLoader
import time
class Slow:
    def __len__(self): return 4000
    def __getitem__(self, key): return time.sleep(0.03) or key
for step, batch in enumerate(DataLoader(Slow(), 4, num_workers=2, multiprocessing_context="fork")):
    if step == 1:
        print("running", flush=True)
"""


@pytest.mark.extras
@pytest.mark.slow
def test_a_kernel_that_is_interrupted_five_times_has_no_more_processes_than_with_torch(program):
    pytest.importorskip("ipykernel")
    source = f"""
        import time, psutil
        from jupyter_client.manager import KernelManager

        def left_by(module):
            manager = KernelManager(transport="ipc", ip=module)
            manager.start_kernel()
            client = manager.client()
            client.start_channels()
            try:
                client.wait_for_ready(100)
                for _ in range(5):
                    client.execute({CELL!r}.format(module=module), stop_on_error=False)
                    while "running" not in client.get_iopub_msg(timeout=100)["content"].get("text", ""):
                        pass
                    time.sleep(0.3)
                    manager.interrupt_kernel()
                    while (reply := client.get_shell_msg(timeout=100))["msg_type"] != "execute_reply":
                        pass
                    assert reply["content"]["ename"] == "KeyboardInterrupt"
                kernel, deadline = psutil.Process(manager.provisioner.pid), time.monotonic() + 3
                count = lambda: sum(each.status() != "zombie" for each in kernel.children(recursive=True))
                while count() and time.monotonic() < deadline:
                    time.sleep(0.1)
                return count()
            finally:
                client.stop_channels()
                manager.shutdown_kernel(now=True)

        assert left_by("robustloader") <= left_by("torch.utils.data")
    """
    job = program(source, fresh=True)
    assert job.finish() == 0, job.err


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_a_breakpoint_in_a_worker_says_what_to_do(program, stop):
    source = f"""
        from test_no_harm import *
        def load(key):
            {stop}
            return key
        sys.breakpointhook = sys.__breakpointhook__
        list(DataLoader(Rows(4, load), num_workers=1, multiprocessing_context="fork"))
    """
    job = program(source)
    assert job.finish() == 1 and "pass num_workers=0" in job.err


def test_code_that_ends_its_iterators_workers_itself(make):
    batches = iter(make(range(1000), 4, num_workers=2))
    next(batches)
    pids = [worker.pid for worker in batches._workers if worker.is_alive()]
    batches._shutdown_workers()
    assert len(pids) == 2 and all(map(is_gone, pids)) and not any(each.is_alive() for each in batches._workers)
    assert not hasattr(iter(make(range(4))), "_workers")


def test_a_failed_sample_leaves_the_trainers_functions_alone(tmp_path):
    hooks, real = [], (open, sys.addaudithook)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "addaudithook", hooks.append)
        for _ in DataLoader(Samples(40, {3: fail, 30: fail}), 4, shuffle=True):
            assert open is real[0]
    assert not hooks


class Pinnable:
    def __init__(self, key, pinned):
        self.key, self.pinned = key, pinned

    def pin_memory(self):
        self.pinned.bump()
        return self


def test_a_batch_that_comes_during_a_step_is_pinned_during_it(forking, counter, monkeypatch):
    if not torch.cuda.is_available():
        base = robustloader._platform.torch_internals.BaseIterator
        monkeypatch.setattr(base, "_pin_memory", property(lambda _: True, lambda *_: None), raising=False)
    pinned, keys = counter(), []
    rows = Rows(12, lambda key: time.sleep(0.01) or Pinnable(key, pinned))
    loader = DataLoader(rows, None, num_workers=1, prefetch_factor=1, pin_memory=torch.cuda.is_available())
    for step, batch in enumerate(loader):
        keys.append(batch.key)
        wait_until(lambda: pinned.value >= min(step + 2, 12), 10)  # noqa: B023
        if step == 5:
            kill(loader.health.worker_pids[0])
            pinned.bump()  # only next() can start the new worker's jobs
    assert keys == list(range(12))


# Saved states


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.slow_cases
def test_rewinding_a_loader_leaves_the_trainers_numbers_alone(steps, workers, forking):
    validation = StatefulDataLoader(Samples(8), 4, num_workers=workers)
    list(validation)
    list(itertools.islice(validation, steps) if steps else ())
    start, numbers = validation.state_dict(), set()
    for _ in range(3):
        validation.load_state_dict(start)
        assert len(list(validation)) == 2 - steps
        numbers.add(torch.rand(()).item())
    assert len(numbers) == 3


def test_the_timeout_holds_in_iter_after_a_break(forking, counter):
    once = counter()
    rows = Rows(20, lambda key: time.sleep(60 * (key == 2 and once.bump() == 1)) or key)
    with StatefulDataLoader(rows, num_workers=1, persistent_workers=True, timeout=0.5) as loader:
        next(iter(loader)), wait_until(lambda: once.value)
        with pytest.raises(LoaderError, match="timed out"):
            iter(loader)
        assert flat(loader) == list(range(20))


@pytest.mark.parametrize("how", ["handler", "error"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_state_saved_in_mid_batch_has_that_batch_left(how, is_stream):
    def load(key):
        value = key + random.random()
        if key == 22 and trouble:
            trouble.pop()()
        return value

    def build():
        seed_all()
        dataset = Generated(lambda: map(load, range(48))) if is_stream else Rows(48, load)
        return StatefulDataLoader(dataset, 4, on_error="raise")

    trouble, states = [], []
    clean, loader = flat(build()), build()
    trouble.append(fail if how == "error" else lambda: states.append(loader.state_dict()))
    try:
        list(loader)
    except Exception:
        states.append(loader.state_dict())
    resumed = build()
    resumed.load_state_dict(states[0])
    assert flat(resumed) == clean[20:]


def test_a_dataset_with_a_state_of_its_own_cannot_be_saved_in_mid_batch():
    class Counting(Rows):
        state_dict, load_state_dict = dict, print

    loader = StatefulDataLoader(Counting(8, lambda key: loader.state_dict() and key), 4, on_error="raise")
    with pytest.raises(LoaderError, match="between two batches"):
        list(loader)


def each_without_one_key(part, depth):
    for name, value in part.items():
        yield {key: each for key, each in part.items() if key != name}
        if isinstance(value, dict) and depth:
            yield from ({**part, name: less} for less in each_without_one_key(value, depth - 1))


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_damaged_state_is_refused_as_it_is_loaded_or_does_no_harm(is_stream):
    def build():
        seed_all()
        return StatefulDataLoader(Generated(lambda: range(40)) if is_stream else range(40), 4, shuffle=not is_stream)

    next(batches := iter(loader := build()))
    state, rest, refused = loader.state_dict(), flat(batches), 0
    (content,) = state["state of any rank"]
    inside = ({**state, "state of rank 0": (less,)} for less in each_without_one_key(content, 1))
    for damaged in (*each_without_one_key(state, 0), *inside):
        loader = build()
        try:
            loader.load_state_dict(damaged)
        except ValueError:
            refused += 1
        else:
            assert flat(loader) == rest
    assert refused > 40


# Private text

URLS = [
    f"https://me:made-up-word@bucket.invalid/{'x' * 150}/{key // 2}.jpg?Signature=made-up-{key}" for key in range(40)
]


class Signed(data.Dataset):
    robustloader_id = "signed"

    def __init__(self, loads):
        self.loads = loads

    def __getitem__(self, url):
        if url == URLS[6]:
            self.loads.bump()
            raise ValueError(f"403 for {url}, or with url: /{url.rpartition('/')[2]} (for short)")
        return URLS.index(url)


def test_a_signed_url_reaches_no_log_file_or_checkpoint_and_is_still_matched(tmp_path, caplog, counter, workers):
    def build():
        return StatefulDataLoader(Signed(loads), 4, sampler=URLS, num_workers=workers, log_dir=tmp_path / "logs")

    caplog.set_level("INFO")
    loads = counter()
    loader = build()
    states = [loader.state_dict() for _ in loader]
    assert [record.key for record in loader.health.quarantine] == [URLS[6]]
    written = [path.read_text() for path in (tmp_path / "logs").iterdir()]
    shown = [caplog.text, str(loader.health), str(loader.health.diagnose()), *written]
    assert "3.jpg" in caplog.text and not [text for text in shown if "made-up" in text]
    assert b"made-up" not in pickle.dumps(states) and b"403 for" not in pickle.dumps(states)
    before, again = loads.value, build()
    assert len(set(flat(again))) == 39 and loads.value == before + 1 and len(again.health.quarantine) == 1
    assert again.health.quarantine.release(URLS[6]) and not again.health.quarantine.release(URLS[7])


@pytest.mark.parametrize("kind", [str, Path, str.encode, lambda url: (url, 3)])
@pytest.mark.parametrize(
    "url",
    [
        "https://host/l'eau 3.jpg?sig=made-up",
        "https://host:8080/a@b.jpg?name=UTF-8''a b.jpg&sig=made-up",
        "https://host/3.jpg?made-up",
        "s3://KEY:made/up'made-up@bucket/3.jpg",
    ],
)
@pytest.mark.slow_cases
def test_nor_does_an_unusual_one(url, kind, tmp_path, caplog):
    def load(key):
        if key != 1:
            raise ValueError(f"can't read {url!r}")
        return key

    loader = StatefulDataLoader(Rows(4, load), 2, sampler=[1, kind(url), 1, 1], log_dir=tmp_path)
    states = [loader.state_dict() for _ in loader]
    shown = " ".join([caplog.text, repr(states), *(path.read_text() for path in tmp_path.iterdir())])
    assert ".jpg" in caplog.text and "made-up" not in shown and b"made-up".hex() not in shown


@pytest.mark.wrong_data
@pytest.mark.parametrize("kind", [str, Path, str.encode])
def test_a_check_quotes_no_text(kind, caplog, forking):
    rows = Samples(4)
    rows.token = kind("made-up-old")
    with DataLoader(rows, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        rows.token = kind("made-up-new")
        list(loader)
    assert "dataset.token has changed" in caplog.text and "made-up" not in caplog.text


# Mistakes that torch lets pass

SEEDERS = {"torch's": torch.manual_seed, "numpy's": np.random.seed, "Python's": random.seed}


@pytest.mark.wrong_data
@pytest.mark.parametrize("whose", SEEDERS)
@pytest.mark.parametrize("seed, where", [(lambda worker: worker, "epoch before"), (lambda _: 3, "workers 0 and 1")])
@pytest.mark.slow_cases
def test_a_worker_init_fn_that_seeds_a_global_generator_alike(whose, seed, where, caplog, forking):
    loader = DataLoader(Samples(64), 4, num_workers=2, worker_init_fn=lambda worker: SEEDERS[whose](seed(worker)))
    list(loader), list(loader)
    assert f"{whose} global generator" in caplog.text and where in caplog.text and "worker_init_fn" in caplog.text


def test_one_that_seeds_them_well_is_not_reported_even_if_the_script_repeats_its_seed(forking):
    def start(_):
        np.random.seed(torch.initial_seed() % 2**32)

    loader = DataLoader(Samples(64), 4, num_workers=2, worker_init_fn=start, checks="raise")
    for seed in (1, 2, 2):
        seed_all(seed)
        assert len(list(loader)) == 16


@pytest.mark.wrong_data
def test_a_sampler_that_is_used_up(workers, caplog):
    class Spent:
        keys = iter(range(80))

        def __len__(self):
            return 80

        def __iter__(self):
            return self.keys

    loader = DataLoader(range(80), 8, sampler=Spent(), num_workers=workers)
    assert len(list(loader)) == 10 and not caplog.text
    assert not list(loader) and "0 batches, though len(loader) is 10" in caplog.text


def test_wrap_finds_a_loader_in_a_list():
    class Piped:
        def __init__(self):
            self.pipeline = [data.DataLoader(Samples(40, {7: fail}), 4, shuffle=True), print]

    original = Piped()
    wrapped = robustloader.wrap(original)
    assert len(list(wrapped.pipeline[0])) == 10 and len(wrapped.health.quarantine) == 1
    assert type(original.pipeline[0]) is data.DataLoader and wrapped.pipeline[1] is print
