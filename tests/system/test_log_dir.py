"""What a loader writes to its log folder, and what a later one takes from it."""

import dataclasses
import json
import logging
import os
import pickle
import resource
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import Forked, events_in, saved_in
from old_files import VERSION_1
from support import Samples, TorchLoader, assert_same, clean_run, fail, keys_of, reasons, robust, segfault
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from robustloader import DataLoader, StatefulDataLoader, guarded, patch
from robustloader._observe import dataset_identity, event_file, quarantine_store
from robustloader._observe.dataset_identity import DatasetIdentity


class Files:
    """A file says what its sample does."""

    def __init__(self, folder, **contents):
        folder.mkdir(exist_ok=True)
        self.paths = [folder / f"{key}é.txt" for key in range(12)]
        for key, path in enumerate(self.paths):
            if not path.exists():
                path.write_text(contents.get(f"at{key}", "good"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, key):
        {"good": lambda: None, "boom": segfault, "fail": fail}[self.paths[key].read_text()]()
        return key, 0


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "lögs"


@pytest.fixture
def epoch(logs):
    def run(dataset, **options):
        loader = DataLoader(dataset, **{"batch_size": 4, "num_workers": 1, "on_error": "skip", **options}, log_dir=logs)
        loader.keys = [key for keys in keys_of(loader) for key in keys]
        return loader

    return run


def test_the_log_has_every_event_and_changes_no_batch(logs, workers):
    heard = []
    options = {"batch_size": 4, "num_workers": workers, "shuffle": True}
    assert_same(list(robust(Samples(), log_dir=logs, **options)), clean_run(Samples(), **options))
    assert [event["kind"] for event in events_in(logs)] == ["begin", "vitals", "diagnosis", "end"]
    loader = robust(Samples(40, {3: fail}), log_dir=logs, on_event=heard.append, **options)
    list(loader), list(loader)
    written = [event for event in events_in(logs) if event["kind"] not in ("begin", "vitals", "diagnosis", "end")]
    assert [event.kind for event in heard] == ["quarantine", "summary", "substitute", "summary"]
    assert sorted((each["kind"], each.get("key"), each["message"]) for each in written) == sorted(
        (each.kind, each.key, each.message) for each in heard
    )
    assert written[0]["version"] == 1 and "this sample is broken" in written[0]["details"]["traceback"]


def test_where_the_folder_comes_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    list(DataLoader(Samples(4, {1: fail})))
    assert not os.listdir()
    monkeypatch.setenv("ROBUSTLOADER_LOG_DIR", "env")
    loaders = [DataLoader(Samples(4)), DataLoader(Samples(4), log_dir="own/nested")]
    with patch(log_dir="patched"):
        os.mkdir("elsewhere"), monkeypatch.chdir("elsewhere")
        for loader in (*loaders, TorchLoader(Samples(4))):
            list(loader)
    assert {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("*.jsonl")} == {
        *("env", "own/nested", "patched")
    }
    assert len(list(pickle.loads(pickle.dumps(loaders[0])))) == 4


def test_vitals_come_during_a_long_wait(logs):
    def until_two_vitals():
        while sum(event["kind"] == "vitals" for event in events_in(logs)) < 2:
            threading.Event().wait(0.05)

    def grow(_):
        Samples.ballast = np.ones(64 << 20, np.uint8)

    dataset = Samples(2, {1: until_two_vitals})
    options = {"worker_init_fn": grow, "multiprocessing_context": "fork"}
    list(DataLoader(dataset, num_workers=1, memory_budget="1G", log_dir=logs, **options))
    vitals = [event["details"] for event in events_in(logs) if event["kind"] == "vitals"][1]
    assert vitals["wait_seconds"] == pytest.approx(vitals["seconds"], abs=0.05) and vitals["seconds"] >= 1
    assert 64 << 20 <= vitals["worker_memory"][0] < 128 << 20 and vitals["memory_budget"] == 1 << 30
    assert 0 < vitals["memory_room"] < vitals["memory_limit"]


def test_a_forked_trainer_has_files_of_its_own(logs):
    loader = DataLoader(Samples(4), log_dir=logs)
    batches = iter(loader)
    assert Forked(lambda: len(list(batches)) + len(list(loader))).finish().status == 8
    writers = [
        {line.split('"process": ')[1][:60].split(",")[0] for line in path.read_text().splitlines()}
        for path in logs.iterdir()
    ]
    assert list(map(len, writers)) == [1, 1] and writers[0] != writers[1]


def test_the_log_is_bounded_and_routine_pushes_out_no_incident(logs, monkeypatch):
    monkeypatch.setattr(event_file, "PART_BYTES", 4000)
    for _ in range(100):  # a new loader for each epoch, as some programs make
        list(DataLoader(Samples(2, {1: fail}), 2, shuffle=True, retries=0, log_dir=logs))
    sizes = [path.stat().st_size for path in logs.glob("*.jsonl")]
    assert len(sizes) == 2 * (1 + event_file.LATEST_PARTS) and max(sizes) <= 4000
    kinds = [event["kind"] for event in events_in(logs)]
    assert kinds[:2] == ["begin", "quarantine"] and "end" in kinds[-2:]


@pytest.mark.parametrize("obstacle", ["a file", "a full disk"])
def test_a_folder_that_cannot_be_written_warns_once(logs, obstacle):
    def train():
        warnings = []
        logging.getLogger("robustloader").addFilter(lambda record: warnings.append(record.getMessage()))
        logs.touch() if obstacle == "a file" else resource.setrlimit(resource.RLIMIT_FSIZE, (700, -1))
        for _ in range(3):
            assert len(list(DataLoader(Samples(8, {1: fail, 5: fail}), 4, retries=0, log_dir=logs))) == 2
        assert sum("can't write to the log folder" in text for text in warnings) == 1
        logs.unlink() if obstacle == "a file" else resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        list(DataLoader(Samples(8, {2: fail}), 4, retries=0, log_dir=logs))

    done = Forked(train).finish()
    assert done.status == 0, done.err
    assert 2 in [event.get("key") for event in events_in(logs)] and saved_in(logs) == {2: "error"}
    assert not list(logs.glob(".draft*"))


def test_a_restarted_job_with_no_workers_avoids_what_crashed(tmp_path, logs, epoch, caplog):
    first = epoch(Files(tmp_path / "data", at0="boom", at5="fail"))
    assert saved_in(logs) == {0: "crash", 5: "error"}
    caplog.clear()
    again = epoch(Files(tmp_path / "data"), num_workers=0)
    assert (again.keys, reasons(again)) == (first.keys, reasons(first))
    assert "lists 2 bad samples" in caplog.text and "won't be loaded" in caplog.text
    assert "string_at" in next(record.traceback for record in again.health.quarantine if record.key == 0)


class Flagged:
    """Its repair changes nothing that a stamp covers."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 8

    def __getitem__(self, key):
        return segfault() if (self.folder / f"bad{key}").exists() else (key, 0)


def test_workers_try_what_crashed_again_in_each_run_and_epoch(tmp_path, logs, epoch, caplog):
    (tmp_path / "bad2").touch(), (tmp_path / "bad5").touch()
    epoch(Flagged(tmp_path))
    (tmp_path / "bad2").unlink()
    assert reasons(epoch(Flagged(tmp_path), num_workers=0)) == saved_in(logs) == {2: "crash", 5: "crash"}
    caplog.clear()
    again = epoch(Flagged(tmp_path))
    assert again.keys == [0, 1, 2, 3, 4, 6, 7] and reasons(again) == saved_in(logs) == {5: "crash"}
    assert "tried once in each epoch" in caplog.text and "won't be loaded" not in caplog.text
    (tmp_path / "bad5").unlink()
    assert keys_of(again) == [[0, 1, 2, 3], [4, 5, 6, 7]] and reasons(again) == saved_in(logs) == {}


def test_it_is_saved_by_the_time_the_batch_is_delivered(tmp_path, logs):
    def train():
        batches = iter(DataLoader(Files(tmp_path / "data", at1="boom", at5="fail"), 4, num_workers=1, log_dir=logs))
        next(batches), next(batches)
        os.kill(os.getpid(), signal.SIGKILL)

    assert Forked(train).finish().status == -signal.SIGKILL
    assert saved_in(logs) == {1: "crash", 5: "error"}


def test_it_holds_only_for_the_dataset_that_it_came_from(tmp_path, logs, epoch):
    train = Files(tmp_path / "train", at3="boom")
    epoch(train)
    assert epoch(Files(tmp_path / "valid")).keys == list(range(12))
    train.paths.reverse()
    assert 3 in epoch(train).keys
    train.paths = train.paths[::-1][1:]
    assert 3 in epoch(train).keys
    whole = Files(tmp_path / "train")
    split = epoch(Subset(Subset(whole, torch.arange(2, 9)), [4, 1, 0]), num_workers=0)
    assert (split.keys, reasons(split)) == ([6, 2], {1: "crash"})
    assert epoch(Subset(whole, [7, 8, 9, 10])).keys == [7, 8, 9, 10]


def cropped(size, faults=(), length=40):
    dataset = Samples(length, dict.fromkeys(faults, fail))
    dataset.crop = size
    return dataset


def test_a_file_that_is_passed_over_is_named_once_and_its_lines_can_be_moved(logs, epoch, caplog):
    assert Forked(lambda: epoch(cropped(64, [3]), num_workers=0) and 0).finish().status == 0
    (path,) = logs.glob("quarantine-*")
    epoch(cropped(224, length=41), num_workers=0), epoch(Wrapper(cropped(224)), num_workers=0)
    assert not caplog.text
    train, _ = epoch(cropped(224), num_workers=0), epoch(cropped(256), num_workers=0)
    list(train)
    (warning,) = caplog.messages
    own_name = DatasetIdentity(cropped(224)).header.file_name
    assert str(path) in warning and own_name in warning and "robustloader_id" in warning
    (logs / own_name).write_text(path.read_text().splitlines()[-1])
    batches = iter(train)
    assert reasons(train) == {3: "error"} and len(list(batches)) == 10


def test_a_file_that_is_empty_or_in_use_is_not_named(logs, epoch, caplog):
    def find_and_release():
        epoch(cropped(64, [3]), num_workers=0).health.quarantine.release(3)

    assert Forked(find_and_release).finish().status == 0
    (logs / "quarantine-Samples-0.txt").mkdir(), (logs / "quarantine-Samples-1.txt").write_bytes(b"\xff{")
    train = epoch(cropped(224, [5]), num_workers=0)
    epoch(cropped(256), num_workers=0), list(train)
    assert len(list(logs.glob("quarantine-*"))) == 4 and "not using" not in caplog.text


class Photos:
    robustloader_id = "1"

    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 3000

    def __getitem__(self, key):
        if key == 2999 and key in self.bad:
            raise EOFError("another cause")
        if key in self.bad:
            raise ValueError(f"photo {key} is cut short")
        return key, 0


@pytest.mark.slow
def test_many_bad_samples_are_saved_with_few_tracebacks_and_heal(logs, epoch):
    bad, options = range(1, 3000, 2), {"batch_size": 100, "num_workers": 0, "retries": 0, "max_bad": None}
    for _ in range(2):
        records = list(epoch(Photos(bad), **options).health.quarantine)
        assert [record.key for record in records] == list(bad)
        assert all("__getitem__" in each.traceback and each.traceback.endswith(f"{each.error}\n") for each in records)
        (path,) = logs.glob("quarantine-*")
        lines = list(map(json.loads, path.read_text().splitlines()[2:]))
        assert [(line["key"], line["error"]) for line in lines] == [(each.key, each.error) for each in records]
        assert [line["key"] for line in lines if "traceback" in line] == [*bad[:1000], 2999]
    assert len(epoch(Photos([7]), **options).keys) == 2999 and saved_in(logs) == {7: "error"}


def test_a_long_backlog_is_saved_however_slow_saving_is(logs, monkeypatch):
    monkeypatch.setattr(quarantine_store, "_TIME_SHARE", 1e-9)
    monkeypatch.setattr(quarantine_store, "_LONGEST_BACKLOG", 100)
    loader = DataLoader(Photos(range(1, 3000, 2)), 20, sampler=range(600), retries=0, max_bad=None, log_dir=logs)
    assert 10 < max(len(loader.health.quarantine) - len(saved_in(logs)) for _ in loader) < 100


def test_a_repaired_file_is_loaded_again(tmp_path, logs, epoch, workers):
    dataset = Files(tmp_path / "data", at3="boom", at4="boom")
    epoch(dataset)
    dataset.paths[3].write_text("good")  # of the same size
    assert reasons(epoch(dataset, num_workers=workers)) == saved_in(logs) == {4: "crash"}


def test_releases_and_edits_are_kept(tmp_path, logs, epoch, caplog):
    dataset = Files(tmp_path / "data", at1="boom", at2="boom", at3="fail")
    first = epoch(dataset)
    (path,) = logs.glob("quarantine-*")
    kept = [line for line in path.read_text().splitlines() if not line.startswith('{"key": 2')]
    path.write_text("\n".join([*kept, "# mine", "not json", '{"key": 9, "reason": "hang"}']))
    first.health.quarantine.release(1)
    assert saved_in(logs) == {3: "error", 9: "hang"} and "# mine\nnot json\n" in path.read_text()
    again = DataLoader(dataset, sampler=[8, 9, 10], log_dir=logs, on_error="skip")
    assert keys_of(again) == [[8], [10]] and f"{path}:5: the line is not JSON" in caplog.text
    released_early = DataLoader(dataset, sampler=[9], log_dir=logs)
    released_early.health.quarantine.release(9)
    assert keys_of(released_early) == [[9]] and saved_in(logs) == {3: "error"}


@pytest.mark.parametrize("key", [7, -7, 2**70, "é", 'a", "reason', [7, "a"], {"path": "a"}, None], ids=repr)
def test_a_release_removes_every_spelling_of_its_line_and_nothing_else(key, logs):
    running = DataLoader(ByAnyKey(), sampler=["good", "bad"], on_error="skip", log_dir=logs)
    list(running)
    (path,) = logs.glob("quarantine-*")
    line, key_as_given = {"key": key, "reason": "hang"}, Path("a") if isinstance(key, dict) else key
    spellings = [json.dumps(line), json.dumps(line, separators=",:"), json.dumps(dict(reversed(line.items())))]
    others = [json.dumps(line)[:-1], json.dumps({**line, "reason": "boredom"}), f"# {json.dumps(line)}", '{"key": [[']
    kept = [*path.read_text().splitlines(), *others, '{"key": 77, "reason": "hang"}', '{"key": "7", "reason": "hang"}']
    for has_read_them in (False, True):
        path.write_text("\n".join([*kept, *spellings[::-1]]))
        path.chmod(0o600)
        if has_read_them:
            iter(running)
        running.health.quarantine.release(key_as_given)
        assert path.read_text().splitlines() == kept and path.stat().st_mode & 0o777 == 0o600


def test_a_running_job_picks_up_added_and_changed_lines(logs, epoch):
    loader = epoch(Samples(8, {1: fail, 2: fail}), num_workers=0)
    (path,) = logs.glob("quarantine-*")
    edited = path.read_text().replace('"key": 2,', '"key": 2, "accepted": true,')
    path.write_text(edited + '{"key": 5, "reason": "hang"}')
    assert keys_of(loader) == [[0, 3], [4, 6, 7]] and "Bad: key 1 (" in str(loader.health)
    assert "key 2" not in str(loader.health) and saved_in(logs) == {1: "error", 2: "error", 5: "hang"}


class ByNumberOrName:
    robustloader_id = "1"

    def __getitem__(self, key):
        return fail() if int(key) in (1, 2) else (int(key), 0)


NUMBERS, NAMES = list(range(12)), list(map(str, range(12)))


@pytest.mark.parametrize("in_subset", [False, True])
@pytest.mark.parametrize(
    ("keys", "line"),
    [
        (NUMBERS, '{"key": "7", "reason": "crash"}\n'),
        (NUMBERS, '{"key": "7", "reason": "crash", "error": "copied from another line"}\n'),
        (NUMBERS, '{"key": [7], "reason": "crash"}\n'),
        (NAMES, '{"key": 7, "reason": "crash"}\n'),
        (NUMBERS, '{"key": 7, "reason": "crash}'),
    ],
    ids=["text", "copied", "list", "number", "unfinished"],
)
@pytest.mark.slow_cases
def test_an_edited_line_that_cannot_be_honoured_is_named_and_kept(keys, line, in_subset, logs, epoch, caplog):
    def run(part):
        dataset, sampler = (Subset(ByNumberOrName(), part), None) if in_subset else (ByNumberOrName(), part)
        return epoch(dataset, sampler=sampler, num_workers=0)

    run(keys[:2]), run(keys[:2])
    (path,) = logs.glob("quarantine-*")
    assert ".txt:" not in caplog.text
    path.write_text(path.read_text() + line)
    list(run(keys))
    assert f"{path}:4: " in caplog.text and f"{path}:3: " not in caplog.text
    assert caplog.text.count("can't match") <= 1
    assert line.strip() in path.read_text().splitlines() and "broken" in path.read_text().splitlines()[-1]


def test_a_line_whose_key_guarded_cannot_have_is_named(tmp_path, logs, epoch, caplog):
    dataset = Shards(Files(tmp_path / "data", at6="fail"))
    epoch(dataset)
    (path,) = logs.glob("quarantine-*")
    path.write_text(path.read_text() + '{"key": "7", "reason": "crash"}\n')
    epoch(dataset)
    assert f"{path}:4: " in caplog.text and f"{path}:3: " not in caplog.text


@pytest.mark.parametrize("later", [{}, {30: fail}], ids=["no news", "news"])
def test_a_folder_deleted_in_mid_run_gets_the_whole_quarantine_again(later, logs):
    dataset = Samples(40, {1: fail, 2: fail, 20: fail, **later})
    options = {"on_error": "skip", "retries": 0, "log_dir": logs}
    list(DataLoader(dataset, sampler=[0, 20], **options))
    loaders = [DataLoader(dataset, sampler=[0, key, 3, 4, 30], **options) for key in (1, 2)]  # as two ranks
    epochs = list(map(iter, loaders))
    for batches in epochs * 2:
        next(batches)
    shutil.rmtree(logs)
    for batches in epochs:
        list(batches)
    assert set(saved_in(logs)) == {1, 2, 20, *later}
    shutil.rmtree(logs)
    for loader in loaders:
        list(loader)
    assert set(saved_in(logs)) == {1, 2, 20, *later}


def test_a_quarantine_file_deleted_by_itself_stays_deleted(logs):
    loader = DataLoader(Samples(8, {1: fail}), 4, retries=0, log_dir=logs)
    batches = iter(loader)
    next(batches)
    next(logs.glob("quarantine-*")).unlink()
    list(batches), list(loader)
    assert not saved_in(logs)


def test_a_newer_file_is_neither_used_nor_changed(tmp_path, logs, epoch, caplog):
    dataset = Files(tmp_path / "data", at1="fail")
    epoch(dataset)
    (path,) = logs.glob("quarantine-*")
    path.write_text(newer := path.read_text().replace('"version": 1', '"version": 2') + '{"key": 2, "reason": "hang"}')
    assert reasons(epoch(dataset)) == {1: "error"} and path.read_text() == newer
    assert caplog.text.count("format version 2") == 1


@dataclasses.dataclass(frozen=True)
class Opaque:
    number: int


class ByAnyKey:
    def __getitem__(self, key):
        return (0, 0) if isinstance(key, str) and key == "good" else None


def test_only_keys_that_come_back_the_same_are_saved(logs, epoch):
    stored = [np.int64(1), "1", 2.5, (3, "a\x1b"), {"at": [4]}, Path("a/é"), b"\xff", "\udcff", torch.tensor([5, 6])]
    keys = ["good", *stored, Opaque(1), Opaque(2), frozenset([1]), "\ud83d" + "\ude00", "x" * 20_000]
    epoch(ByAnyKey(), sampler=keys, num_workers=0, max_bad=None)
    assert len(saved_in(logs)) == len(stored)
    assert sum("are not saved" in event["message"] for event in events_in(logs)) == 1
    quarantine = epoch(ByAnyKey(), sampler=["good"], num_workers=0).health.quarantine
    assert len(quarantine) == len(stored) and all(map(quarantine.release, stored)) and not saved_in(logs)


class Shards(IterableDataset):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        yield from guarded(self.files.__getitem__, range(12))
        yield None


def test_a_stream_saves_the_keys_of_guarded_and_no_position(tmp_path, logs, epoch):
    dataset = Shards(Files(tmp_path / "data", at6="boom"))
    first, again = epoch(dataset), epoch(dataset)
    assert saved_in(logs) == {6: "crash"}
    assert (first.health.restarts, again.health.restarts, again.keys) == (4, 1, first.keys)


def test_ranks_that_save_at_once_lose_nothing(logs):
    def train(rank):
        dataset = Samples(400, dict.fromkeys(range(200, 400), fail))
        list(DataLoader(dataset, sampler=range(rank, 400, 4), retries=0, max_bad=None, log_dir=logs))

    ranks = [Forked(lambda rank=rank: train(rank)) for rank in range(4)]
    assert [each.finish().status for each in ranks] == [0] * 4
    assert set(saved_in(logs)) == set(range(200, 400))


MAKE = """
import logging, multiprocessing, random, sys, threading, numpy, torch
from robustloader._observe.dataset_identity import DatasetIdentity

class Data:
    def __init__(self):
        self.names, self.root, self.rows = {"a", "b", "c", "d"}, "train", torch.arange(1e6).view(-1, 4)
        self.rng, self.lock, self.epoch = numpy.random.default_rng(), threading.Lock(), random.randrange(1000)
        self.more = [random.Random(), multiprocessing.Value("i", self.epoch), logging.root, lambda: 0, object(), self]
"""


def test_a_dataset_is_known_in_another_process_and_told_from_a_changed_one(program):
    other = program(MAKE + "print(DatasetIdentity(Data()).header.id)", env={"PYTHONHASHSEED": "random"})
    exec(MAKE, made := {"__name__": "as_scan_imports_it"})

    def id_with(**changes):
        dataset = made["Data"]()
        vars(dataset).update(changes)
        return DatasetIdentity(dataset).header.id

    assert id_with() == other.succeed().strip()
    variants = [{}, {"names": {"a", "b", "c", "e"}}, {"root": "valid"}, {"rows": -torch.arange(1e6).view(-1, 4)}]
    assert len({id_with(**each) for each in variants}) == len(variants)
    assert id_with(root="a", robustloader_id="v1") == id_with(root="b", robustloader_id="v1") != id_with()


def test_a_quarantine_of_version_1_still_finds_its_dataset(logs):
    class Clips:
        def __len__(self):
            return 400

        def __getitem__(self, key):
            return key, 0

    shutil.copytree(VERSION_1, logs)
    assert keys_of(DataLoader(Clips(), sampler=[20, 21, 60, 250], on_error="skip", log_dir=logs)) == [[20], [60]]
    assert saved_in(logs) == {21: "crash", 101: "error", 250: "hang", 333: "error"}
    # Any change to these would make users' files pass for another dataset's.
    dataset = Clips()
    dataset.rows = [(f"{key}.jpg", key / 4, {"mask": None}) for key in range(400)]
    dataset.more = {"root": Path("nowhere"), "ids": np.arange(1000), "tags": {"a", "b"}, "mean": torch.ones(2, 3)}
    source = DatasetIdentity(dataset)
    assert (source.header.id, source.stamps([7])) == ("b89a23201e19", ["a90d1ff6646c"])


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, key):
        return self.inner[key]


def test_a_repair_is_seen_through_wrappers_and_overrules_a_checkpoint(tmp_path, logs, epoch):
    files = Files(tmp_path / "data", at3="boom", at4="boom", at5="boom")
    dataset = Wrapper(ConcatDataset([Samples(2), Subset(files, range(1, 12))]))
    first = StatefulDataLoader(dataset, 1, num_workers=1, collate_fn=len, log_dir=logs)
    list(first)
    assert saved_in(logs) == {4: "crash", 5: "crash", 6: "crash"}
    files.paths[3].write_text("good")
    (path,) = logs.glob("quarantine-*")
    path.write_text("".join(line for line in path.read_text().splitlines(True) if not line.startswith('{"key": 5')))
    resumed = StatefulDataLoader(dataset, 1, collate_fn=len, log_dir=logs)
    resumed.load_state_dict(first.state_dict())
    iter(resumed)
    assert reasons(resumed) == {6: "crash"}


def test_a_dataset_that_is_changed_in_place_gets_another_file(tmp_path, logs, epoch):
    dataset = Files(tmp_path / "first")
    loader = epoch(dataset)
    dataset.paths = Files(tmp_path / "second", at3="boom").paths
    list(loader)
    (path,) = logs.glob("quarantine-*")
    assert (
        DatasetIdentity(dataset).header.id in path.name != DatasetIdentity(Files(tmp_path / "first")).header.file_name
    )


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_mapped_file_is_told_apart_and_never_read(tmp_path, logs, as_tensor):
    def train():
        np.arange(8192).tofile(path := tmp_path / "labels")
        labels = np.memmap(path, int, "r+")
        labels = torch.from_numpy(labels) if as_tensor else labels
        identities = {DatasetIdentity(Wrapper(part)).header.id for part in (labels[:4096], labels[4096:], labels[::2])}
        os.truncate(path, 4096)
        assert len({*identities, DatasetIdentity(Wrapper(labels[:4096])).header.id}) == 4
        options = {"sampler": [1, 8000, 2], "collate_fn": lambda rows: list(map(int, rows)), "on_error": "skip"}
        options.update(num_workers=1, multiprocessing_context="fork", log_dir=logs)
        assert list(DataLoader(Wrapper(labels), **options)) == [[1], [2]]

    assert Forked(train).finish().status == 0 and saved_in(logs) == {8000: "crash"}


def test_functions_are_told_apart_by_the_data_behind_them():
    splits = {"train": Wrapper(["a"]), "valid": Wrapper(["b"])}
    functions = [each.__getitem__ for each in splits.values()]
    functions += [eval(f"lambda key: {name}[key]", splits) for name in ("train", "valid")]
    assert len({DatasetIdentity(Samples(always=function)).header.id for function in functions}) == 4


def test_storage_that_hangs_does_not_hang_the_trainer(tmp_path, monkeypatch):
    source, mounted = DatasetIdentity(Files(tmp_path)), threading.Event()
    monkeypatch.setattr(dataset_identity, "state_of_file", lambda path: mounted.wait())
    monkeypatch.setattr(dataset_identity, "_TIME_TO_STAT", 0.01)
    assert source.stamps([1, 2]) == [None, None]
    mounted.set()
