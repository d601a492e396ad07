"""Whose fault a stream's failure is: the item's, the draw's or the storage's."""

import glob
import io
import itertools
import pickle
import random
import threading
from pathlib import Path

import pytest
import torch
from support import (
    Generated,
    Samples,
    assert_same,
    clean_run,
    down_while,
    draws,
    fail,
    give_none,
    is_gone,
    keys_of,
    kill,
    own_share,
    reasons,
    robust,
    segfault,
    wait_until,
    with_kills,
)
from test_streams import Sampler, Stateful, noisy_collate
from torch.utils import data

from robustloader import StatefulDataLoader, StreamBroken, TooManyBadSamples


@pytest.fixture(params=[0, 1], ids=["inline", "worker"])
def workers(request):
    return request.param


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def kill_worker(loader):
    pid = wait_until(lambda: loader.health.worker_pids)[0]
    kill(pid)
    wait_until(lambda: is_gone(pid))


class Outage:
    """As `on_event`, it ends a moment after the loader has reported it."""

    def __init__(self, end):
        self._timer = threading.Timer(0.3, end)
        self.events = []

    def __call__(self, event):
        self.events.append(event)
        if event.kind == "outage" and self._timer.ident is None:
            self._timer.start()


def read(path):
    return int(Path(path).read_text())


def read_listed(root):
    return (read(path) for path in sorted(glob.glob(f"{root}/*/*")))


def map_listed(root):
    return map(read, sorted(glob.glob(f"{root}/*/*")))


class Folders:
    """Numbered files in folders a, b and c."""

    def __init__(self, tmp_path, sizes=(40, 60, 100)):
        self.root, self._away = tmp_path / "data", tmp_path / "away"
        self._away.mkdir()
        numbers = itertools.count()
        for name, size in zip("abc", sizes):
            (self.root / name).mkdir(parents=True)
            for number in itertools.islice(numbers, size):
                (self.root / name / f"{number:04}").write_text(str(number))

    def take_away(self, names):
        for name in names:
            (self.root / name).rename(self._away / name)

    def bring_back(self):
        for folder in self._away.iterdir():
            folder.rename(self.root / folder.name)


def until_batch(loader, index, then):
    for at, batch in enumerate(loader):
        yield batch
        if at == index:
            then()


@pytest.mark.parametrize("listed", [read_listed, map_listed])
@pytest.mark.parametrize(("away", "index"), [("a", 2), ("b", 12), ("b", 2), ("c", 2), ("bc", 12), ("abc", 12)])
@pytest.mark.slow
def test_a_stream_that_lists_its_files_waits_for_a_folder(listed, away, index, workers, tmp_path):
    folders = Folders(tmp_path)
    loader = robust(
        Generated(lambda: listed(folders.root)), batch_size=4, num_workers=workers, on_event=Outage(folders.bring_back)
    )
    assert flat(until_batch(loader, index, lambda: folders.take_away(away))) == list(range(200))
    assert not loader.health.quarantine


@pytest.mark.parametrize("away", ["bc", "abc"])
def test_a_replacement_waits_for_a_folder(away, tmp_path):
    folders = Folders(tmp_path)

    def preloaded():
        return list(read_listed(folders.root))

    loader = robust(Generated(preloaded), batch_size=4, num_workers=1, on_event=Outage(folders.bring_back))
    assert flat(until_batch(loader, 12, lambda: (folders.take_away(away), kill_worker(loader)))) == list(range(200))


@pytest.mark.parametrize(
    ("away", "death", "text"),
    [
        ("bc", False, "recovery_timeout.*No such file"),
        ("ab", False, "recovery_timeout.*No such file"),
        ("bc", True, r"ends at item 40, and had reached \d\d"),
        ("ab", True, "does not repeat itself"),
    ],
)
def test_a_folder_that_stays_away_is_not_a_short_epoch(away, text, death, tmp_path):
    folders, seen = Folders(tmp_path), []
    stream = Generated(lambda: list(read_listed(folders.root)) if death else read_listed(folders.root))
    loader = robust(stream, batch_size=4, num_workers=int(death), recovery_timeout=0.5)
    with pytest.raises(StreamBroken, match=text):
        seen.extend(until_batch(loader, 12, lambda: (folders.take_away(away), death and kill_worker(loader))))
    assert flat(seen) == list(range(4 * len(seen)))


