"""`robustloader.cached` serves what the function would have returned, whatever happens around it."""

import array
import copy
import functools
import os
import pickle
import random
import resource
import signal
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import Counter, Rows, as_main, assert_same, fail, flat, lay_out, robust, seed_all, wait_until, with_kills
from torch.utils import data

from robustloader import CheckFailed, DataLoader, cached
from robustloader._cache import space

pytestmark = pytest.mark.linux_code


@pytest.fixture(autouse=True)
def in_a_folder(forking, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def block(key, size=10_000):
    return np.arange(size, dtype=np.int64) + key


def assert_whole(read, keys):
    for key in keys:
        assert np.array_equal(read(key), block(key))


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader], ids=["ours", "torch"])
def test_batches_are_those_with_no_cache(kind, workers):
    def three_epochs(read):
        seed_all()
        loader = kind(Rows(60, lambda key: read(key).add_(random.random())), 4, True, num_workers=workers)
        return [list(loader) for _ in range(3)]

    def decode(key):
        return torch.full((3, 5), float(key))

    assert_same(three_epochs(read := cached(decode)), three_epochs(decode))
    assert read.cache_info() == (120, 60, None, 60)


def test_results_keep_their_type_and_layout():
    image = Image.effect_noise((9, 7), 50).convert("RGB")
    tensors = [
        torch.rand(2, 3, 4).permute(2, 0, 1),
        torch.ones(3, dtype=torch.bfloat16),
        torch.zeros(0),
        torch.ones(()),
    ]
    values = [image, image.convert("P"), {"a": [np.ones((2, 3)).T, "text"]}, *tensors]
    read = cached(lambda key: values[key])
    *_, (one, other, nested, *again) = ([read(key) for key in range(len(values))] for _ in range(3))
    assert [one, other] == values[:2] and nested["a"][0].flags.f_contiguous and nested["a"][0].flags.writeable
    assert_same(again, tensors)
    assert [each.stride() for each in again] == [each.stride() for each in tensors]


def test_arguments_that_only_compare_equal_have_their_own_entries():
    read = cached(lambda value: repr(value))
    values = [1, 1.0, True, "1", b"1", (1,), [1], np.int32(1), np.ones(1), torch.ones(1), {1}, {"a": 1}, Path("1")]
    for _ in range(3):
        assert list(map(read, values)) == list(map(repr, values))
    with pytest.raises(TypeError, match="can't be part of a cache's key"):
        read(object())


def test_a_file_that_is_written_again_at_once():
    read = cached(lambda path: path.read_text())
    for text in map(str, range(9)):
        Path("file").write_text(text)
        assert read(Path("file")) == read(Path("file")) == read(Path("file")) == text


def test_errors_and_nones_are_not_kept():
    results = iter([fail, lambda: None, lambda: 5])
    read = cached(lambda _: next(results)())
    with pytest.raises(ValueError):
        read(0)
    assert [read(0), read(0)] == [None, 5]


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __len__(self):
        return 40

    @cached
    def __getitem__(self, key):
        return self.scale * key


def test_each_object_and_each_copy_has_its_own_entries(caplog):
    first, second = Scaled(1), Scaled(2)
    assert flat(robust(first, num_workers=2)) == list(range(40))
    copies = [copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    for scale, each in enumerate(copies, 3):
        each.scale = scale
    for dataset in [first, second, *copies] * 2:
        assert flat(robust(dataset, batch_size=4, num_workers=2)) == [dataset.scale * key for key in range(40)]
    assert not caplog.records


@pytest.mark.wrong_data
@pytest.mark.parametrize("whose", ["global", "its own"])
def test_a_call_that_draws_is_not_kept(whose, workers):
    generator = random if whose == "global" else np.random.default_rng(0)
    read = cached(lambda _: generator.random())
    with pytest.raises(CheckFailed, match="drew random numbers"):
        list(robust(Rows(40, read), num_workers=workers, checks="raise"))
    assert len({read(0) for _ in range(5)}) == 5 and not read.cache_info().currsize


@pytest.mark.wrong_data
def test_a_function_that_has_changed_is_found_before_any_stale_hit(workers, caplog):
    read = cached(lambda key: int(Path("scale").read_text()) * key)
    loader = robust(Rows(40, lambda key: read(key + 1)), batch_size=4, num_workers=workers)
    for scale in (1, 1, 2, 2):
        Path("scale").write_text(str(scale))
        assert flat(loader) == [scale * key for key in range(1, 41)]
    assert "stale_cache" in caplog.text


class Labelled:
    def __init__(self, labels):
        self.labels, self.calls, self.unrelated = labels, [], 0

    def __len__(self):
        return 60

    def label(self, key):
        return self.labels[key]

    @cached
    def __getitem__(self, key):
        self.calls.append(key)
        return int(self.label(key))


@pytest.mark.wrong_data
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda keys: dict(enumerate(keys))])
@pytest.mark.parametrize("holder", ["object", "closure"])
@pytest.mark.slow_cases
def test_one_changed_label_is_never_served_stale(kind, holder, workers, caplog):
    labels = kind(range(60))
    dataset = Labelled(labels) if holder == "object" else Rows(60, cached(lambda key: int(labels[key])))
    loader = robust(dataset, batch_size=6, num_workers=workers)
    for dataset.unrelated in range(3):
        assert flat(loader) == list(range(60))
    assert not caplog.records
    labels[37] = -1
    assert flat(loader)[36:39] == flat(loader)[36:39] == [36, -1, 38]
    assert "labels has changed" in caplog.text


