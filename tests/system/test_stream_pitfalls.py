"""Streams, as people write them, whose recovery could repeat, lose or change data."""

import glob
import itertools
import multiprocessing
import os
import random
import signal
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Generated, fail, flat, is_gone, kill, kill_self, wait_until
from torch.utils.data import IterableDataset, get_worker_info

from robustloader import DataLoader, LoaderError, StatefulDataLoader, StreamBroken, TooManyBadSamples, guarded
from robustloader._fetch.fingerprint import fingerprint


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch, forking):
    monkeypatch.chdir(tmp_path)


def first_time(name):
    """True once, across processes."""
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def die_once():
    if first_time("died"):
        kill_self()


# Streams that can't be put back


def test_a_killed_worker_repeats_no_item():
    def shuffled():
        for count, i in enumerate(np.random.default_rng().permutation(200)):
            yield (count == 150 and die_once()) or int(i)

    with pytest.raises(StreamBroken, match="does not repeat itself"):
        list(DataLoader(Generated(shuffled), 10, num_workers=1))


def test_a_recovery_that_has_taken_a_shard_from_a_queue_raises():
    taken = multiprocessing.Value("i", 0)

    def from_the_queue():
        while taken.value < 10:
            shard, taken.value = taken.value, taken.value + 1
            for i in range(100 * shard, 100 * shard + 100):
                if i == 199 and first_time("hiccup"):
                    raise OSError("timed out")
                yield i

    with pytest.raises(StreamBroken, match="does not repeat itself"):
        list(DataLoader(Generated(from_the_queue), 10, num_workers=1))


def test_a_deleted_file_does_not_swap_the_workers_shares():
    Path("data").mkdir()
    for i in range(40):
        Path("data", f"{i:04}").write_text(str(i))

    def share():
        info = get_worker_info()
        paths = sorted(glob.glob("data/*"))[info.id :: info.num_workers]
        Path(f"listed{info.id}").touch()
        while len(glob.glob("listed*")) < 2:
            time.sleep(0.01)
        for path in paths:
            if path.endswith("0008") and first_time("cleaned"):
                os.remove("data/0010")  # someone removes a damaged file in mid-epoch
            yield int(Path(path).read_text())

    with pytest.raises(StreamBroken, match="still missing"):
        list(DataLoader(Generated(share), 2, num_workers=2))


def test_a_consumer_is_not_drained():
    """It commits its offset every 20 records, so a record may come twice but none may be skipped."""
    Path("offset").write_text("0")

    def consume():
        i = int(Path("offset").read_text())
        while True:
            if i % 20 == 0:
                Path("offset").write_text(str(i))
            if i == 110:
                die_once()
            yield i
            i += 1

    values = flat(itertools.islice(DataLoader(Generated(consume), 4, num_workers=1, recovery_timeout=3), 100))
    assert set(values) == set(range(max(values) + 1))


def test_a_replay_buffer_comes_back_with_its_next_episode():
    """Episodes live in the worker alone, which deletes each file as it takes it in."""

    def sample():
        worker, held = get_worker_info().id, []
        while True:
            for path in Path().glob(f"{worker}-*.episode"):
                held.append(path.stem)
                path.unlink()
            yield random.choice(held)

    Path("0-first.episode").touch(), Path("1-first.episode").touch()
    with DataLoader(Generated(sample), batch_size=None, num_workers=2) as loader:
        for step, episode in enumerate(loader):
            time.sleep(0.005)
            if step == 20:
                os.kill(loader.health.worker_pids[1], signal.SIGKILL)
            if step == 200:
                Path("1-second.episode").touch()
            if episode == "1-second":
                break
            assert step < 2000, "the new episode is never sampled"


@pytest.mark.slow
def test_workers_that_wait_for_each_other_do_not_hang():
    arrived = multiprocessing.RawArray("i", 2)

    def together():
        worker = get_worker_info().id
        arrived[worker] += 1
        while min(arrived) < arrived[worker]:
            time.sleep(0.01)
        for i in range(worker, 2000, 2):
            yield (i == 1500 and die_once()) or i

    options = {"num_workers": 2, "recovery_timeout": 1, "timeout": 20}
    with pytest.raises(LoaderError, match="recovery_timeout"):
        list(DataLoader(Generated(together), None, **options))


