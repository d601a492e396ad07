"""The harness passes the real loader, and fails broken ones."""

import dataclasses
import itertools
import os
import signal
import subprocess

import psutil
import pytest
import torch
from commands import Forked, assert_usage_error, command, start
from support import Rows, is_gone, wait_until

from robustloader import DataLoader
from robustloader._faults.records import Phase
from robustloader._tools.stress import harness, trial, workload
from robustloader._tools.stress.faulty import FaultInjector
from robustloader._tools.stress.killer import Killer
from robustloader._tools.stress.schedule import ROUNDS_IN_A_CYCLE, Fault, Kind, round_of_one
from robustloader._transport.status_page import PHASE

DATA = """
import os, pickle, random, tempfile, time, torch

class Files:
    def __len__(self):
        return 30

    def __getitem__(self, key):
        with open(f"files/{key}", "rb") as file:
            return torch.rand(pickle.load(file)), f"text {key}"

class Caching(Files):
    cache = {}

    def __getitem__(self, key):
        return self.cache.setdefault(key, random.random())

class Writing(Files):
    def __getitem__(self, key):
        with tempfile.TemporaryDirectory(dir="files"):
            time.sleep(0.003)
        return key

class Stream(torch.utils.data.IterableDataset):
    def __init__(self, draw=random.random):
        self.draw = draw

    def __iter__(self):
        return (self.draw() for _ in range(50))

by_the_clock = Stream(random.SystemRandom().random)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my_data.py").write_text(DATA)
    (tmp_path / "files").mkdir()
    for key in range(30):
        (tmp_path / "files" / str(key)).write_bytes(b"" if key == 4 else b"I%d\n." % (1 + key % 3))
    return tmp_path


@pytest.mark.slow
def test_a_whole_cycle_holds(monkeypatch, tmp_path):
    monkeypatch.setenv("ROBUSTLOADER_LOG_DIR", str(tmp_path / "logs"))
    done = command("stress", "--seed", 3, "--duration", 0, "--json")
    result = done.json
    assert (done.status, done.err, result["breaches"]) == (0, "", []) and not os.listdir(tmp_path)
    assert [row["fault"] for row in result["faults"]] == [kind.value for kind in Kind]
    assert all(result["faults"][1]["injected_in"].values()) and result["survived"] == result["injected"] > 35
    assert result["repeat"] == f"robustloader stress --seed 3 --rounds {ROUNDS_IN_A_CYCLE}"


@pytest.mark.slow
def test_a_users_files_are_left_as_they_were(folder):
    def snapshot():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}

    before = snapshot()
    done = command("stress", "my_data.py:Files", "--seed", 1, "--round", 2, cwd=folder)
    assert done.status == 0 and "Left out 1 sample" in done.out and snapshot() == before
    assert "Every promise held" in done.out and "stress my_data.py:Files --seed 1 --round 2" in done.out


@pytest.mark.slow
def test_no_process_is_killed_inside_the_users_code(folder):
    done = command("stress", "my_data.py:Writing", "--seed", 1, "--round", 1, cwd=folder)
    assert done.status == 0 and len(os.listdir(folder / "files")) == 30


@pytest.mark.slow
def test_streams_and_datasets_that_keep_state(folder):
    for name, number, note in (("Stream", 4, ""), ("Caching", 5, "not their content")):
        done = command("stress", f"my_data.py:{name}", "--seed", 1, "--round", number, cwd=folder)
        assert done.status == 0 and note in done.out, done.out + done.err
    assert_usage_error(command("stress", "my_data.py:by_the_clock", cwd=folder), "doesn't repeat itself")


def broken(mangle):
    return type("Broken", (DataLoader,), {"__iter__": lambda self: mangle(DataLoader.__iter__(self), self)})


def drops(batches, _):
    return (batch for index, batch in enumerate(batches) if index != 5)


def ends_short(batches, loader):
    return itertools.islice(batches, len(loader) - 1)


def repeats(batches, _):
    for index, batch in enumerate(batches):
        yield from [batch] * (1 + (index == 5))


def alters(batches, _):
    for index, batch in enumerate(batches):
        batch[1]["image"].view(torch.int32)[3, 2, 31, 31] ^= index == 5  # one bit
        yield batch


def alters_later(batches, _):
    for batch in batches:
        yield batch
        batch[1]["state"][0, 0] += 1


def draws(batches, _):
    yield from batches
    torch.rand(1)


def hangs(batches, _):
    yield next(batches)
    signal.pause()


def leaks_a_process(batches, _):
    subprocess.Popen(["sleep", "100"], start_new_session=True)
    return batches


def leaks_a_descriptor(batches, _):
    os.pipe()
    return batches


def is_silent(batches, _):
    batches._reporter.on_event = None
    return batches


@pytest.mark.parametrize(
    ("mangle", "promise", "words"),
    [
        (drops, 2, "batch 5 has samples"),
        (ends_short, 2, "it gave 25 batches, and torch 26"),
        (repeats, 2, "batch 6 has samples"),
        (alters, 2, "the content of batch 5"),
        (alters_later, 1, "changed after it was delivered"),
        (draws, 1, "generators"),
        (hangs, 4, "no batch and no error"),
        (leaks_a_process, 5, "still running: sleep"),
        (leaks_a_descriptor, 5, "descriptors stayed open"),
        (is_silent, 4, "was not logged"),
    ],
)
@pytest.mark.slow_cases
def test_a_broken_loader_is_caught(mangle, promise, words):
    impatient = dataclasses.replace(workload.builtin(), stuck_after=3 if mangle is hangs else 60)
    _, breaches = harness.play(round_of_one(0, Kind.SEGFAULT, False), impatient, broken(mangle))
    assert any(breach.promise == promise and words in breach.text for breach in breaches), breaches


def test_with_seeded_samples_a_good_one_that_changes_after_a_bad_one_is_caught():
    class Shifting(DataLoader):
        """As under torch's seeding, a bad sample moves the numbers of those that follow it."""

        def __iter__(self):
            for batch in super().__iter__():
                batch[3][-1] += bool(self.health.quarantine)
                yield batch

    plan = round_of_one(0, Kind.RAISES, False)._replace(seeding="sample")
    assert not harness.play(plan, workload.builtin(), DataLoader)[1]
    breaches = harness.play(plan, workload.builtin(), Shifting)[1]
    assert any(breach.promise == 3 and "the good samples" in breach.text for breach in breaches), breaches


