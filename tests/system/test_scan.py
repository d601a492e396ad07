"""`robustloader scan`, and the command line's manners."""

import contextlib
import os
import pty
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import Forked, assert_usage_error, command, saved_in, start
from support import wait_until

import robustloader

DATA = """
import os, sys, time, torch
from support import *
print("noise on standard output")

def hang():
    open("hanging", "w").close()
    time.sleep(1000)

def mixed():
    odd = lambda: (0, torch.ones(2))
    faults = {2: fail, 30: fail, 5: give_none, 9: segfault, 12: hang, 20: odd, 25: lambda: (0, lambda: 0)}
    return Samples(40, faults)

class Marked(Samples):
    def __getitem__(self, key):
        return segfault() if os.path.exists(f"bad{key}") else super().__getitem__(key)

class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        for position in range(10**9):
            yield None if position == 7 else fail() if position == 50 else position

clean = Samples()
front = Samples(200, dict.fromkeys(range(60), fail))
hopeless = Samples(50, always=fail)
late = Samples(40, {1: fail, 39: hang})
ragged = [torch.ones(key % 5) for key in range(40)]
nans = [torch.tensor(0.0) / key for key in range(4)]
named = {"<b>\\x1b[2J": None, "fine": 1}
loader = TorchLoader([1, None, 3], collate_fn=list)
splits = clean, front

def fussy(samples):
    return {2: segfault, 3: fail}.get(samples[0][0], list)()

collating = TorchLoader(Samples(9, always=down_while(Path("down"))), collate_fn=fussy)

class Lookup:
    def __len__(self):
        return 9

    def __getitem__(self, key):
        return fail() if key == "b" else len(key)

class Noisy(Samples):
    noise = random.Random(0)

    def __getitem__(self, key):
        return fail() if key == 1 else self.noise.random()

whole_stream, split_stream = Generated(lambda: range(99)), Generated(lambda: own_share(range(99)))
unsplit, split = TorchLoader(whole_stream, 4, num_workers=2), TorchLoader(split_stream, 4, num_workers=2)
cloned, alone = TorchLoader(Noisy(), 4, num_workers=2), TorchLoader(Noisy(), 4)
unchecked = robustloader.DataLoader(whole_stream, num_workers=2, checks=None)

by_name = TorchLoader(Lookup(), 2, sampler=["a", "b", "c", "a"])
by_batch = TorchLoader(Lookup(), None, sampler=torch.utils.data.BatchSampler(range(9), 3, False))
"""


@pytest.fixture
def scan(tmp_path):
    (tmp_path / "my_data.py").write_text(DATA)
    return lambda name, *flags, run=command, **options: run(
        "scan", f"my_data.py:{name}", *flags, cwd=tmp_path, **options
    )


def found(done):
    return {each["key"]: each["reason"] for each in done.json["bad"]}


def test_every_kind_of_bad_sample_is_found_and_grouped(scan):
    done = scan("mixed", "--json", "--sample-timeout", 0.5)
    assert found(done) == {2: "error", 30: "error", 5: "none", 9: "crash", 12: "hang", 20: "collate", 25: "collate"}
    assert (done.status, done.json["scanned"], done.err) == (1, 40, "noise on standard output\n")
    first, *others = done.json["causes"]
    assert first["keys"] == [2, 30] and "in fail" in first["traceback"] and len(others) == 5
    assert "[1] is (2,); the others are (3,)" in done.out


def test_the_text_and_the_exit_status(scan, tmp_path):
    clean, named = command("scan", "my_data:clean", cwd=tmp_path), scan("named")
    assert clean.status == 0 and clean.out.startswith("Scanned 40 samples of Samples") and "none bad" in clean.out
    assert named.status == 1 and "1 sample (none): the sample is None\n  '<b>\\x1b[2J'\n" in named.out
    assert "vary in shape" in scan("ragged").out and scan("ragged").status == scan("loader").status == 0
    assert found(scan("nans", "--json", "--validate", "robustloader:all_finite")) == {0: "invalid"}


def test_bad_samples_at_the_front_are_listed_and_all_bad_is_not_saved(scan, tmp_path):
    assert set(found(scan("front", "--json", "--retries", 0))) == set(range(60))
    done = scan("hopeless", "--json", "--retries", 0, "--log-dir", "logs")
    assert len(found(done)) == 50 and "no sample loaded" in done.json["error"]["error"]
    assert not saved_in(tmp_path / "logs")