# Streams that can


def test_one_read_error_does_not_cost_a_shard():
    class Reader:
        def __init__(self):
            self.shards, self.rows = list(range(4)), []

        def __iter__(self):
            return self

        def __next__(self):
            if not self.rows:
                if not self.shards:
                    raise StopIteration
                shard = self.shards.pop(0)
                if shard == 2 and first_time("hiccup"):
                    raise TimeoutError
                self.rows = list(range(250 * shard, 250 * shard + 250))
            return self.rows.pop(0)

    assert sorted(flat(DataLoader(Generated(Reader), 10, num_workers=1))) == list(range(1000))


@pytest.mark.slow
def test_a_long_replay_is_made():
    def slow():
        for i in range(1000):
            time.sleep(0.002)
            yield (i == 950 and die_once()) or i

    assert flat(DataLoader(Generated(slow), 10, num_workers=1, recovery_timeout=1)) == list(range(1000))


def test_guarded_shards_are_not_read_again():
    """A shuffle that is seeded by the clock follows `guarded`. Only its buffer may be lost, and the loader says so."""

    def shuffled():
        rng, buffer = random.Random(), []
        for i in guarded(lambda shard: range(100 * shard, 100 * shard + 100), range(10), flatten=True):
            buffer.append((i == 850 and die_once()) or i)
            if len(buffer) == 20:
                yield buffer.pop(rng.randrange(20))
        yield from buffer

    loader = DataLoader(Generated(shuffled), 10, num_workers=1)
    values = flat(loader)
    assert len(values) == len(set(values)) >= 980, f"{len(values) - len(set(values))} repeats"
    assert loader.health.as_dict()["inexact_recoveries"] == 1


def test_lost_shards_count_for_their_size():
    def read(shard):
        if shard > 1:
            raise ValueError("corrupt")
        yield from range(100 * shard, 100 * shard + 100)

    with pytest.raises(TooManyBadSamples, match="over half"):
        list(DataLoader(Generated(lambda: guarded(read, range(12), flatten=True)), 10))


def test_two_calls_of_guarded_keep_their_keys_apart():
    def both():
        yield from guarded(lambda key: int(key), ["7", "8", "9"])
        yield from guarded(lambda key: int(key, 2), ["damaged", "10", "11"])

    assert set(flat(DataLoader(Generated(both), 2, recovery_timeout=2))) == {7, 8, 9, 2, 3}


# Streams with a state


def test_a_resumed_stream_does_not_start_again():
    class Noisy(IterableDataset):
        position = 0

        def __iter__(self):
            while self.position < 200:
                self.position += 1
                yield {"id": self.position - 1, "noise": np.random.default_rng().random()}

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    loader, resumed = StatefulDataLoader(Noisy(), 10), StatefulDataLoader(Noisy(), 10)
    batches = iter(loader)
    before = flat(next(batches)["id"] for _ in range(15))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(before + flat(batch["id"] for batch in resumed)) == list(range(200))


class Packed(IterableDataset):
    """A seeded shuffle whose buffer is not in the state, then a packer whose leftover tokens are."""

    def __init__(self, delay=0):
        self.delay, self.start, self.at, self.tokens = delay, 0, 0, []

    def documents(self):
        rng, buffer = random.Random(0), []
        for i in range(self.start, 1000):
            if i == 901 and os.path.exists("armed") and first_time("dropped"):
                raise ConnectionResetError("once")
            time.sleep(self.delay)
            self.at = i + 1
            buffer.append(i)
            if len(buffer) == 50:
                yield buffer.pop(rng.randrange(50))
        yield from buffer

    def __iter__(self):
        for document in self.documents():
            self.tokens += [document] + [-1] * (document % 7)
            while len(self.tokens) >= 16:
                row, self.tokens = self.tokens[:16], self.tokens[16:]
                yield torch.tensor(row)

    def state_dict(self):
        return {"at": self.at, "tokens": list(self.tokens)}

    def load_state_dict(self, state):
        self.start, self.tokens = state["at"], list(state["tokens"])


