"""What a recovery may load. Datasets edit their stored arrays in place, which is harmless while each is loaded once."""

import numpy as np
import pytest
import torch
from support import (
    Rows,
    clean_run,
    down_while,
    fail,
    flat,
    kill_self,
    notes_of,
    outage_ending_after,
    reasons,
    robust,
    segfault,
)
from torch.utils.data import default_collate

from robustloader import WorkerDied, all_finite


@pytest.fixture(params=["shared", "copied"])
def boxes(request):
    """Makes a dataset whose samples are all 50 at their first load. They share the stored array, or don't."""
    is_shared = request.param == "shared"

    def make(length, fault, draws=True):
        stored = [np.full(4, 0.5) for _ in range(length)]

        def load(key):
            noise = np.random.rand() if draws else 0.0
            if (spoiled := fault(key)) is not False:
                return spoiled
            stored[key] *= 100
            return {"boxes": stored[key] if is_shared else torch.tensor(stored[key]), "noise": noise}

        return Rows(length, load)

    return make


def values_in(batches):
    return {value for batch in batches for value in batch["boxes"].flatten().tolist()}


FAULTS = {"error": fail, "none": lambda: None, "collate": lambda: {"boxes": np.zeros(3), "noise": 0.0}}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)], ids=["default", "own"])
@pytest.mark.slow_cases
def test_a_bad_sample_changes_no_other(reason, collate_fn, boxes, workers):
    dataset = boxes(96, lambda key: key % 32 == 19 and FAULTS[reason]())
    loader = robust(dataset, batch_size=8, shuffle=True, num_workers=workers, collate_fn=collate_fn, retries=1)
    assert values_in(list(loader)) == {50} and reasons(loader) == dict.fromkeys([19, 51, 83], reason)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("bad", [range(40), range(50, 62)], ids=["first", "later"])
@pytest.mark.slow
def test_nor_does_a_batch_with_no_good_sample(batch_size, bad, boxes, workers):
    dataset = boxes(120, lambda key: key in bad and fail())
    loader = robust(dataset, batch_size=batch_size, num_workers=workers, max_bad=None, retries=0)
    rows = [row[0] for batch in loader for row in batch["boxes"].reshape(-1, 4).tolist()]
    # The substitutes for a later run are delivered samples that are loaded again.
    assert {value for key, value in enumerate(rows) if key not in bad or bad[0] == 0} == {50}
    assert len(rows) == 120 and sorted(reasons(loader)) == list(bad)


def test_a_lone_bad_samples_substitute_is_a_copy(boxes):
    loader = robust(boxes(20, lambda key: key == 9 and fail()), num_workers=1)
    assert values_in(list(loader)) == {50} and loader.health.keys(9) == [10]


@pytest.mark.slow_cases
def test_nor_does_an_outage(boxes, workers, tmp_path):
    flag, begun = tmp_path / "down", tmp_path / "begun"

    def fault(key):
        if key == 22 and not begun.exists():
            begun.touch(), flag.touch()
        return bool(down_while(flag)())

    loader = robust(boxes(48, fault), batch_size=4, num_workers=workers)
    with outage_ending_after(flag, 0.5):
        assert values_in(list(loader)) == {50} and not loader.health.quarantine


def test_nor_does_the_search_for_a_sample_that_crashes_the_collate_fn(boxes):
    def collate(samples):
        return segfault() if "deadly" in samples else default_collate(samples)

    loader = robust(boxes(16, lambda key: key == 6 and "deadly"), batch_size=4, num_workers=1, collate_fn=collate)
    assert values_in(list(loader)) == {50} and reasons(loader) == {6: "crash"}


def test_nor_does_a_known_good_key_from_the_epoch_before(boxes):
    bad = set()
    loader = robust(boxes(16, lambda key: key in bad and fail(), draws=False), batch_size=4, num_workers=1)
    list(loader)
    bad.add(0)
    assert values_in(list(loader)) == {50} and reasons(loader) == {0: "error"}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize("bad", [[0], [3], [26, 27], list(range(24))], ids=["first", "early", "later", "first batches"])