def test_a_loader_is_checked_for_wrong_data_as_it_would_run(scan):
    done = scan("unsplit")
    assert (done.status, done.err) == (1, "noise on standard output\n")
    assert done.out.startswith("Failed the check duplicate_stream: 2 workers") and "failed 1 check" in done.out
    done = scan("cloned", "--json", "--workers", 1)
    assert [each["check"] for each in done.json["findings"]] == ["cloned_generator"] and found(done) == {1: "error"}
    for name in ("split", "whole_stream", "unchecked", "alone", "Noisy"):
        assert scan(name, "--json", "--workers", 2).json["findings"] == [], name


def test_a_stream_is_scanned_up_to_a_limit(scan):
    done = scan("Endless", "--json", "--limit", 30)
    assert (done.status, done.json["scanned"], done.json["reached_limit"]) == (1, 30, True)
    assert [each["key"] for each in done.json["bad"]] == [[0, 7]]
    assert "StreamBroken" in scan("Endless", "--json").json["error"]["error"]


def test_ctrl_c_keeps_the_findings_and_a_terminal_shows_progress(scan, tmp_path):
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=terminal, check=True)
    running = scan("late", "--json", "--workers", 1, "--log-dir", "logs", run=start, stderr=terminal)
    os.close(terminal)
    wait_until(lambda: (tmp_path / "hanging").exists() and saved_in(tmp_path / "logs"))
    os.killpg(running.pid, signal.SIGINT)
    done, shown = running.finish(), b""
    with contextlib.suppress(OSError), open(screen, "rb", 0) as file:
        while chunk := file.read(4096):
            shown += chunk
    assert (done.status, done.json["interrupted"], found(done)) == (130, True, {1: "error"})
    assert b"/40 [" in shown and b"Traceback" not in shown


def test_training_starts_from_a_scan_and_a_new_scan_releases(scan, tmp_path):
    def train():
        sys.path.insert(0, ".")
        loader = robustloader.DataLoader(__import__("my_data").Marked(), 4, log_dir="logs")
        return len(loader.health.quarantine) if len(list(loader)) == 10 else 99

    (tmp_path / "bad3").touch(), (tmp_path / "bad33").touch()
    assert "A run with this log folder starts from it" in scan("Marked", "--log-dir", "logs").out
    assert Forked(train, cwd=tmp_path).finish().status == 2
    (tmp_path / "bad3").unlink()
    assert found(scan("Marked", "--json", "--log-dir", "logs")) == saved_in(tmp_path / "logs") == {33: "crash"}


def test_one_key_is_loaded_in_the_foreground(scan):
    good, raising, crashing = (scan("mixed", "--key", key) for key in (0, 2, 9))
    assert good.status == 0 and "[1] is (3,)" in good.out
    assert raising.status == 1 and "in fail" in raising.err
    assert crashing.status == -signal.SIGSEGV and "in segfault" in crashing.err
    assert [scan(*case).status for case in (("named", "--key", "fine"), ("Endless", "--key", "(0, 7)"))] == [0, 1]
    assert "none with the key 40" in scan("clean", "--key", 40).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        (["fly"], "invalid choice"),
        (["scan", "data"], "module:name"),
        (["scan", "gone.py:x"], "no file 'gone.py'"),
        (["scan", "gone:x"], "No module named 'gone'"),
        (["scan", "os:gone"], "has no 'gone'"),
        (["scan", "os:getpid"], "not a dataset"),
        (["scan", "os:chdir"], "calling os:chdir raised TypeError"),
        (["scan", "os:x", "--limit", "0"], "1 or more"),
        (["run"], "needs a script"),
        (["run", "gone\n.py"], "no script or command"),
        (["run", "--max-bad", "lots", "x.py"], "--max-bad: must be a count"),
        (["run", "--fast", "x.py"], "unrecognized arguments: --fast"),
        (["report", "gone"], "No such file"),
        (["report", "."], "has no event log"),
        (["stress", "--duration", "nan"], "0 or more"),
    ],
)
def test_a_usage_error_is_one_line(arguments, words, tmp_path):
    assert_usage_error(command(*arguments, cwd=tmp_path), words)