@pytest.mark.wrong_data
@pytest.mark.parametrize("holder", ["first use", "TensorDataset", "after an odd view", "array", "frame"])
def test_a_label_is_followed_into_what_holds_it(holder):
    labels = array.array("q", range(60)) if holder == "array" else torch.arange(60)
    if holder == "frame":
        labels = pytest.importorskip("pandas").DataFrame({"label": range(60), "kind": ["a", None] * 30})
        labels["kind"] = labels["kind"].astype("category")

    class Held(Rows):
        held = None

        @cached
        def __getitem__(self, key):
            if self.held is None:
                self.held = labels.clone()
            return self.load(self.held, key)

    dataset = Held(60, lambda held, key: int(held[key]))
    if holder == "TensorDataset":
        dataset.held, dataset.load = data.TensorDataset(labels), lambda held, key: int(held[key][0])
    elif holder == "after an odd view":
        dataset.held, dataset.load = [torch.zeros(1, 4)[:, 0], labels], lambda held, key: int(held[1][key])
    elif holder == "frame":
        dataset.held, dataset.load = labels, lambda held, key: int(held.label[key])
    elif holder == "array":
        dataset.held = labels
    loader = robust(dataset, batch_size=6)
    assert flat(loader) == flat(loader) == list(range(60)) and Held.__getitem__.cache_info().hits == 60
    if holder == "frame":
        labels.loc[37, "label"] = -1
    else:
        (dataset.held if holder == "first use" else labels)[37] = -1
    assert flat(loader)[37] == -1


def test_an_equal_value_empties_nothing():
    dataset = Labelled(["1"] * 30 + ["22"] * 30)
    for _ in range(2):
        assert flat(robust(dataset, batch_size=6)) == [1] * 30 + [22] * 30
        dataset.labels = [str(int(label)) for label in dataset.labels]
    assert len(dataset.calls) < 65


def test_what_only_shares_a_name_or_is_only_written_empties_nothing(caplog):
    scope = {"cached": cached, "np": np, "Rows": Rows}
    source = """
        class Ordinary(Rows):
            @cached
            def __getitem__(self, key):
                if key % 10 == 5:
                    self.count += 1
                    self.odd.append(key)
                return self.data[key] * np.ones(1).size
    """
    exec(compile(textwrap.dedent(source), "train.py", "exec"), scope)
    dataset = scope["Ordinary"](40, None)
    dataset.data, dataset.count, dataset.odd = list(range(40)), 0, []
    loader = robust(dataset, batch_size=4)
    for dataset.size in range(4):
        for scope["data"] in loader:
            scope["data"] += dataset.size
    assert dataset.__getitem__.cache_info().hits == 120 and not caplog.records


@pytest.mark.wrong_data
def test_a_worker_with_the_old_labels_spoils_nothing_for_later_ones():
    dataset = Labelled(list(range(60)))
    old = iter(robust(dataset, num_workers=1))
    next(old)
    dataset.labels[37] = -1
    next(iter(robust(dataset)))
    assert flat(old)[36] == 37  # its copy is from before, as under torch
    assert flat(robust(dataset, num_workers=1))[37] == -1


@pytest.mark.wrong_data
def test_a_function_that_never_repeats_turns_its_cache_off(caplog):
    read = cached(lambda _: time.perf_counter_ns())
    assert len(set(flat(robust(Rows(40, lambda _: read(0)))))) == 40
    assert "stale_cache" in caplog.text and read.cache_info() == (2, 38, None, 0)


