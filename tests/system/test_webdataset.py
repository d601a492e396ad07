"""Real webdataset pipelines under a loader, over files and over `pipe:curl`."""

import functools
import io
import itertools
import multiprocessing
import os
import random

import pytest
import torch
from support import assert_same, clean_run, kill_self, reasons, robust, segfault, warnings_in, with_kills
from web_shards import (
    EVERY_ROW,
    ROW_BYTES,
    ROWS,
    open_clip,
    readme,
    readme_batched,
    resampled,
    rows_of,
    samples_quietly,
    serving,
    write_shards,
)

import robustloader
from robustloader import StatefulDataLoader, StreamBroken

pytestmark = [pytest.mark.extras, pytest.mark.linux_system]
shapes = pytest.mark.parametrize("shape", [readme, readme_batched, open_clip, resampled])


@pytest.fixture
def paths(tmp_path):
    return write_shards(tmp_path)


@pytest.fixture
def server(paths, tmp_path):
    with serving(tmp_path) as running:
        yield running


def built(shape, urls, workers=2, **arguments):
    """The pipeline, for an epoch of every row where it can be, and the loader's options."""
    if shape is open_clip:
        arguments.setdefault("batches", 60 // max(1, workers))
    return shape(urls, **arguments), {"batch_size": 4 if shape is readme else None, "num_workers": workers}


def loader_of(shape, urls, workers=2, **options):
    dataset, usual = built(shape, urls, workers)
    return robust(dataset, **usual, **options)


def assert_whole(batches, shape, workers=2):
    if shape is resampled:
        assert len(batches) == 25 * max(1, workers)
    else:
        assert (len(batches), sorted(rows_of(batches))) == (60, EVERY_ROW)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [readme, readme_batched, open_clip])
def test_a_clean_run_is_torchs(paths, shape, workers, caplog, capfd):
    persistence = {"persistent_workers": workers > 0}
    dataset, options = built(shape, paths, workers, seed=5)
    loader = robust(dataset, **options, **persistence)
    ours = [batch for _ in range(2) for batch in loader]
    assert_same(ours, clean_run(built(shape, paths, workers, seed=5)[0], epochs=2, **options, **persistence))
    assert not warnings_in(caplog) and capfd.readouterr() == ("", "")


@pytest.mark.slow
@shapes
@pytest.mark.parametrize("is_remote", [False, True], ids=["files", "curl"])
def test_kills(paths, server, shape, is_remote):
    loader = loader_of(shape, server.urls() if is_remote else paths)
    assert_whole(with_kills(loader, [0, 11, 24, 35]), shape)
    assert loader.health.restarts >= 4 and not loader.health.quarantine


@pytest.mark.slow
def test_kills_change_nothing_if_only_shards_are_shuffled(paths):
    import webdataset as wds

    dataset = wds.WebDataset(paths, shardshuffle=8, detshuffle=True, seed=2).decode().to_tuple("cls").with_epoch(200)
    options = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    loader = robust(dataset, **options)
    ours = [batch for kills in ([3, 70], [0, 65], [99], []) for batch in with_kills(loader, kills)]
    assert_same(ours, clean_run(dataset, epochs=4, **options))


@pytest.mark.slow
@shapes
def test_dropped_connections(server, shape, workers):
    faults = itertools.cycle([["drop"], ["cut in a file"] * 4, ["cut between rows"], []])
    server.faults.update({f"{shard}.tar": list(next(faults)) for shard in range(8)})
    loader = loader_of(shape, server.urls(), workers)
    assert_whole(list(loader), shape, workers)
    assert not loader.health.quarantine and not loader.health.restarts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "flags", "workers", "first_shard"),
    [
        (readme, "-s", 2, 5),
        (readme_batched, "-sf", 0, 5),
        (open_clip, "-s", 2, 5),
        (open_clip, "-s", 0, None),
        (resampled, "-sf", 2, None),
    ],
)
def test_a_503_for_three_seconds(server, shape, flags, workers, first_shard):
    if first_shard is None:
        server.go_down()
    else:
        server.faults[f"{first_shard}.tar"] = ["503"]
    loader = loader_of(shape, server.urls(flags), workers)
    assert_whole(list(loader), shape, workers)
    assert not loader.health.quarantine


