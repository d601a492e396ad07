"""What a dataset holds is put right without being asked: file offsets and its own generators. Also `SharedList`."""

import copy
import io
import itertools
import os
import pickle
import sys
import tarfile
import time
import zipfile

import numpy as np
import pytest
import torch
from support import Generated, Rows, assert_same, clean_run, fail, flat, kill_self, own_share, robust, with_kills
from test_checks import GENERATORS, Augmented, Jitter, seed_worker
from test_resume import through_a_file

from robustloader import SharedList, StatefulDataLoader

OPTIONS = {"batch_size": 4, "num_workers": 2}


def assert_read_right(load, expected):
    """With a killed worker too, whose successor starts from the offsets of `iter()`."""
    events = []
    loader = robust(Rows(len(expected), load), multiprocessing_context="fork", on_event=events.append, **OPTIONS)
    assert flat(with_kills(loader, {2})) == expected
    assert {event.kind for event in events} <= {"restart", "summary"}


def content_of(key):
    return np.random.default_rng(key).bytes(20_000)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_descriptor_that_no_object_holds(tmp_path, is_deleted):
    (tmp_path / "records").write_bytes(bytes(range(60)))
    fd = os.open(tmp_path / "records", os.O_RDONLY)
    os.lseek(fd, 7, os.SEEK_SET)
    if is_deleted:
        (tmp_path / "records").unlink()

    def load(key):
        os.lseek(fd, key, os.SEEK_SET)
        time.sleep(0.002)  # gives the other worker time to move a shared offset
        return os.read(fd, 1)[0]

    assert_read_right(load, list(range(60)))
    assert os.lseek(fd, 0, os.SEEK_CUR) == 7
    os.close(fd)


def test_a_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for key in range(200):
            archive.writestr(str(key), content_of(key))
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        assert_read_right(lambda key: archive.read(str(key)) == content_of(key), [True] * 200)