@pytest.mark.wrong_data
def test_a_change_is_found_under_a_loader_whose_epochs_cannot_be_seen(caplog):
    setting = {"scale": 1}
    read = cached(lambda key: setting["scale"] * key)
    loader = data.DataLoader(Rows(20, lambda key: read(key + 1)))
    assert flat(loader) == flat(loader)
    setting["scale"] = 2
    wait_until(lambda: read(1) == 2)
    assert read.cache_info().hits < 190 and "stale_cache" in caplog.text


def test_equal_results_raise_no_alarm(caplog):
    def annotations(key):
        return torch.zeros(0, 4), torch.ones(2, requires_grad=True), torch.eye(2).to_sparse(), torch.nn.Parameter()

    read = cached(annotations)
    *_, (boxes, weights, sparse, _) = (read(0) for _ in range(9))
    assert boxes.shape == (0, 4) and weights.requires_grad and sparse.to_dense().sum() == weights.sum() == 2
    assert not caplog.records


def test_a_call_that_was_under_way_when_it_was_cleared_is_not_kept():
    read = cached(lambda key: read.cache_clear() or key)
    assert read(1) == 1 and read.cache_info().currsize == 0


def test_dead_objects_entries_are_freed_and_unpickled_ones_shared():
    class Rebuilt(Scaled):
        @cached
        def __getitem__(self, key):
            return key

    for _ in range(4):
        dataset = Rebuilt(1)
        assert [dataset[key] for key in range(40)] == list(range(40))
        assert Rebuilt.__getitem__.cache_info().currsize == 40
    rows = pickle.loads(pickle.dumps(Rows(20, cached(abs))))
    assert flat(robust(rows, num_workers=2)) == list(range(20)) and rows.load.cache_info().currsize == 20


def test_a_method_that_calls_super_with_a_folder():
    class Child(Rows):
        robustloader_id = "rows"

        @cached(folder="cache")
        def __getitem__(self, key):
            return super().__getitem__(key)

    assert flat(robust(Child(5, abs))) == list(range(5))


def test_too_many_caches():
    with pytest.raises(RuntimeError, match="can have 64 caches"):
        [cached(abs) for _ in range(65)]


def test_a_full_cache_keeps_what_it_has():
    read = cached(block, limit=50 * 81_000)
    loader = robust(Rows(100, lambda key: read(key)[0]), batch_size=5, shuffle=True, num_workers=2)
    for _ in range(4):
        assert sorted(flat(loader)) == list(range(100))
    assert 45 <= read.cache_info().currsize <= 52 and read.cache_info().hits >= 3 * 45


@pytest.mark.parametrize("folder", [None, "cache"])
@pytest.mark.slow
def test_kills_in_mid_write(folder):
    """The entries are large and quick to make, so most of the time goes on writing them."""
    read = cached(functools.partial(block, size=250_000), folder=folder)
    dataset = Rows(150, lambda key: int(np.array_equal(read(key), block(key, 250_000))))
    loader = robust(dataset, batch_size=2, num_workers=2)
    assert flat(with_kills(loader, range(3, 70, 6))) == flat(loader) == [1] * 150
    assert loader.health.restarts and read.cache_info().hits >= 140