def test_a_deleted_file_may_shift_the_workers_shares(workers, tmp_path):
    folders = Folders(tmp_path)
    loader = robust(Generated(lambda: read_listed(folders.root)), batch_size=4, num_workers=workers)
    with pytest.raises(StreamBroken, match=r"still missing.*guarded"):
        list(until_batch(loader, 2, (folders.root / "b/0070").unlink))


def test_a_stream_that_has_gained_items_is_not_restarted(tmp_path):
    folders = Folders(tmp_path)
    loader = robust(Generated(lambda: read_listed(folders.root)), batch_size=4, num_workers=1)
    with pytest.raises(StreamBroken, match="does not repeat itself"):
        list(until_batch(loader, 2, lambda: ((folders.root / "a/0").write_text("200"), kill_worker(loader))))


def test_a_random_sampler_whose_data_has_changed_is_not_waited_for(counter):
    size = counter()

    def produce():
        while True:
            yield 1000 * size.value + random.randrange(1000)

    loader = robust(Generated(produce), batch_size=4, num_workers=1, recovery_timeout=1)
    assert len(list(itertools.islice(until_batch(loader, 5, lambda: (size.bump(), kill_worker(loader))), 20))) == 20


@pytest.mark.parametrize("key", [0, 9])
def test_a_spent_iterator_needs_no_wait(key):
    items = (Samples(faults={key: fail})[at] for at in range(20))
    with pytest.raises(StreamBroken, match="only once"):
        list(robust(Generated(lambda: items), batch_size=2))


def mapped(samples):
    return Generated(lambda: map(samples.__getitem__, own_share(range(len(samples)))))


class Mendable:
    """Some items are bad until the file exists, and draw fewer numbers."""

    def __init__(self, flag, form, bad):
        self.flag, self.form, self.bad = flag, form, bad

    def __len__(self):
        return 200

    def __getitem__(self, key):
        if key in self.bad and not self.flag.exists():
            return {"error": fail, "none": lambda: None, "invalid": lambda: (-1, torch.zeros(3))}[self.form]()
        return key, draws()


@pytest.mark.parametrize("collate_fn", [None, noisy_collate])
@pytest.mark.parametrize("form", ["error", "none", "invalid"])
@pytest.mark.slow
def test_a_bad_item_that_loads_in_a_replay_does_not_spoil_it(form, collate_fn, tmp_path):
    stream = mapped(Mendable(tmp_path / "mended", form, {0, 22, 27, 28, 43, 71}))
    options = {"batch_size": 4, "num_workers": 1, "collate_fn": collate_fn, "validate": lambda item: item[0] >= 0}
    expected = list(robust(stream, **options))
    loader = robust(stream, recovery_timeout=2, **options)
    assert_same(list(until_batch(loader, 30, lambda: ((tmp_path / "mended").touch(), kill_worker(loader)))), expected)


def test_nor_a_replay_from_a_saved_state(workers, tmp_path):
    stream = mapped(Mendable(tmp_path / "mended", "error", {22}))
    first, second = (StatefulDataLoader(stream, batch_size=4, num_workers=workers) for _ in range(2))
    batches, saved = iter(first), io.BytesIO()
    list(itertools.islice(batches, 20))
    torch.save(first.state_dict(), saved)
    expected = list(batches)
    (tmp_path / "mended").touch()
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert_same(list(second), expected)


class Rotating(data.IterableDataset):
    """Each epoch goes on from the last."""

    at = 0

    def __iter__(self):
        for _ in range(40 - self.at % 40):
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Reshuffling(data.IterableDataset):
    """Its state is more than numbers."""

    def __init__(self):
        self.order, self.at = list(range(40)), 0

    def __iter__(self):
        while self.at < 40:
            self.at += 1
            yield self.order[self.at - 1]
        self.order, self.at = [7 * key % 41 + 1 for key in self.order], 0

    def state_dict(self):
        return {"order": self.order, "at": self.at}

    def load_state_dict(self, state):
        self.order, self.at = list(state["order"]), state["at"]


class Sticky(Stateful):
    def __init__(self):
        super().__init__(range(40))

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