@pytest.mark.slow_cases
def test_only_the_samplers_keys_are_loaded_and_good_ones_once_before_delivery(reason, bad, workers, counter):
    if reason == "collate" and len(bad) > 2:
        bad = bad[:3]  # or theirs would be the usual shape
    loads = [counter() for _ in range(100)]

    def load(key):
        number = loads[key].bump()
        return FAULTS[reason]() if key in bad else {"boxes": np.full(4, number), "noise": np.random.rand()}

    loader = robust(Rows(100, load), sampler=range(48), batch_size=8, num_workers=workers, max_bad=None)
    for index, batch in enumerate(loader):
        own = [at for at in range(8) if at not in loader.health.substituted(index)]
        assert batch["boxes"][own].unique().tolist() == [1] * bool(own)
        assert workers or [loads[8 * index + at].value for at in own] == [1] * len(own)
    assert sorted(reasons(loader)) == bad and not any(each.value for each in loads[48:])


def test_the_trainers_write_to_shared_labels_stands():
    labels = torch.zeros(64, 2).share_memory_()
    loader = robust(Rows(64, lambda key: fail() if key % 8 == 6 else labels[key]), batch_size=4, num_workers=1)
    for index, _ in enumerate(loader):
        labels[4 * index : 4 * index + 4] = 1
    assert labels.min() == 1 and len(loader.health.quarantine) == 8


def popping_collate(samples):
    return [(sample.pop("key"), sample["x"].add_(1).tolist()) for sample in samples]


def adding_collate(samples):
    for sample in samples:
        sample["x"] += 1
    return [sample["key"] for sample in samples]


def popping_keys(samples):
    return [sample.pop("key") for sample in samples]


@pytest.mark.usefixtures("forking")  # or the stored tensors are shared, and the edits outlive the worker
def test_a_collate_fn_that_spoils_stored_samples_and_fails(workers):
    stored = [{"key": key, "x": torch.ones(2)} for key in range(16)]
    del stored[10]["key"]
    loader = robust(stored, batch_size=4, num_workers=workers, collate_fn=popping_collate)
    if not workers:
        with pytest.raises(KeyError) as caught:
            list(loader)
        assert "edits the samples" in notes_of(caught.value) and not loader.health.quarantine
        return
    keys = [*range(10), 8, *range(11, 16)]
    assert [row for rows in loader for row in rows] == [(key, [2, 2]) for key in keys]
    assert reasons(loader) == {10: "collate"}


@pytest.mark.parametrize("store", ["spawn", "share_memory_", "view", "memmap"])
def test_a_collate_fn_that_spoils_shared_arrays_and_fails_is_not_tried_again(store, tmp_path):
    rows = np.memmap(tmp_path / "rows", "float32", "w+", shape=(16, 2)) if store == "memmap" else torch.zeros(16, 2)
    if store in ("share_memory_", "view"):
        rows = rows.share_memory_().numpy() if store == "view" else rows.share_memory_()
    stored = [{"key": key, "x": row} for key, row in enumerate(rows)]
    del stored[10]["key"]
    context = "spawn" if store == "spawn" else "fork"
    loader = robust(stored, batch_size=4, num_workers=1, collate_fn=adding_collate, multiprocessing_context=context)
    with pytest.raises(KeyError) as caught:
        list(loader)
    assert "edit them twice" in notes_of(caught.value) and not loader.health.quarantine and rows.max() == 1


def test_one_that_only_reads_shared_arrays_is():
    stored = [{"key": key, "x": row} for key, row in enumerate(torch.zeros(8, 2).share_memory_())]
    del stored[6]["key"]
    loader = robust(stored, batch_size=4, num_workers=1, collate_fn=popping_keys, on_error="skip")
    assert list(loader) == [[0, 1, 2, 3], [4, 5, 7]] and reasons(loader) == {6: "collate"}


