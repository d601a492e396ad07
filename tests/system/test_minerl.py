"""`robustloader.minerl`, against the real package."""

import contextlib
import itertools
import multiprocessing
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import assert_same, is_gone, kill, rng_states, wait_until

import robustloader

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore")]
NAVIGATE, TREECHOP = "MineRLNavigateDense-v0", "MineRLTreechop-v0"


def synthetic(*arguments, **options):
    from minerl_dataset import make_dataset

    return make_dataset(*arguments, **options)


def pipeline(root, env=NAVIGATE, workers=1):
    import minerl

    data = minerl.data.DataPipeline(str(root / env), env, workers, 32, 32)
    data.processing_pool.terminate()  # minerl starts it and never uses it
    data.processing_pool = None
    return data


def batch_iter(*arguments, **options):
    return robustloader.minerl.batch_iter(*arguments, **options)


def reference(data, *arguments, seed=3):
    """With a trainer that draws from numpy too, so that the moment of each shuffle shows."""
    np.random.seed(seed)
    batches = [(batch, np.random.rand()) for batch in data.batch_iter(*arguments)]
    for child in multiprocessing.active_children():
        child.join()
    return batches


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    for env in (NAVIGATE, TREECHOP):
        folders = synthetic(root, env, n=9, steps=(3, 60))
    nested = folders[0].parent / "more"
    nested.mkdir()
    for folder in folders[:3]:
        folder.rename(nested / folder.name)
    path = root / NAVIGATE / folders[4].name / "rendered.npz"
    arrays = dict(np.load(path))
    arrays["action$place"] = np.array(["cobblestone"] * len(arrays["reward"]))  # a wider dtype than the others'
    np.savez(path, **arrays)
    return root


@pytest.mark.parametrize("env", [NAVIGATE, TREECHOP])
@pytest.mark.parametrize(("batch_size", "seq_len"), [(1, 1), (2, 70), (4, 8), (9, 2)])
@pytest.mark.slow
def test_the_batches_are_minerls(clean, env, batch_size, seq_len):
    data = pipeline(clean, env)
    expected = reference(data, batch_size, seq_len, 3)
    assert len(expected) >= 3
    for workers in (0, 1, 3):
        np.random.seed(3)
        before = torch.get_rng_state()
        batches = batch_iter(data, batch_size, seq_len, 3, num_workers=workers)
        assert_same([(batch, np.random.rand()) for batch in batches], expected)
        assert torch.equal(torch.get_rng_state(), before) and not batches.health.quarantine


@pytest.mark.slow
def test_they_still_are_while_workers_are_killed(clean):
    data = pipeline(clean)
    expected = reference(data, 2, 8, 6)
    np.random.seed(3)
    batches, seen = batch_iter(data, 2, 8, 6, num_workers=2), []
    for index, batch in enumerate(batches):
        seen.append((batch, np.random.rand()))
        if index % 9 == 0:
            kill(batches.health.worker_pids[index % 2])
    assert_same(seen, expected)
    assert batches.health.restarts >= 5


@pytest.mark.slow
def test_a_seed_gives_that_seeds_order_and_leaves_the_global_generators_alone(clean):
    data = pipeline(clean)
    np.random.seed(11)
    expected = list(data.batch_iter(2, 8, 2))
    before = rng_states()
    assert_same(list(batch_iter(data, 2, 8, 2, seed=11, multiprocessing_context="spawn")), expected)
    assert_same(rng_states(), before)


CAUSES = {
    "truncated_mp4": "recording.mp4 is truncated",
    "truncated_mp4_faststart": "recording.mp4",
    "garbled_mp4": "the decoder says",
    "empty_mp4": "empty: '.*recording.mp4",
    "missing_mp4": "No such file.*recording.mp4",
    "truncated_npz": "rendered.npz is truncated",
    "empty_npz": "empty: '.*rendered.npz",
    "missing_npz": "No such file.*rendered.npz",
    "bad_json": "metadata.json is not valid JSON",
    "missing_meta": "No such file.*metadata.json",
    "no_count": "lacks .*true_video_frame_count",
    "count_plus1": "has 56 frames and metadata.json claims 57",
    "count_high": "claims 66 .*out of step",
    "count_low": "claims 54 .*out of step",
    "short_video": "too short: it has 41 frames, and 50 steps need 51",
    "short_action": r"action\$jump in rendered.npz has 40 rows",
    "missing_key": r"lacks the array action\$jump",
    "zero_length": "no steps",
    "bad_name": "version prefix",
    "blacklisted": "blacklist",
}


def steps_in(batches):
    """The (trajectory, step) of each action, having checked it against both of its frames."""
    from minerl_dataset import read_stamp

    steps = []
    for obs, action, _, next_obs, done in batches:
        for at in np.ndindex(done.shape):
            trajectory, step = map(int, action["camera"][at])
            assert read_stamp(obs["pov"][at]) == (trajectory, step)
            assert done[at] or read_stamp(next_obs["pov"][at]) == (trajectory, step + 1)
            steps.append((trajectory, step))
    return steps