@pytest.mark.parametrize("kind", [Rotating, Reshuffling, Sticky])
@pytest.mark.parametrize("moment", ["between", 0, 1, 20, 38])
@pytest.mark.slow
def test_a_stateful_stream_is_killed_in_a_later_epoch(kind, moment):
    options, batches = {"batch_size": None, "num_workers": 1, "persistent_workers": True}, []
    with robust(kind(), recovery_timeout=2, **options) as loader:
        for epoch in range(4):
            batches += with_kills(loader, [moment] if epoch in (1, 2) else [])
            if moment == "between":
                kill_worker(loader)
    assert batches == clean_run(kind(), epochs=4, **options)


@pytest.mark.parametrize("kind", [Rotating, Reshuffling, Sticky])
def test_a_stateful_stream_is_killed_after_an_epoch_that_was_left(kind):
    def run(after_leaving):
        with robust(kind(), batch_size=None, num_workers=1, persistent_workers=True, recovery_timeout=2) as loader:
            batches = list(loader) + list(itertools.islice(loader, 15))
            after_leaving(loader)
            return [*batches, *loader, *loader]

    assert run(kill_worker) == run(lambda _: None)


@pytest.mark.extras
@pytest.mark.parametrize("moment", ["between", 0])
def test_a_hugging_face_stream_is_whole_after_such_a_kill(moment):
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"row": range(40)}).to_iterable_dataset()
    with robust(stream, batch_size=None, num_workers=1, persistent_workers=True, recovery_timeout=2) as loader:
        for epoch in range(3):
            assert [item["row"] for item in with_kills(loader, [moment] * epoch)] == list(range(40))
            if moment == "between":
                kill_worker(loader)


class Passes(data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(100 * self.passes, 100 * self.passes + 40))


def test_a_counter_of_any_name_is_found_again():
    options = {"batch_size": None, "num_workers": 1, "persistent_workers": True}
    with robust(Passes(), recovery_timeout=2, **options) as loader:
        assert list(loader) + with_kills(loader, [5]) + list(loader) == clean_run(Passes(), epochs=3, **options)


class Buffer(data.IterableDataset):
    """A replay buffer with some emptied files. Each item is `width` random files."""

    def __init__(self, folder, size, emptied, width=1, length=None):
        self.paths = [str(folder / f"{number}.replay") for number in range(size)]
        self.width, self.length = width, length
        for number, path in enumerate(self.paths):
            Path(path).write_bytes(b"" if number in emptied else pickle.dumps(number))

    def draw(self):
        return torch.tensor([unpickle(random.choice(self.paths)) for _ in range(self.width)])

    def __iter__(self):
        return self.for_ever() if self.length is None else (self.draw() for _ in range(self.length))

    def for_ever(self):
        while True:
            yield self.draw()


def unpickle(path):
    with open(path, "rb") as file:
        return pickle.load(file)


@pytest.mark.parametrize("size", [2, 15])
@pytest.mark.slow
def test_one_bad_file_is_one_bad_sample(size, workers, tmp_path):
    buffer, events = Buffer(tmp_path, size, {1}), []
    loader = robust(buffer, batch_size=4, num_workers=workers, on_error="skip", max_bad=1, on_event=events.append)
    batches = list(itertools.islice(loader, 150))
    assert [len(batch) for batch in batches] == [4] * 150
    assert reasons(loader) == {buffer.paths[1]: "error"}
    assert loader.health.as_dict()["skipped"] == loader.health.as_dict()["substituted"] == 0
    (event,) = (event for event in events if event.kind not in ("resample", "summary", "stream"))
    assert event.kind == "quarantine" and "drawn again" in event.message


@pytest.mark.slow
def test_draws_that_were_made_again_survive_kills_exactly(tmp_path):
    buffer, options = Buffer(tmp_path, 10, {1}, width=5), {"batch_size": 3, "num_workers": 2}
    expected, loader, batches = list(itertools.islice(robust(buffer, **options), 200)), robust(buffer, **options), []
    for index, batch in enumerate(itertools.islice(loader, 200)):
        batches.append(batch)
        if index in (9, 50, 51, 120, 190):
            kill_worker(loader)
    assert_same(batches, expected)