def test_one_error_under_a_packer_leaves_no_trace():
    clean = flat(DataLoader(Packed(), 4, num_workers=1))
    Path("armed").touch()
    assert flat(DataLoader(Packed(), 4, num_workers=1)) == clean


@pytest.mark.slow
def test_a_late_checkpoint_goes_on_from_the_state():
    """A replay would outlast `recovery_timeout`, so the shuffle buffer is lost, and little else."""
    first, second = (StatefulDataLoader(Packed(0.003), 4, num_workers=1, recovery_timeout=1) for _ in "12")
    batches = iter(first)
    rows = flat(itertools.islice(batches, 45))
    second.load_state_dict(first.state_dict())
    documents = [token for row in rows + flat(second) for token in row if token >= 0]
    assert len(set(documents)) >= 880 and len(documents) - len(set(documents)) <= 50


def test_a_cured_error_does_not_drop_a_shard_from_the_next_epoch():
    class Shards(IterableDataset):
        def __init__(self):
            self.shard = self.row = 0

        def __iter__(self):
            while self.shard < 3:
                while self.row < 100:
                    if (self.shard, self.row) == (1, 0) and first_time("error"):
                        raise ConnectionResetError("once, on opening a shard")
                    self.row += 1
                    yield 100 * self.shard + self.row - 1
                self.shard, self.row = self.shard + 1, 0
            self.shard = 0

        def state_dict(self):
            return {"shard": self.shard, "row": self.row}

        def load_state_dict(self, state):
            self.shard, self.row = state["shard"], state["row"]

    with DataLoader(Shards(), 10, num_workers=1, persistent_workers=True) as loader:
        assert [len(flat(loader)) for _ in range(2)] == [300, 300]


def test_an_early_error_in_a_stateful_stream_whose_position_has_a_class_default():
    class Lines(IterableDataset):
        at = 0

        def __iter__(self):
            while self.at < 200:
                if self.at == 40 and first_time("error"):
                    raise ConnectionResetError("once")
                self.at += 1
                yield self.at - 1
            self.at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    assert flat(DataLoader(Lines(), 64, num_workers=1, recovery_timeout=1)) == list(range(200))


class Records(IterableDataset):
    """Its iterator moves on only after a read has worked, so the next call tries the same record again."""

    def __init__(self, before_read):
        self.before_read = before_read

    def __iter__(self):
        return Reader(self.before_read)


class Reader:
    def __init__(self, before_read):
        self.before_read, self.at = before_read, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == 60:
            raise StopIteration
        self.before_read(self.at)
        self.at += 1
        return self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_kill_after_a_passing_error_in_an_iterator_that_reads_again():
    def before_read(at):
        if at == 20 and first_time("error"):
            raise ConnectionResetError("once")
        if at == 26 and first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    assert flat(DataLoader(Records(before_read), 4, num_workers=1, on_error="skip", recovery_timeout=1)) == list(
        range(60)
    )


# What a recovery may touch


def test_a_counters_name_decides_nothing():
    class Passes(IterableDataset):
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield from random.Random(self.passes).sample(range(200), 200)[get_worker_info().id :: 2]

    with DataLoader(Passes(), 4, num_workers=2, persistent_workers=True) as loader:
        list(loader)
        os.kill(loader.health.worker_pids[0], signal.SIGKILL)
        assert sorted(flat(loader)) == list(range(200))


def test_the_trainers_change_is_not_undone():
    def limited():
        for i in itertools.takewhile(lambda i: i < stream.limit, range(1000)):
            if i == 50 and first_time("hiccup"):
                raise TimeoutError
            yield i

    stream = Generated(limited)
    stream.limit = 1000
    for step, _ in enumerate(DataLoader(stream, 4)):
        if step == 2:
            stream.limit = 100
    assert (step, stream.limit) == (24, 100)