@pytest.mark.parametrize(("codec", "workers"), [("mp4v", 0), ("mp4v", 2), ("h264", 2)])
@pytest.mark.slow
def test_every_kind_of_damage(codec, workers, tmp_path, capfd):
    from minerl_dataset import DAMAGE

    assert CAUSES.keys() == DAMAGE.keys()
    folders = synthetic(tmp_path, n=24, steps=(50, 50), damage=dict(enumerate(CAUSES)), codec=codec)
    data = pipeline(tmp_path)
    capfd.readouterr()
    batches = batch_iter(data, 1, 10, 2, seed=0, num_workers=workers, max_bad=20, retries=0)
    assert sorted(steps_in(batches)) == sorted(2 * list(itertools.product(range(20, 24), range(50))))
    errors = {record.key: record.error for record in batches.health.quarantine}
    assert errors.keys() == {folder.name for folder in folders[:20]}
    for folder, cause in zip(folders, CAUSES.values()):
        assert re.search(cause, errors[folder.name]), errors[folder.name]
    assert capfd.readouterr() == ("", "")


def test_a_damaged_videos_decoder_stops_with_its_load(tmp_path):
    """A decoder thread that ran on could print its error during the next load, and get a good trajectory blamed."""
    video = synthetic(tmp_path, n=24, steps=(50, 50), damage={2: "garbled_mp4"}, codec="h264")[2] / "recording.mp4"
    batches = batch_iter(pipeline(tmp_path), 1, 10, 1, num_workers=0, retries=0, on_error="raise")
    with pytest.raises(ValueError, match="the decoder says"):
        list(batches)
    assert str(video) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.slow
def test_the_cause_behind_a_none_result(tmp_path, capfd):
    path = synthetic(tmp_path, n=3, steps=(2000, 2000))[1] / "rendered.npz"
    np.savez(path, **dict(np.load(path)))
    content = bytearray(path.read_bytes())
    content[7000] ^= 0xFF  # past the headers, inside an array
    path.write_bytes(content)
    data = pipeline(tmp_path)
    assert data._load_data_pyfunc(str(path.parent), -1, None) is None
    capfd.readouterr()
    batches = batch_iter(data, 1, 1000, 1, retries=0)
    assert len(list(batches)) == 4
    (record,) = batches.health.quarantine
    assert "Bad CRC" in record.error and "_load_data_pyfunc" in record.traceback
    assert capfd.readouterr() == ("", "")


def test_a_key_that_most_trajectories_lack_is_still_missing(tmp_path):
    folders = synthetic(tmp_path, n=3, damage={0: "missing_key", 1: "missing_key"})
    batches = batch_iter(pipeline(tmp_path), 1, 10, 1, retries=0, max_bad=2)
    assert {trajectory for trajectory, _ in steps_in(batches)} == {2}
    assert {record.key for record in batches.health.quarantine} == {folder.name for folder in folders[:2]}


def test_validate_sees_the_trajectory_and_raise_raises(clean, tmp_path):
    batches = batch_iter(pipeline(clean), 1, 1, 1, validate=lambda parts: parts[1]["camera"][0, 0] != 4)
    assert {trajectory for trajectory, _ in steps_in(batches)} == set(range(9)) - {4}
    synthetic(tmp_path, n=3, damage={1: "bad_json"})
    batches = batch_iter(pipeline(tmp_path), 1, 10, on_error="raise")
    with pytest.raises(ValueError, match="JSON"):
        list(batches)
    with pytest.raises(robustloader.LoaderError, match="ended with ValueError"):
        next(batches)


def test_too_little_data(tmp_path):
    folders = synthetic(tmp_path, n=4, damage={0: "bad_json", 1: "missing_mp4"})
    data = pipeline(tmp_path)
    with pytest.raises(ValueError, match=r"has 3 trajectories \(and 1 with a missing file.*batch_size is 4"):
        batch_iter(data, 4, 8)
    with pytest.raises(ValueError, match=r"(?s)batch_size is 3.*only 2 good trajectories.*not valid JSON"):
        next(batch_iter(data, 3, 8))
    with pytest.raises(ValueError, match="can't fill 1 rows of seq_len 5000"):
        next(batch_iter(data, 1, 5000))
    for folder in folders:
        shutil.rmtree(folder)
    with pytest.raises(ValueError, match="has no trajectories"):
        batch_iter(data, 1, 8)
    os.rmdir(data.data_dir)
    with pytest.raises(FileNotFoundError, match=NAVIGATE):
        batch_iter(data, 1, 8)


def test_wrong_arguments_and_a_missing_minerl(clean, monkeypatch):
    data = pipeline(clean)
    for arguments, options, error, text in [
        ((data, 0, 8), {}, ValueError, "batch_size must be"),
        ((data, 2, 1.5), {}, ValueError, "seq_len must be"),
        (("a/path", 2, 8), {}, TypeError, "minerl.data.make"),
        ((data, 2, 8), {"shuffle": True}, TypeError, "no option 'shuffle'.*num_workers"),
        ((data, 2, 8), {"on_error": "replace"}, ValueError, "never replaced"),
        ((data, 2, 8), {"retries": -1}, ValueError, "retries must be"),
    ]:
        with pytest.raises(error, match=text):
            batch_iter(*arguments, **options)
    monkeypatch.setitem(sys.modules, "minerl.data", None)
    with pytest.raises(ImportError, match="needs minerl"):
        batch_iter(data, 2, 8)