@pytest.mark.parametrize("name", [[], ["run"], ["scan"], ["report"], ["stress"]])
def test_help_imports_nothing_heavy(name):
    line = [sys.executable, "-X", "importtime", "-m", "robustloader", *name, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=Path(robustloader.__file__).parents[1])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "usage: robustloader" in done.stdout and "argparse" in imported
    assert not imported & {"torch", "numpy", "matplotlib"}


def test_a_scan_releases_only_what_it_has_seen_load(scan, tmp_path):
    assert found(scan("collating", "--json", "--log-dir", "logs")) == {2: "crash", 3: "invalid"}
    (tmp_path / "down").touch()
    assert "no sample loaded" in scan("collating", "--log-dir", "logs", "--retries", 0).out
    assert saved_in(tmp_path / "logs") == {2: "crash", 3: "invalid"}


def test_keys_come_from_the_sampler_if_they_are_not_indices(scan):
    assert found(scan("by_name", "--json")) == {"b": "error"}
    assert scan("by_batch", "--json").json["scanned"] == 3 and scan("by_batch").status == 0
    assert "several datasets" in scan("splits").err


def test_accepted_findings_are_not_loaded_warned_of_or_counted(tmp_path, workers, caplog):
    (tmp_path / "marked.py").write_text(
        "import os\n"
        "class Data:\n"
        "    robustloader_id = 'v1'\n"
        "    def __len__(self): return 40\n"
        "    def __getitem__(self, key):\n"
        f"        open({str(tmp_path / 'loaded')!r} + str(key), 'w').close()\n"
        "        return 1 / 0 if key < 12 or key == 30 else key\n"
    )
    arguments = ["scan", "marked.py:Data", "--retries", 0, "--json"]
    assert_usage_error(command(*arguments, "--accept", cwd=tmp_path), "needs --log-dir")
    assert command(*arguments, "--log-dir", "logs", "--accept", cwd=tmp_path).json["accepted"]
    assert len(command(*arguments, "--log-dir", "logs", cwd=tmp_path).json["bad"]) == 13  # and the marks stay
    for path in tmp_path.glob("loaded*"):
        path.unlink()
    dataset = runpy.run_path(str(tmp_path / "marked.py"))["Data"]()
    context = "fork" if workers else None
    options = {"num_workers": workers, "multiprocessing_context": context, "log_dir": tmp_path / "logs"}
    loader = robustloader.DataLoader(dataset, 4, max_bad=0, **options)
    for _ in range(2):
        delivered = [key for batch in loader for key in batch.tolist()]
        assert len(delivered) == 40 and set(delivered) == set(range(12, 40)) - {30}
    assert {int(path.name[6:]) for path in tmp_path.glob("loaded*")} == set(delivered)
    assert loader.health.substituted(7) == [2] and not caplog.text


@pytest.mark.extras
@pytest.mark.slow
def test_what_a_decoder_prints_is_listed_under_its_sample(tmp_path):
    pytest.importorskip("cv2")
    (tmp_path / "photos.py").write_text("""
import functools, os, sys, cv2, numpy as np

FOLDER = os.path.dirname(__file__)
for number in range(2):
    jpeg = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))[1].tobytes()
    with open(f"{FOLDER}/{number}.jpg", "wb") as file:
        file.write(jpeg[: len(jpeg) // (1 + number)])

greet = functools.lru_cache(lambda pid: print("hello", file=sys.stderr))

class Photos:
    def __len__(self):
        return 4200

    def __getitem__(self, key):
        greet(os.getpid())
        if key == 100:
            os.write(2, b"a bad sample's words")
            raise ValueError("corrupt")
        return cv2.imread(f"{FOLDER}/{int(key in (7, 3001))}.jpg")
""")
    done = command("scan", f"{tmp_path}/photos.py:Photos", "--json")
    assert [(sorted(each["keys"]), "JPEG" in each["text"]) for each in done.json["printed"]] == [([7, 3001], True)]
    assert [each["key"] for each in done.json["bad"]] == [100] and "hello" in done.err
    assert "2 samples loaded, but printed: " in command("scan", f"{tmp_path}/photos.py:Photos", "--limit", 3100).out