def test_a_lazy_field_is_not_read():
    read = []

    class Lazy(Mapping):
        def __iter__(self):
            return iter(["label", "video"])

        def __len__(self):
            return 2

        def __getitem__(self, name):
            return read.append(name) or 1

    stream = Generated(lambda: (Lazy() for _ in range(8)))
    assert list(DataLoader(stream, 4, collate_fn=lambda rows: [row["label"] for row in rows])) == [[1] * 4] * 2
    assert "video" not in read


def test_a_key_that_is_bad_for_one_load_is_tried_for_another():
    def both():
        yield from guarded(lambda key: 6 // (2 - key), range(4))
        yield from guarded(lambda key: 100 + key, range(4))

    assert flat(DataLoader(Generated(both), 4))[4:] == [100, 101, 102, 103]


@pytest.mark.parametrize("first", [2, 13])
@pytest.mark.parametrize("sign", ["hang", "SIGBUS"])
@pytest.mark.slow
def test_an_outage_that_kills_workers_convicts_no_key_of_guarded(first, sign):
    def load(key):
        if key == first:
            first_time("down")
        while os.path.exists("down") and time.time() < os.path.getmtime("down") + 3:
            time.sleep(0.05) if sign == "hang" else os.kill(os.getpid(), signal.SIGBUS)
        return key

    loader = DataLoader(Generated(lambda: guarded(load, range(24))), 4, num_workers=1, sample_timeout=0.5)
    assert flat(loader) == list(range(24)) and not loader.health.quarantine


# What a recovery can't see from the latest items


@pytest.mark.parametrize("fault", [die_once, lambda: first_time("error") and fail()], ids=["kill", "error"])
def test_a_list_that_is_shuffled_in_place_does_not_make_shares_overlap(fault):
    class InPlace(IterableDataset):
        def __init__(self):
            self.files, self.epoch = list(range(20)), 0

        def __iter__(self):
            self.epoch += 1
            random.Random(self.epoch).shuffle(self.files)
            if self.epoch == 2 and get_worker_info().id:
                fault()
            yield from self.files[get_worker_info().id :: 2]

    with DataLoader(InPlace(), 2, num_workers=2, persistent_workers=True) as loader:
        assert sorted(flat(loader)) == list(range(20))
        with pytest.raises(StreamBroken, match="Shuffle a copy"):
            list(loader)


def test_a_shard_that_comes_in_another_order_repeats_nothing(workers):
    def read(shard):
        for count, row in enumerate(np.random.default_rng().permutation(50)):
            if (shard, count) == (2, 30) and first_time("error"):
                raise ConnectionResetError("once")
            yield 50 * shard + int(row)

    loader = DataLoader(Generated(lambda: guarded(read, range(4), flatten=True)), 5, num_workers=min(workers, 1))
    values = flat(loader)
    assert len(values) == len(set(values)) == 180 and [record.key for record in loader.health.quarantine] == [2]


def test_nor_does_one_that_a_new_worker_goes_on_with():
    def noisy():
        for item in guarded(lambda shard: random.sample(range(50 * shard, 50 * shard + 50), 50), range(4), True):
            yield (item >= 100 and next(later) == 20 and die_once()) or item, np.random.default_rng().random()

    later = itertools.count()
    values = flat(items for items, _ in DataLoader(Generated(noisy), 5, num_workers=1))
    assert len(values) == len(set(values)) >= 170


@pytest.mark.parametrize("step", [1, 50], ids=["lags by an item", "names the shard"])
@pytest.mark.slow
def test_a_state_that_goes_back_is_not_gone_on_from(step):
    class Lagging(IterableDataset):
        at = 0

        def __iter__(self):
            for item in range(self.at, 200):
                time.sleep(0.004)
                self.at = item // step * step
                yield (item == 190 and die_once()) or item

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    assert flat(DataLoader(Lagging(), 5, num_workers=1, recovery_timeout=0.5)) == list(range(200))


@pytest.mark.slow
def test_workers_that_share_out_the_items_of_guarded_keep_their_shares():
    def share():
        items = guarded(lambda shard: range(51 * shard, 51 * shard + 51), range(4), flatten=True)
        for item in itertools.islice(items, get_worker_info().id, None, 2):
            time.sleep(0.008)
            yield (item == 170 and die_once()) or item

    assert sorted(flat(DataLoader(Generated(share), 5, num_workers=2, recovery_timeout=0.5))) == list(range(204))


def queue_of(length, deadly):
    """Each epoch takes so many numbers."""
    taken = multiprocessing.Value("i", 0, lock=False)

    def from_the_queue():
        for _ in range(length):
            taken.value += 1
            yield (taken.value == deadly and die_once()) or taken.value

    return Generated(from_the_queue)


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_kill_in_the_first_batch_of_a_queue_raises(epoch):
    with DataLoader(queue_of(100, deadly=100 * epoch + 5), 10, num_workers=1, persistent_workers=True) as loader:
        assert all(len(flat(loader)) == 100 for _ in range(epoch))
        with pytest.raises(StreamBroken, match="does not repeat itself"):
            list(loader)


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_kill_before_the_first_item_of_a_queue_is_counted(epoch, caplog):
    with DataLoader(queue_of(100, deadly=100 * epoch + 1), 10, num_workers=1, persistent_workers=True) as loader:
        assert [flat(loader) for _ in range(epoch + 1)][-1][0] == 100 * epoch + 2
        assert loader.health.as_dict()["inexact_recoveries"] == 1 and "queue" in caplog.text


def test_a_kill_between_epochs_costs_a_queue_nothing():
    with DataLoader(queue_of(20, deadly=0), 10, num_workers=1, persistent_workers=True) as loader:
        first = flat(loader)
        kill(pid := loader.health.worker_pids[0])
        wait_until(lambda: is_gone(pid))
        assert first + flat(loader) == list(range(1, 41))
        assert not loader.health.as_dict()["inexact_recoveries"]


@pytest.mark.parametrize("order", ["first", "last", "mixed"])
def test_items_that_bypass_guarded_are_not_repeated(order):
    def mixed():
        keys = guarded(lambda key: key, np.random.default_rng().permutation(100).tolist())
        plain = iter(range(1000, 1100))
        parts = {"first": (plain, keys), "last": (keys, plain), "mixed": zip(keys, plain)}[order]
        for count, item in enumerate(itertools.chain.from_iterable(parts)):
            yield (count == 150 and die_once()) or item

    with pytest.raises(StreamBroken, match="All its items must come through"):
        list(DataLoader(Generated(mixed), 10, num_workers=1, recovery_timeout=0))


def test_a_samplers_lost_counter_is_counted(caplog):
    def curriculum():
        step = 0
        while True:
            step += 1
            yield (step == 500 and die_once()) or random.random() * (1 + step // 1000)

    loader = DataLoader(Generated(curriculum), 10, num_workers=1)
    assert len(list(itertools.islice(loader, 60))) == 60
    assert loader.health.as_dict()["inexact_recoveries"] == 1 and "`step` starts again" in caplog.text


def test_an_error_in_the_first_item_of_a_list_that_is_used_up_raises():
    def popping():
        while stream.todo:
            file = stream.todo.pop(0)
            yield (first_time("error") and fail()) or file

    stream = Generated(popping)
    stream.todo = list(range(8))
    with pytest.raises(StreamBroken, match="takes items out of a list"):
        list(DataLoader(stream, 2))


@pytest.mark.parametrize("fault", [die_once, lambda: first_time("error") and fail()], ids=["kill", "error"])
def test_a_fault_in_the_first_batch_of_guarded_shards_in_a_new_order(fault):
    def shuffled():
        for count, item in enumerate(guarded(int, np.random.default_rng().permutation(100).tolist())):
            yield (count == 3 and fault()) or item

    assert sorted(flat(DataLoader(Generated(shuffled), 10, num_workers=1))) == list(range(100))


def test_a_large_table_in_an_item_is_not_read():
    table = dict.fromkeys(range(1000), 1)
    assert (
        fingerprint({"table": table}) == fingerprint({"table": dict.fromkeys(table, 2)}) != fingerprint({"table": {}})
    )