@pytest.mark.usefixtures("forking")  # the injector counts in memory that only a fork shares
def test_kills_stop_short_of_the_loaders_limit_until_the_worker_makes_progress(tmp_path):
    kills = [Fault(Kind.KILL, 0, 0, 0, 0.0)] * 6
    injector = FaultInjector(kills, {}, workload.builtin(), str(tmp_path), 64)
    killer = Killer(injector, True, None)

    def load(key):
        wait_until(lambda: key < 4 or (tmp_path / "go").exists())
        return injector.after_loading(key, 0.0) and key

    with DataLoader(Rows(64, load), 4, num_workers=1, checks=None) as loader:
        batches, health = iter(loader), loader.health
        next(batches)
        for place, kill in enumerate(kills):
            if place == 5:
                (tmp_path / "go").touch()
                assert len(list(itertools.islice(batches, 3))) == 3
            wait_until(lambda: health.worker_pids and not is_gone(health.worker_pids[0]))
            killer.strike(place, kill, health)
        assert [bool(pid) for pid, _ in injector.victims] == [True] * 3 + [False] * 2 + [True]
        assert len(list(batches)) == 12


def test_a_worker_that_is_already_exiting_is_not_killed(tmp_path):
    kill = Fault(Kind.KILL, 0, 0, 0, 0.0)
    injector = FaultInjector([kill], {}, workload.builtin(), str(tmp_path), 8)
    with DataLoader(range(8), num_workers=1) as loader:
        batches = iter(loader)
        list(itertools.islice(batches, 8))
        (pid,) = loader.health.worker_pids
        (status_page,) = loader.health._loader_state.processes._state[1]
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        status_page.workers[0][PHASE] = Phase.LEFT  # as it writes in the instant before it exits
        Killer(injector, True, None).strike(0, kill, loader.health)
        assert not injector.victims[0, 0] and not is_gone(pid)
        wait_until(lambda: psutil.Process(pid).status() != psutil.STATUS_STOPPED)


def test_a_broken_promise_is_exit_status_1(monkeypatch):
    monkeypatch.setattr(harness, "DataLoader", broken(drops))
    done = command("stress", "--seed", 1, "--round", 0)
    assert done.status == 1 and "BROKEN: promise 1" in done.out and "--seed 1 --round 0" in done.out


@pytest.mark.parametrize(
    ("kind", "fate"),
    [
        # If torch is fetching a tensor's descriptor from the worker as it dies, the socket's error comes first.
        (Kind.SEGFAULT, ("raised RuntimeError", "raised Connection", "raised EOFError")),
        (Kind.HANG, "hung"),
        (Kind.ERROR, "raised ValueError after"),
    ],
)
@pytest.mark.slow_cases
def test_how_torch_fares(kind, fate):
    stuck_after = {Kind.HANG: 8, Kind.ERROR: 30}.get(kind, 100)  # torch takes 10 s to clean up after an error
    assert harness.fate_of_torch(0, kind, dataclasses.replace(workload.builtin(), stuck_after=stuck_after)).startswith(
        fate
    )


def test_compare_names_torchs_first_error_when_the_workers_death_is_seen_later(monkeypatch):
    class LosesItsSocket(torch.utils.data.DataLoader):
        def __iter__(self):
            if not clean_epochs:
                clean_epochs.append(self)
                return super().__iter__()
            iterators.append(super().__iter__())
            raise ConnectionResetError

    def send_result(self):
        worker = iterators[0]._workers[0].pid
        os.kill(worker, signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        send(self)

    clean_epochs, iterators, send = [], [], trial.Trial._send_result
    monkeypatch.setattr(trial.Trial, "_send_result", send_result)
    for module in (harness, trial):
        monkeypatch.setattr(module, "TorchLoader", LosesItsSocket)
    assert harness.fate_of_torch(0, Kind.ERROR, workload.builtin()).startswith("raised ConnectionResetError after 0")


def test_compare_has_a_line_for_every_fault(monkeypatch):
    monkeypatch.setattr(harness, "fate_of_torch", lambda seed, kind, workload: f"fate of {kind.name}")
    done = command("stress", "--round", 0, "--compare")
    assert done.status == 0 and all(f"fate of {kind.name}\n" in done.out for kind in Kind)


def test_ctrl_c_ends_it_with_what_it_has():
    running = start("stress", "--round", ROUNDS_IN_A_CYCLE + 1, "--json")
    family = wait_until(lambda: (found := psutil.Process(running.pid).children(recursive=True))[3:] and found)
    os.killpg(running.pid, signal.SIGINT)
    assert (running.finish().status, running.json["interrupted"], running.err) == (130, True, "")
    assert all(is_gone(process.pid) for process in family)


@pytest.mark.extras
@pytest.mark.slow
def test_the_example_passes_every_kind_of_round():
    done = Forked(lambda: __import__("stress").main(duration=0, compare=False)).finish()
    assert done.status == 0 and "Every promise held" in done.out, done.err
