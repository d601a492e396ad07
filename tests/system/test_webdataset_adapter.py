"""The adapter for webdataset on its own, with no loader: its position, its errors, and what it recognises."""

import functools
import itertools
import json
import os
import pickle
import random
import tarfile

import pytest
from support import assert_same
from web_shards import (
    EVERY_ROW,
    ROW_BYTES,
    ROWS,
    SHARDS,
    open_clip,
    readme,
    readme_batched,
    resampled,
    rows_of,
    samples_quietly,
    serving,
    swallow,
    write_shards,
)

from robustloader._integrations.webdataset.adapter import adapt

pytestmark = [pytest.mark.extras, pytest.mark.linux_system]


@pytest.fixture
def wds():
    import webdataset

    return webdataset


@pytest.fixture
def paths(tmp_path):
    return write_shards(tmp_path)


@pytest.fixture
def server(paths, tmp_path):
    with serving(tmp_path) as running:
        yield running


def in_pieces(make, length):
    """An epoch in which a new pipeline takes over after so many items."""
    items, state = [], None
    while True:
        adapter = adapt(make())
        if state is not None:
            adapter.load_state_dict(pickle.loads(state))
        piece = list(itertools.islice(adapter, length))
        items += piece
        state = pickle.dumps(adapter.state_dict())
        if not piece:
            return items


def piped(wds, urls, *listing, later=()):
    stages = [wds.tarfile_to_samples(handler=swallow), *later, wds.decode(), wds.to_tuple("cls")]
    return wds.DataPipeline(wds.SimpleShardList(urls), *listing, *stages)


def shuffle_globally(shards):
    shards = list(shards)
    random.shuffle(shards)
    return iter(shards)


@pytest.mark.parametrize("shape", [readme, readme_batched, open_clip, functools.partial(open_clip, batches=150)])
def test_a_seeded_pipeline_gives_its_own_items_in_each_epoch(paths, shape):
    ours, theirs = adapt(shape(paths, seed=3)), shape(paths, seed=3)
    for _ in range(2):
        assert_same(list(ours), list(theirs))


def test_samples_are_as_webdataset_makes_them(wds, paths):
    dataset = wds.WebDataset(paths, shardshuffle=False)
    assert_same(list(adapt(dataset)), list(dataset))


@pytest.mark.slow
@pytest.mark.parametrize("length", [7, 31])
@pytest.mark.parametrize("shape", [readme, readme_batched, functools.partial(open_clip, batches=60)])
def test_going_on_from_a_state_loses_and_repeats_nothing(paths, shape, length):
    assert sorted(rows_of(in_pieces(lambda: shape(paths), length))) == EVERY_ROW


def test_shuffles_of_tuples_and_batches_lose_nothing_either(paths):
    def make():
        return readme(paths).select(lambda row: row[0] % 3).shuffle(20).batched(7).shuffle(5)

    items = in_pieces(make, 3)
    assert sorted(rows_of(items)) == [row for row in EVERY_ROW if row % 3]
    assert len(items) == len(list(make())) and not adapt(make()).loses_items


def test_with_no_shuffle_of_samples_the_order_is_kept_over_several_passes(wds, paths):
    def make():
        return piped(wds, paths, wds.detshuffle(8, seed=1)).compose(wds.batched(7)).with_epoch(90)

    assert_same(in_pieces(make, 5), list(make()))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [1, 60, 100, 130])
def test_the_epoch_after_a_recovery_is_a_clean_runs(paths, stop):
    clean, first, second = (adapt(open_clip(paths, seed=1, batches=130)) for _ in range(3))
    list(clean), list(itertools.islice(first, stop))
    for adapter in (second, first):
        adapter.load_state_dict(first.state_dict())
        assert len(list(adapter)) == 130 - stop
    expected = list(clean)
    assert_same(list(first), expected)
    assert_same(list(second), expected)


@pytest.mark.parametrize("listing", ["unseeded", "by the clock", "global"])
def test_a_workers_share_of_shuffled_shards_is_found_again(wds, paths, listing):
    def make():
        dataset = piped(wds, paths, shuffle_globally if listing == "global" else wds.shuffle(8), wds.slice(0, None, 2))
        if listing == "by the clock":
            dataset.pipeline[:2] = [wds.SimpleShardList(paths, seed=True)]
        return dataset

    rows = rows_of(in_pieces(make, 25))
    assert len(set(rows)) == len(rows) == len(EVERY_ROW) // 2


def test_a_resampled_epoch_keeps_its_length_and_the_next_is_another(paths):
    assert len(in_pieces(lambda: resampled(paths), 4)) == 25
    adapter = adapt(resampled(paths, seed=1))
    assert len({tuple(rows_of(adapter)) for _ in range(4)}) > 1


def test_after_unbatched_nothing_is_repeated(paths):
    def make():
        return readme_batched(paths).unbatched().shuffle(10)

    rows = rows_of(in_pieces(make, 50))
    assert adapt(make()).loses_items and len(set(rows)) == len(rows) > 150


def test_a_state_is_small_plain_data_and_finished_shards_are_not_opened(wds, tmp_path):
    paths = write_shards(tmp_path, shards=300, rows=2)
    first, second = (adapt(piped(wds, paths, later=[wds.shuffle(4, seed=0)])) for _ in range(2))
    rows = rows_of(itertools.islice(first, 560))
    assert len(json.dumps(first.state_dict())) < 400
    for path in paths[:260]:
        os.unlink(path)
    second.load_state_dict(first.state_dict())
    assert sorted(rows + rows_of(second)) == list(range(600))