@pytest.mark.slow
@shapes
def test_a_connection_that_goes_quiet(server, shape):
    quiet = ["quiet"]  # for whichever is asked for first
    server.faults.update({f"{shard}.tar": quiet for shard in range(8)})
    loader = loader_of(shape, server.urls(), sample_timeout=2)
    assert_whole(list(loader), shape)
    assert loader.health.restarts and not loader.health.quarantine


@pytest.mark.slow
def test_a_shard_that_always_goes_quiet_is_quarantined(server):
    server.faults["3.tar"] = ["quiet"] * 100
    loader = loader_of(readme, server.urls(), sample_timeout=2)
    rows = rows_of(loader)
    assert len(set(rows)) == len(rows) and {row for row in EVERY_ROW if row // ROWS != 3} <= set(rows)
    assert list(reasons(loader)) == [server.urls()[3]]


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.slow
@shapes
@pytest.mark.parametrize("is_remote", [False, True], ids=["files", "curl"])
def test_resuming(paths, server, shape, workers, is_remote):
    batches, state = [], None
    for length in (7, 12, None):
        dataset, options = built(shape, server.urls() if is_remote else paths, workers)
        loader = StatefulDataLoader(dataset, **options)
        if state is not None:
            loader.load_state_dict(state)
        batches += itertools.islice(loader, length)
        state = saved(loader)
    assert_whole(batches, shape, workers)
    assert_whole(list(loader), shape, workers)


def test_a_resume_with_other_shards_is_refused(paths, workers):
    first, second = (
        StatefulDataLoader(readme(urls, seed=1), batch_size=4, num_workers=workers) for urls in (paths, paths[::-1])
    )
    list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    with pytest.raises(StreamBroken, match="another order"):
        list(second)


@pytest.mark.slow
def test_under_webloader(server):
    import webdataset as wds

    server.faults.update({"2.tar": ["drop"], "5.tar": ["503"]})
    with robustloader.patch():
        outer = wds.WebLoader(open_clip(server.urls()), batch_size=None, num_workers=2, persistent_workers=True)
        outer.health = outer.pipeline[0].health
        for _ in range(2):
            assert_whole(with_kills(outer, [9, 30]), open_clip)


@pytest.mark.slow
def test_a_resampler_and_a_shuffle_of_the_users_own(paths):
    """Like open_clip's, they take their epoch from the trainer."""
    import webdataset as wds

    epoch = multiprocessing.Value("i", 0, lock=False)

    class Resampler(torch.utils.data.IterableDataset):
        urls, nshards, rng = paths, 1 << 60, random.Random()

        def __iter__(self):
            self.rng.seed(torch.utils.data.get_worker_info().seed + epoch.value)
            return ({"url": self.rng.choice(self.urls)} for _ in range(self.nshards))

    class Shuffle(wds.PipelineStage):
        def run(self, shards):
            return wds.filters._shuffle(shards, 6, 3, random.Random(epoch.value))

    for listing in ([Resampler()], [wds.SimpleShardList(paths), Shuffle(), wds.split_by_worker]):
        dataset = wds.DataPipeline(*listing, samples_quietly, wds.decode(), wds.to_tuple("cls"), wds.batched(4))
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
        epoch.value += 1
        expected = clean_run(dataset.with_epoch(45), **options)
        assert_same(with_kills(robust(dataset, **options), [5, 40, 70]), expected)


@pytest.mark.slow
def test_a_program_that_ends_within_a_shard_prints_nothing(server, program):
    source = f"""
        import robustloader, webdataset
        batches = iter(robustloader.DataLoader(webdataset.WebDataset({server.urls()}, shardshuffle=2)))
        next(batches)
    """
    program(source, fresh=True).succeed()


def test_a_recovery_opens_no_finished_shard(server):
    import webdataset as wds

    dataset = wds.WebDataset(server.urls(), shardshuffle=False).shuffle(5, seed=0).decode().to_tuple("cls")
    loader = robust(dataset, batch_size=4, num_workers=1)
    assert_whole(with_kills(loader, [48]), readme)
    assert loader.health.restarts == 1
    assert [server.requests.count(f"{shard}.tar") for shard in range(5)] == [1] * 5


@pytest.mark.slow
@pytest.mark.parametrize("shape", [readme, open_clip])
@pytest.mark.parametrize("is_remote", [False, True], ids=["files", "curl"])
def test_a_truncated_shard_is_quarantined_by_its_url(paths, server, shape, workers, is_remote):
    os.truncate(paths[3], 12 * ROW_BYTES + 2000)
    urls = server.urls() if is_remote else paths
    loader = loader_of(shape, urls, workers, recovery_timeout=1)
    for _ in range(2):
        rows = rows_of(loader)
        if shape is open_clip:
            assert len(rows) == len(EVERY_ROW) and not {*rows} & {*range(3 * ROWS + 12, 4 * ROWS)}
        else:
            assert sorted(rows) == [row for row in EVERY_ROW if not 3 * ROWS + 12 <= row < 4 * ROWS]
        assert reasons(loader) == {urls[3]: "error"}


def test_a_worker_whose_only_shard_is_bad_ends_quietly(paths):
    os.truncate(paths[1], 0)
    loader = robust(readme(paths[:3]), batch_size=4, num_workers=3)
    assert len(rows_of(loader)) == 2 * ROWS and reasons(loader) == {paths[1]: "error"}


def test_if_no_shard_exists_that_error_is_raised(tmp_path, workers):
    with pytest.raises(FileNotFoundError):
        list(loader_of(open_clip, [str(tmp_path / f"{shard}.tar") for shard in range(4)], workers))


def with_fault(paths, row, fault):
    import webdataset as wds

    def label(value):
        return (value == row and fault()) or value

    return wds.WebDataset(paths, shardshuffle=8).shuffle(50).decode().map_dict(cls=label).to_tuple("cls").batched(4)


def test_a_sample_that_a_stage_cannot_take_costs_only_itself(paths, workers):
    loader = robust(with_fault(paths, 100, lambda: 1 / 0), batch_size=None, num_workers=workers)
    for _ in range(2):
        assert sorted(rows_of(loader)) == [row for row in EVERY_ROW if row != 100]
    assert reasons(loader) == {f"{paths[3]}#100": "error"} and not loader.health.restarts


def test_an_error_or_a_death_in_a_stage_that_passes_costs_nothing(paths, counter):
    for fault in (lambda: 1 / 0, kill_self):
        loader = robust(with_fault(paths, 100, counter().first(1, fault)), batch_size=None, num_workers=2)
        assert_whole(list(loader), readme_batched)
        assert not loader.health.quarantine


@pytest.mark.slow
def test_a_sample_that_always_crashes_a_stage_is_loud(paths):
    with pytest.raises(robustloader.LoaderError):
        list(robust(with_fault(paths, 100, segfault), batch_size=None, num_workers=2))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [readme, functools.partial(readme, resampled=True, shardshuffle=False)])
def test_a_stage_that_can_take_no_sample_raises_its_error(paths, shape, workers):
    with pytest.raises(ZeroDivisionError):
        list(robust(shape(paths).map(lambda _: 1 / 0), num_workers=workers))


def test_on_error_raise(paths, workers):
    os.truncate(paths[3], 12 * ROW_BYTES + 2000)
    with pytest.raises(Exception, match="not a whole tar archive"):
        list(loader_of(readme, paths, workers, on_error="raise"))