def test_a_full_disk():
    def fill_up(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    read = cached(block, folder="cache")
    loader = robust(Rows(40, lambda key: read(key)[-1]), num_workers=2, worker_init_fn=fill_up)
    assert flat(loader) == flat(loader) == list(range(9_999, 10_039))
    assert 0 < read.cache_info().currsize <= 12 and not loader.health.quarantine
    assert_whole(read, [*range(40)] * 2)


@pytest.mark.parametrize("suffix", ["entries", "index"])
@pytest.mark.parametrize("damage", ["flips", "a hole", "cut short"])
def test_damaged_files(suffix, damage, caplog):
    read, rng = cached(block, folder="cache"), random.Random(0)
    assert_whole(read, range(30))
    (path,) = Path("cache").glob(f"*.{suffix}")
    content = bytearray(path.read_bytes())
    if damage == "flips":
        for place in rng.sample(range(len(content)), 300):
            content[place] ^= 1 << rng.randrange(8)
    else:
        content[len(content) // 3 :] = bytes(len(content) // 2 if damage == "a hole" else 0)
    path.write_bytes(content)
    assert_whole(read, [*range(30)] * 2)
    assert not caplog.records


@pytest.mark.linux_system
def test_it_gives_way_when_memory_runs_short(tmp_path, monkeypatch):
    def leave(mebibytes):
        meminfo = f"MemTotal: {100 << 10} kB\nMemAvailable: {mebibytes << 10} kB\n"
        monkeypatch.setattr(space, "SYSTEM_ROOT", str(lay_out(tmp_path / "root", {"proc/meminfo": meminfo})))

    monkeypatch.setattr("robustloader._cache.cache._SECONDS_BETWEEN_LOOKS", 0)
    leave(60)
    read = cached(block)
    assert_whole(read, range(400))
    assert 190 <= read.cache_info().currsize <= 200  # a quarter of what was free
    leave(2)
    assert_whole(read, range(400))
    assert read.cache_info().currsize == 0


def test_a_folder_keeps_functions_apart_and_must_be_private():
    def scaled_by(scale):
        return cached(lambda key: scale * key, folder="cache")

    for scale in (2, 3, 2):
        assert list(map(read := scaled_by(scale), range(20))) == list(range(0, 20 * scale, scale))
    assert read.cache_info().hits == 20
    with pytest.raises(TypeError, match="robustloader_id"):
        cached(Counter("calls").bump, folder="cache")
    os.chmod("cache", 0o777)
    with pytest.raises(PermissionError, match="other users can write"):
        scaled_by(2)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("module", ["robustloader", "torch.utils.data"])
@pytest.mark.slow
def test_workers_that_are_not_forked_share_it(program, method, module):
    source = f"""
        from robustloader import cached
        from {module} import DataLoader

        @cached
        def decorated(key):
            return key

        class Dataset:
            def __init__(self):
                self.given = cached(abs)
            def __len__(self):
                return 20
            @cached
            def method(self, key):
                return key
            def __getitem__(self, key):
                return decorated(key) + self.given(key) + self.method(key)

        if __name__ == "__main__":
            dataset = Dataset()
            for _ in range(2):
                loader = DataLoader(dataset, 20, num_workers=1, multiprocessing_context="{method}")
                assert [batch.tolist() for batch in loader] == [list(range(0, 60, 3))]
            print([tuple(each.cache_info()[:2]) for each in (decorated, dataset.given, dataset.method)])
    """
    assert program(source).succeed() == "[(20, 20), (20, 20), (20, 20)]\n"


@pytest.mark.slow
def test_two_ranks_with_one_folder(program, tmp_path):
    from test_ranks import by_hand, script, succeed

    body = f"""
        read = robustloader.cached(lambda key: np.full(9_000, key), folder={str(tmp_path / "cache")!r})
        rows = Rows(200, lambda key: read(key)[-1])
        loader = DataLoader(rows, 4, sampler=(sampler := DistributedSampler(rows)), num_workers=2)
        for number in range(3):
            sampler.set_epoch(number)
            assert sum(epoch(loader, 0), []) == list(sampler)
        assert read.cache_info().misses <= 104 and 196 <= read.cache_info().currsize <= 200
    """
    succeed(by_hand(program, script(body), 2))
    assert sum(path.stat().st_size for path in Path("cache").iterdir()) < 1.1 * 200 * 72_000


@pytest.mark.slow
def test_profile_names_the_function_to_cache(program):
    source = """
        def decode(path):
            return time.sleep(0.003) or 1
        def read_and_augment(key):
            return decode(f"{key}.jpg") + np.random.default_rng().random()
        from robustloader._tools.cli.main import main
        from support import Path, Rows, np, time
        dataset = Rows(64, read_and_augment)
        Path("own.py").write_text("from __main__ import dataset")
        main(["profile", "own.py:dataset", "--duration", "1"])
    """
    output = program(as_main(source)).succeed()
    assert "\ndecode (script.py:" in output and "wrap it in robustloader.cached" in output
    assert "overlap_epochs=True" in output


def test_diagnose_names_a_datasets_loader(monkeypatch):
    monkeypatch.setattr("robustloader._cache.context.functions", {})  # as in a program that has no cache

    def default_loader(key):
        time.sleep(0.004)
        return key

    class Folder(Rows):
        def __getitem__(self, key):
            return self.loader(key)

    dataset = Folder(60, None)
    dataset.loader = default_loader
    list(loader := robust(dataset, batch_size=4))
    assert "loader=robustloader.cached(default_loader)" in str(loader.health.diagnose())