@pytest.mark.parametrize("bad", [(0, 2), (0, 1, 3, 5), (7,)])
@pytest.mark.parametrize("fault", ["error", "invalid"])
def test_a_dataset_that_fills_one_buffer_for_every_sample(bad, fault, workers):
    buffer = np.zeros(4)

    def load(key):
        buffer[:] = key if key not in bad else np.nan if fault == "invalid" else fail()
        return buffer, key

    loader = robust(Rows(16, load), num_workers=workers, validate=all_finite, retries=0, recovery_timeout=2)
    assert all(data.unique().tolist() == label.tolist() for data, label in loader)
    assert reasons(loader) == dict.fromkeys(bad, fault)


@pytest.mark.parametrize("bad", [[21], [0, 1, 2, 3]], ids=["later", "first batch"])
def test_a_dataset_that_appends_to_its_stored_lists(bad, workers):
    tokens = [[key] * 3 for key in range(48)]

    def load(key):
        tokens[key].append(-1)
        return fail() if key in bad else torch.tensor(tokens[key])

    loader = robust(Rows(48, load), batch_size=4, num_workers=workers, retries=0)
    assert {batch.shape for batch in loader} == {(4, 4)} and sorted(reasons(loader)) == bad


@pytest.mark.parametrize("edit", ["pop", "convert"])
def test_samples_that_can_be_loaded_only_once_are_no_outage(edit, workers):
    records = [{"x": None if key == 13 else np.full(2, key)} for key in range(40)]

    def load(key):
        record = records[key]
        record["y" if edit == "pop" else "x"] = torch.from_numpy(record.pop("x") if edit == "pop" else record["x"])
        return dict(record)

    loader = robust(Rows(40, load), batch_size=4, num_workers=workers, recovery_timeout=2)
    assert len(list(loader)) == 10 and reasons(loader) == {13: "error"}


class NextLine(torch.utils.data.Dataset):
    """Ignores its key, and reads on."""

    def __init__(self, path, parse):
        self.path, self.parse, self.file = path, parse, None
        path.write_text("".join(f"{line}\n" for line in range(80)))

    def __len__(self):
        return 40

    def __getitem__(self, _):
        self.file = self.file or self.path.open()
        return self.parse(int(self.file.readline()))


@pytest.mark.parametrize("line", [5, 21])
def test_a_hidden_position_that_starts_over_is_raised(line, tmp_path, counter):
    die = counter().first(1, kill_self)
    lines, seen = NextLine(tmp_path / "lines", lambda number: (number == line and die()) or number), []
    with pytest.raises(WorkerDied, match="has started over"):
        seen.extend(robust(lines, batch_size=4, num_workers=1))
    assert flat(seen) == list(range(line // 4 * 4))


@pytest.mark.parametrize("counts", [False, True])
def test_other_hidden_state_is_counted_as_inexact(counts, counter, caplog):
    die, calls = counter().first(1, kill_self), []

    def load(key):
        calls.append(key == 21 and die())
        return torch.tensor([key, counts * len(calls), np.random.rand()])

    loader = robust(Rows(40, load), batch_size=4, num_workers=1)
    assert flat(batch[:, 0] for batch in loader) == list(range(40))
    assert loader.health.as_dict()["inexact_recoveries"] == ("not exact" in caplog.text) == counts


def test_a_dataset_that_seeds_the_generators_on_first_use_has_not_started_over(counter):
    def dataset(fault):
        seeded = []

        def load(key):
            seeded[:] = seeded or [np.random.seed(3)]
            return (key == 21 and fault()) or np.random.rand()

        return Rows(40, load)

    loader = robust(dataset(counter().first(1, kill_self)), batch_size=4, num_workers=1)
    assert flat(loader) == flat(clean_run(dataset(int), batch_size=4, num_workers=1))
    assert loader.health.as_dict()["inexact_recoveries"] == 0