def test_a_tar_file(tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for key in range(200):
            member = tarfile.TarInfo(str(key))
            member.size = len(content_of(key))
            archive.addfile(member, io.BytesIO(content_of(key)))
    with tarfile.open(tmp_path / "all.tar") as archive:
        members = archive.getmembers()
        assert_read_right(lambda key: archive.extractfile(members[key]).read() == content_of(key), [True] * 200)


@pytest.mark.extras
def test_a_video(tmp_path):
    import av

    with av.open(str(tmp_path / "clip.avi"), "w") as video:
        stream = video.add_stream("mjpeg", rate=25)
        stream.width, stream.height, stream.pix_fmt = 256, 256, "yuvj420p"
        for key in range(100):
            image = np.random.default_rng(key).integers(0, 255, (256, 256, 3), np.uint8)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        video.mux(stream.encode())
    with av.open(str(tmp_path / "clip.avi")) as video:
        expected = [int(frame.to_ndarray().sum()) for frame in video.decode(video=0)]
    with av.open(str(tmp_path / "clip.avi")) as video:

        def load(key):
            video.seek(key, stream=video.streams.video[0])
            return int(next(video.decode(video=0)).to_ndarray().sum())

        assert_read_right(load, expected)


def test_a_stream_reads_an_inherited_file_from_where_it_was(tmp_path):
    (tmp_path / "lines").write_text("header\n" + "".join(f"{key}\n" for key in range(20_000)))
    with open(tmp_path / "lines") as file:
        next(file)
        loader = robust(Generated(lambda: own_share(map(int, file))), batch_size=500, num_workers=2)
        loader.multiprocessing_context = "fork"
        assert sorted(flat(with_kills(loader, {5}))) == sorted(flat(loader)) == list(range(20_000))


# Generators


def at(bad_key, fault):
    return lambda dataset, key: (dataset.jitter(), key == bad_key and fault())


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize(("fault", "count"), [(kill_self, 2), (fail, 2), (fail, 0)])
@pytest.mark.slow_cases
def test_a_passing_fault_leaves_no_trace(kind, fault, count, counter):
    options = {"batch_size": 4, "num_workers": count, "worker_init_fn": seed_worker}
    once = counter().first(1, fault)
    expected = clean_run(Augmented(kind, before=at(None, None)), 2, **options)
    loader = robust(Augmented(kind, before=at(30, once)), **options)
    assert_same([*loader, *loader], expected)
    assert loader.health.restarts + loader.health.as_dict()["retried"] == 1


def test_a_generator_that_is_made_on_first_use():
    def load(key):
        dataset.noise = dataset.noise or np.random.default_rng(torch.initial_seed())
        return dataset.noise.random()

    dataset = Rows(80, load)
    dataset.noise = None
    assert_same(with_kills(robust(dataset, **OPTIONS), {3, 8, 9}), clean_run(dataset, **OPTIONS))


class NoisyStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.jitter = Jitter("random")

    def __iter__(self):
        return ((key, self.jitter()) for key in own_share(range(80)))


@pytest.mark.parametrize("make", [Augmented, NoisyStream])
def test_a_kill_in_a_later_epoch_of_persistent_workers(make):
    options = {**OPTIONS, "worker_init_fn": seed_worker, "persistent_workers": True}
    expected = clean_run(make(), 2, **options)
    with robust(make(), **options) as loader:
        assert_same(list(loader) + with_kills(loader, {1, 6}), expected)


def test_an_unlucky_draw_from_its_own_generator_blames_no_sample():
    dataset = Augmented(length=200, before=lambda dataset, key: dataset.jitter() > 1.5 and fail())
    loader = robust(dataset, worker_init_fn=seed_worker, **OPTIONS)
    assert flat(batch[0] for batch in loader) == list(range(200)) and not loader.health.quarantine


@pytest.mark.parametrize("make", [*(lambda kind=kind: Augmented(kind) for kind in GENERATORS), NoisyStream])
@pytest.mark.slow_cases
def test_resuming_restores_them(make, workers):
    def build():
        seeds = torch.Generator().manual_seed(1)
        return StatefulDataLoader(make(), 4, num_workers=workers, worker_init_fn=seed_worker, generator=seeds)

    first, second = build(), build()
    batches = iter(first)
    for _ in range(5):
        next(batches)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(list(second), list(batches))


def test_a_random_sampler_with_its_own_generator_goes_on_after_a_bad_draw():
    class Replay(NoisyStream):
        def __iter__(self):
            while True:
                yield fail() if (value := self.jitter()) > 2.5 else value

    with robust(Replay(), worker_init_fn=seed_worker, max_bad=None, **OPTIONS) as loader:
        values = flat(itertools.islice(loader, 500))
    assert len(set(values)) == 2000 and max(values) <= 2.5


TRANSFORMS = """
    import warnings
    from support import *
    from test_checks import findings
    warnings.simplefilter("ignore")
    logging.getLogger("robustloader").setLevel(logging.ERROR)
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks the network for its latest version
    IMAGE = np.random.default_rng(0).random((8, 8, 3), np.float32)

    def check(make, **options):
        options = dict(batch_size=4, num_workers=2, multiprocessing_context="fork", **options)
        dataset = make()
        expected = clean_run(dataset, 2, **options)
        loader = robust(dataset, checks=None, **options)
        assert_same([*with_kills(loader, {2, 7}), *loader], expected)
        images = [image.numpy().tobytes() for batch in expected for image in batch]
        del options["multiprocessing_context"]
        found = findings(make(), 2, **options)
        assert list(found) == ["cloned_generator"] * (len(set(images)) < len(images)), (found, len(set(images)))
        return bool(found)
"""
ALBUMENTATIONS = """
    import albumentations as A

    def make(seed=None):
        transform = A.Compose([A.HorizontalFlip(), A.RandomBrightnessContrast(p=1), A.GaussNoise(p=1)], seed=seed)
        dataset = Rows(64, lambda key: transform(image=IMAGE)["image"])
        dataset.transform = transform
        return dataset

    def reseed(worker):
        torch.utils.data.get_worker_info().dataset.transform.set_random_seed(torch.initial_seed() % 2**32)

    print(check(make), check(lambda: make(seed=1)), check(make, worker_init_fn=reseed))
"""
MONAI = """
    import monai

    def make():
        steps = [monai.transforms.RandFlip(0.5), monai.transforms.RandGaussianNoise(1.0), monai.transforms.ToNumpy()]
        return monai.data.Dataset([IMAGE] * 64, monai.transforms.Compose(steps).set_random_state(1))

    print(check(make), check(make, worker_init_fn=monai.data.utils.worker_init_fn))
"""


@pytest.mark.extras
@pytest.mark.parametrize("library", [ALBUMENTATIONS, MONAI], ids=["albumentations", "monai"])
@pytest.mark.slow
def test_transforms_are_exact_after_a_kill_and_reported_only_if_they_repeat(library, program):
    if library is ALBUMENTATIONS and sys.version_info < (3, 9):
        pytest.skip("the last albumentations for Python 3.8 holds no generator")
    if library is MONAI and not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI needs torch.jit.interface, which this torch has dropped")
    assert set(program(TRANSFORMS + library).succeed().split()) == {"True", "False"}


# SharedList


def test_a_shared_list_is_a_read_only_sequence():
    items = [{"path": f"{key}.jpg", "boxes": [key]} for key in range(10)]
    shared = SharedList(iter(items))
    assert len(shared) == 10 and list(shared) == items and list(reversed(shared)) == items[::-1]
    for index in (0, -1, np.int64(3), torch.tensor(3), slice(2, 8, 3), slice(None, None, -1), slice(5, 5)):
        assert shared[index] == items[index]
    assert items[4] in shared and shared.index(items[4]) == 4 and list(SharedList([])) == []
    shared[0]["boxes"].clear()
    assert shared[0] == items[0]
    assert list(pickle.loads(pickle.dumps(shared))) == list(copy.deepcopy(shared)) == items
    for index, error in ((10, IndexError), (-11, IndexError), ("a", TypeError), ((1, 2), TypeError)):
        with pytest.raises(error, match="SharedList"):
            shared[index]
    with pytest.raises(TypeError):
        shared[0] = None
    with pytest.raises(pickle.PicklingError, match="item 1 "):
        SharedList([0, lambda: 0])


class Inodes(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, key):
        return self.rows[key], os.fstat(self.rows._file.fileno()).st_ino


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_every_worker_reads_the_same_buffer(method):
    dataset = Inodes(SharedList(range(40)))
    batches = with_kills(robust(dataset, multiprocessing_context=method, **OPTIONS), {1})
    assert flat(keys for keys, _ in batches) == list(range(40))
    assert set(flat(inodes for _, inodes in batches)) == {dataset[0][1]}