def test_a_sampler_that_is_declared_to_have_no_end(workers, tmp_path):
    buffer = Buffer(tmp_path, 10, {1})
    stream = Generated(lambda: (buffer.draw() for _ in itertools.count()))
    loader = robust(stream, batch_size=4, num_workers=workers, stream_recovery="restart")
    assert len({tuple(batch.flatten().tolist()) for batch in itertools.islice(loader, 100)}) > 90
    assert reasons(loader) == {buffer.paths[1]: "error"}


@pytest.mark.parametrize(("size", "good"), [(5, 1), (40, 10)])
@pytest.mark.slow
def test_a_buffer_whose_files_are_mostly_bad(size, good, workers, tmp_path):
    loader = robust(Buffer(tmp_path, size, range(good, size)), batch_size=64, num_workers=workers)
    with pytest.raises(TooManyBadSamples) as caught:
        list(itertools.islice(loader, 100))
    assert type(caught.value.__cause__) is EOFError


def test_a_draw_that_crashes_is_made_again():
    dataset = Sampler(Samples(100, {7: segfault}))
    dataset.length = 400
    loader = robust(dataset, batch_size=8, num_workers=1, on_error="skip", max_bad=None)
    assert [len(keys) for keys in keys_of(loader)] == [8] * 50
    assert loader.health.restarts >= 2


class CountingBuffer(Buffer):
    drawn = 0

    def __iter__(self):
        self.drawn = 0
        while self.drawn < self.length:
            self.drawn += 1
            yield self.draw()


def test_a_sampler_that_counts_on_the_dataset_keeps_its_length(workers, tmp_path):
    assert len(list(robust(CountingBuffer(tmp_path, 20, {1}, length=100), batch_size=None, num_workers=workers))) == 100


class GoingOn(Buffer):
    def __iter__(self):
        return map(lambda _: self.draw(), range(self.length))  # noqa: C417


def test_a_sampler_whose_iterator_goes_on_keeps_its_length(workers, tmp_path):
    loader = robust(GoingOn(tmp_path, 20, {1}, length=100), batch_size=4, num_workers=workers)
    assert len(values := flat(batch.flatten() for batch in loader)) == 100 and 1 not in values


def down_as(form, flag):
    """A stream and its options, with storage that is down while the file exists."""

    def check():
        if flag.exists():
            raise OSError(5, "Input/output error")

    def load(key):
        sample = key, draws()
        if flag.exists() and form.startswith("none"):
            return None if form != "none field" else (key, None)
        return sample

    def collate(samples):
        if form == "collate":
            check()
        return noisy_collate(samples)

    options = {
        "collate": {"collate_fn": collate},
        "none, own collate": {"collate_fn": collate},
        "validate": {"validate": lambda _: check()},
        "rejection": {"validate": lambda _: not flag.exists()},
    }
    return Generated(lambda: (load(key) for key in range(120))), options.get(form, {})