@pytest.mark.parametrize(("batch_size", "warnings"), [(1, 0), (8, 1)])
def test_one_warning_if_the_end_of_an_epoch_drops_many_steps(clean, batch_size, warnings, caplog):
    list(batch_iter(pipeline(clean), batch_size, 4, 3, seed=0))
    assert len(caplog.records) == caplog.text.count("a smaller batch_size loses less") == warnings


@pytest.mark.parametrize("ending", ["exhaustion", "break", "exception", "with"])
@pytest.mark.slow
def test_each_ending_leaves_no_process_and_prints_nothing(clean, ending, capfd, caplog):
    data, pids = pipeline(clean, workers=64), []

    def watched(batches):
        next(batches)
        pids.extend([batches.health.supervisor_pid, *batches.health.worker_pids])
        return batches

    capfd.readouterr()
    if ending == "with":
        with batch_iter(data, 1, 4) as batches:
            watched(batches)
    else:
        with contextlib.suppress(KeyError):
            for _ in watched(batch_iter(data, 1, 4, 2 if ending == "exhaustion" else -1)):
                if ending == "break":
                    break
                if ending == "exception":
                    raise KeyError
    assert len(pids) == 1 + min(64, len(os.sched_getaffinity(0)))
    wait_until(lambda: all(map(is_gone, pids)), 0)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


@pytest.mark.slow
def test_version_0_3_7(program, tmp_path):
    """`make test` installs it beside the environment, since it can't share one with 0.4.4."""
    old = Path(sys.prefix) / "minerl-0.3.7"
    assert old.is_dir()
    synthetic(tmp_path / "clean", n=6, version=3)
    synthetic(tmp_path / "damaged", n=6, version=3, damage={1: "truncated_npz", 2: "count_low", 3: "bad_name"})
    source = f"""
        import multiprocessing, sys
        multiprocessing.set_start_method("fork")  # its own pool has no way into this script otherwise
        sys.path.insert(0, {str(old)!r})
        from support import *
        np.int, np.float, np.bool = int, float, vars(np).get("bool", bool)  # it was written for a numpy with these
        import minerl
        def make(name):
            return minerl.data.DataPipeline(f"../{{name}}/{NAVIGATE}", "{NAVIGATE}", 1, 32, 32)
        assert "0.3.7" in minerl.__file__
        np.random.seed(1)
        expected = list(make("clean").batch_iter(2, 8, 2))
        assert_same(list(robustloader.minerl.batch_iter(make("clean"), 2, 8, 2, seed=1, num_workers=2)), expected)
        batches = robustloader.minerl.batch_iter(make("damaged"), 1, 8, 1)
        print(sorted({{int(batch[1]["camera"][0, 0, 0]) for batch in batches}}), len(batches.health.quarantine))
    """
    trainer = program(source)
    assert (trainer.finish(), trainer.out) == (0, "[0, 4, 5] 3\n"), trainer.err


def test_a_video_with_one_frame_fewer_than_its_header_and_metadata_claim(tmp_path, monkeypatch):
    """Damage to an mp4's index does this, with no complaint from the decoder."""
    import cv2

    folders = synthetic(tmp_path, n=2, steps=(50, 50), damage={0: "count_plus1"})
    capture = cv2.VideoCapture

    class Overstating:
        def __init__(self, path):
            self.video, self.extra = capture(path), folders[0].name in path

        def get(self, name):
            return self.video.get(name) + self.extra

        def __getattr__(self, name):
            return getattr(self.video, name)

    monkeypatch.setattr(cv2, "VideoCapture", Overstating)
    batches = batch_iter(pipeline(tmp_path), 1, 10, 1, retries=0)
    assert {trajectory for trajectory, _ in steps_in(batches)} == {1}
    assert "has 56 frames" in next(iter(batches.health.quarantine)).error


def test_other_folders_names_and_stray_files_blame_no_trajectory(tmp_path):
    root = tmp_path / "conv1_experiment"
    previews = synthetic(root, n=3)[0].parent / "previews"
    previews.mkdir()
    (previews / "a.mp4").touch()
    batches = batch_iter(pipeline(root), 1, 10, 1, on_error="raise", num_workers=None)
    assert {trajectory for trajectory, _ in steps_in(batches)} == {0, 1, 2}


def test_an_observation_that_most_trajectories_lack_is_still_missing(tmp_path):
    for folder in synthetic(tmp_path, n=3)[:2]:
        arrays = dict(np.load(folder / "rendered.npz"))
        del arrays["observation$inventory$dirt"]
        np.savez(folder / "rendered.npz", **arrays)
    assert {trajectory for trajectory, _ in steps_in(batch_iter(pipeline(tmp_path), 1, 10, 1, max_bad=2))} == {2}