def test_the_pipeline_is_left_as_plain_iteration_leaves_it(wds, paths):
    def fields(dataset):
        return [repr({**getattr(stage, "__dict__", {}), "rng": None}) for stage in dataset.pipeline]

    for options in ({"shardshuffle": 4, "detshuffle": True}, {"shardshuffle": False, "resampled": True}):
        ours, theirs = (wds.WebDataset(paths, seed=1, **options).shuffle(5).with_epoch(9) for _ in range(2))
        list(adapt(ours)), list(theirs)
        assert fields(ours) == fields(theirs)


def test_an_empty_pipeline_raises_as_it_does_alone(paths):
    with pytest.raises(ValueError, match="No samples found"):
        list(adapt(readme(paths, select_files=lambda name: False)))


# What is recognised


def test_other_spellings_are_recognised(wds, paths, tmp_path):
    def by_module(shards, handler=swallow):
        tars = wds.tariterators
        yield from tars.group_by_keys(tars.tar_file_expander(tars.url_opener(shards, handler), handler))

    tars, shards = wds.tariterators, [{"url": path} for path in paths]
    for stages in (
        [shards, by_module],
        [shards, functools.partial(by_module, handler=swallow)],
        [shards, wds.pipelinefilter(samples_quietly)()],
        [shards, tars.url_opener, tars.tar_file_expander, tars.group_by_keys],
        [wds.WebDataset(paths, shardshuffle=False, cache_dir=str(tmp_path))],
    ):
        dataset = wds.DataPipeline([*stages, wds.decode(), wds.to_tuple("cls")])
        assert rows_of(adapt(dataset)) == EVERY_ROW


def test_unknown_shapes_get_no_adapter(wds, paths, tmp_path):
    class Subclass(wds.DataPipeline):
        def __iter__(self):
            return itertools.islice(super().__iter__(), 5)

    def read_and_shuffle(shards):
        tars = wds.tariterators
        return wds.shuffle(9)(tars.group_by_keys(tars.tar_file_expander(tars.url_opener(shards))))

    for dataset in (
        paths,
        wds.DataPipeline(),
        Subclass(piped(wds, paths)),
        wds.DataPipeline(wds.SimpleShardList(paths), read_and_shuffle),
        wds.DataPipeline(lambda: iter([{"url": paths[0]}]), wds.tarfile_to_samples()),
        wds.DataPipeline(readme(paths).with_epoch(5), wds.batched(2)),
        piped(wds, paths, wds.shuffle(5, rng=random.Random(0))),
        readme(paths).compose(lambda samples: samples),
        readme(paths).slice(5),
        readme(paths).mcached(),
        readme(["-"]),
        *[readme(f"{tmp_path}/") for name in dir(wds.shardlists) if name == "DirectoryShardlist"],
        wds.RandomMix([readme(paths), readme(paths)]),
        wds.WebLoader(readme(paths)),
    ):
        assert adapt(dataset) is None


# Errors


@pytest.mark.parametrize("flags", ["-s", "-s --fail"])
@pytest.mark.parametrize("fault", ["503", "long 503", "drop", "cut in a file", "cut between rows"])
@pytest.mark.parametrize("shape", [readme, open_clip])
def test_a_failed_transfer_is_a_connection_error(server, shape, fault, flags):
    server.excuse = "busy " * (5000 if fault == "long 503" else 1)
    server.faults["0.tar"] = ["503" if "503" in fault else fault]
    with pytest.raises(ConnectionError) as caught:
        list(adapt(shape(server.urls(flags)[:1])))
    assert "127.0.0.1" not in str(caught.value)


def test_a_failed_download_to_the_cache_is_one_too(server, tmp_path):
    (tmp_path / "cache").mkdir()
    server.faults["0.tar"] = ["drop"]
    adapter = adapt(readme(server.urls(), cache_dir=str(tmp_path / "cache"), handler=swallow))
    with pytest.raises(ConnectionError):
        list(adapter)
    assert sorted(rows_of(adapter)) == EVERY_ROW


@pytest.mark.parametrize("size", [0, 100, ROW_BYTES + 100, ROW_BYTES + 600, ROW_BYTES + 2048])
@pytest.mark.parametrize("shape", [readme, open_clip])
def test_a_truncated_file_is_an_error_whatever_the_handler(paths, shape, size):
    os.truncate(paths[0], size)
    with pytest.raises(tarfile.ReadError):
        list(adapt(shape(paths[:1])))


@pytest.mark.parametrize("shape", [functools.partial(readme, handler=swallow), open_clip])
def test_so_is_a_missing_file(tmp_path, shape):
    with pytest.raises(FileNotFoundError):
        list(adapt(shape([str(tmp_path / "missing.tar")])))


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz"])
def test_compressed_shards(tmp_path, mode):
    paths = write_shards(tmp_path, mode=mode)
    assert sorted(rows_of(adapt(readme(paths)))) == EVERY_ROW
    os.truncate(paths[0], os.path.getsize(paths[0]) // 2)
    with pytest.raises(tarfile.ReadError):
        list(adapt(readme(paths, handler=swallow)))


def test_a_shard_whose_writer_was_never_closed_is_whole(paths, server):
    for path in paths[: SHARDS // 2]:
        os.truncate(path, ROWS * ROW_BYTES)
    for urls in (paths, server.urls()):
        assert sorted(rows_of(adapt(readme(urls)))) == EVERY_ROW