FORMS = ["collate", "validate", "rejection", "none", "none field", "none, own collate"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("moment", ["mid-epoch", "death", "later epoch"])
@pytest.mark.slow
def test_an_outage_in_any_step_and_form_changes_no_batch(form, moment, workers, tmp_path):
    if moment == "death" and not workers:
        pytest.skip("there is no worker to kill")
    flag = tmp_path / "down"
    stream, options = down_as(form, flag)
    options.update(batch_size=4, num_workers=workers, max_bad=0)
    loader = robust(stream, **options)
    expected = [*loader, *loader]
    loader = robust(stream, on_event=Outage(flag.unlink), **options)
    batches = list(loader)
    if moment == "later epoch":
        flag.touch()
        batches += loader
    else:
        batches += until_batch(loader, 5, lambda: (flag.touch(), moment == "death" and kill_worker(loader)))
    assert_same(batches, expected)


@pytest.mark.parametrize("form", ["none", "none field"])
@pytest.mark.parametrize("first", [21, 23, 117])
@pytest.mark.slow
def test_an_outage_that_begins_inside_a_batch(form, first, workers, tmp_path, counter):
    flag, loads = tmp_path / "down", counter()
    inner, _ = down_as(form, flag)

    def produce():
        for item in inner:
            yield item
            if loads.bump() == first:
                flag.touch()

    options = {"batch_size": 4, "num_workers": workers}
    expected = clean_run(inner, **options)
    assert_same(list(robust(Generated(produce), max_bad=0, on_event=Outage(flag.unlink), **options)), expected)


def test_items_that_a_failed_collate_fn_has_changed_are_read_again(workers, tmp_path):
    flag = tmp_path / "down"

    def collate(samples):
        for sample in samples:
            sample["key"] += 1000
            down_while(flag)()
        return torch.tensor([sample["key"] for sample in samples])

    stream = Generated(lambda: ({"key": key} for key in range(120)))
    loader = robust(stream, batch_size=4, num_workers=workers, collate_fn=collate, on_event=Outage(flag.unlink))
    assert flat(until_batch(loader, 5, flag.touch)) == list(range(1000, 1120))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_such_an_outage_that_lasts_blames_no_item(form, workers, tmp_path):
    stream, options = down_as(form, tmp_path / "down")
    loader = robust(stream, batch_size=4, num_workers=workers, recovery_timeout=0.5, **options)
    with pytest.raises((OSError, TypeError, ValueError)) as caught:
        list(until_batch(loader, 5, (tmp_path / "down").touch))
    assert "recovery_timeout" in "".join(caught.value.__notes__)
    assert not loader.health.quarantine


@pytest.mark.parametrize("bad", [give_none, lambda: (-1, torch.zeros(3))], ids=["none", "invalid"])
def test_a_long_run_of_bad_items_is_not_an_outage(bad, workers):
    samples = Samples(60, dict.fromkeys([0, *range(10, 30), 58, 59], bad))
    options = {"batch_size": 4, "on_error": "skip", "max_bad": 23, "validate": lambda item: item[0] >= 0}
    loader = robust(mapped(samples), num_workers=workers, recovery_timeout=1, **options)
    assert list(itertools.chain(*keys_of(loader))) == [*range(1, 10), *range(30, 58)]


@pytest.mark.parametrize("one_iterator", [False, True])
def test_a_run_of_none_from_a_queue_loses_nothing(one_iterator, counter):
    taken = counter()

    def from_queue():
        while (item := taken.bump()) <= 80:
            yield None if 20 < item <= 50 else item

    items = from_queue()
    stream = Generated(lambda: items if one_iterator else from_queue())
    loader = robust(stream, batch_size=4, on_error="skip", max_bad=30, stream_recovery="restart")
    assert flat(loader) == [*range(1, 21), *range(51, 81)]


@pytest.mark.parametrize("fault", [fail, give_none])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.slow
def test_a_bad_start_is_not_everything_failing(fault, on_error, workers):
    stream = mapped(Samples(400, dict.fromkeys(range(300), fault)))
    loader = robust(stream, batch_size=4, num_workers=workers, on_error=on_error, max_bad=300, recovery_timeout=1)
    for _ in range(2):
        keys = list(itertools.chain(*keys_of(loader)))
        assert keys == [300] * 300 * (on_error == "replace") + list(range(300, 400))
    assert len(loader.health.quarantine) == 300


def test_a_bad_start_that_max_bad_does_not_allow(workers):
    with pytest.raises(TooManyBadSamples):
        list(robust(mapped(Samples(400, dict.fromkeys(range(300), fail))), batch_size=4, num_workers=workers))


@pytest.mark.slow
def test_a_stream_in_which_nothing_ever_loads(workers):
    loader = robust(Generated(lambda: map(lambda _: fail(), itertools.count())), num_workers=workers, max_bad=None)  # noqa: C417
    with pytest.raises(ValueError, match="broken"):
        list(loader)
    assert not loader.health.quarantine


def test_the_odd_shape_is_judged_by_the_earlier_batches(workers):
    stream = Generated(lambda: (torch.zeros(1 + (18 <= key < 21 or 34 <= key < 40)) for key in range(64)))
    loader = robust(stream, batch_size=8, num_workers=min(workers, 1), max_bad=None)
    batches = iter(loader)
    assert {batch.shape for batch in itertools.islice(batches, 4)} == {(8, 1)}
    with pytest.raises(RuntimeError, match="equal size"):  # no earlier batch had the form of this one's majority
        next(batches)
    assert reasons(loader) == {(0, key): "collate" for key in range(18, 21)}
