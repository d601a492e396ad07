"""A real Ultralytics training run on made-up pictures. `make test-recipes` runs it."""

import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from commands import command
from PIL import Image, ImageFont
from test_recipes import RECIPES

TRAIN = """
import pathlib, sys, torch
from ultralytics import YOLO, settings

def spoil(trainer):
    for path in sys.argv[2:]:
        pathlib.Path(path).write_bytes(b"no picture")

if __name__ == "__main__":
    settings.update(sync=False)
    model = YOLO("yolo11n.yaml")
    # On a CPU it would take no workers.
    model.add_callback("on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", 2))
    model.add_callback("on_pretrain_routine_end", spoil)
    size = {"epochs": 3, "close_mosaic": 1, "imgsz": 64, "batch": 4, "nbs": 4}
    model.train(data=sys.argv[1], **size, mosaic=float(not sys.argv[2:]), plots=False, amp=False, project="runs")
    torch.save(model.trainer.model.state_dict(), "weights.pt")
    print("folder:", pathlib.Path.cwd())
"""
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def env(tmp_path):
    """Writes the data and the settings too."""
    rng = np.random.default_rng(0)
    for split, size in (("train", 32), ("val", 16)):
        for kind in ("images", "labels"):
            (tmp_path / kind / split).mkdir(parents=True)
        for number in range(size):
            Image.fromarray(rng.integers(0, 255, (80, 96, 3), np.uint8)).save(
                tmp_path / f"images/{split}/{number:02}.jpg"
            )
            (tmp_path / f"labels/{split}/{number:02}.txt").write_text(f"{number % 2} 0.5 0.5 0.4 0.3\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images/train\nval: images/val\nnames: [a, b]\n")
    (tmp_path / "settings/Ultralytics").mkdir(parents=True)
    (tmp_path / "settings/Ultralytics/Arial.ttf").write_bytes(ImageFont.load_default(10).font_bytes)  # or it is fetched
    return {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path / "settings")}


@pytest.fixture
def train(tmp_path, program, env):
    def run(*spoiled, launcher=()):
        before = set(psutil.Process().children(recursive=True))
        job = program(TRAIN, tmp_path / "data.yaml", *spoiled, launcher=launcher, env=env)
        assert job.finish() == 0, job.err
        assert not set(psutil.Process().children(recursive=True)) - before
        return job, torch.load(job.out.rpartition("folder: ")[2].strip() + "/weights.pt")

    return run


def protected(tmp_path):
    return ["-m", "robustloader", "run", "--log-dir", tmp_path / "logs"]


def test_the_recipe(tmp_path, env):
    env = {**os.environ, **env, "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    subprocess.run(["yolo", "settings", "sync=False"], env=env, check=True)
    small = ["imgsz=64", "batch=4", "plots=False", "amp=False", f"project={tmp_path}"]
    subprocess.run([*RECIPES["Ultralytics"].split(), *small], cwd=tmp_path, env=env, check=True)
    assert command("report", tmp_path / "logs", "--json").json["outcome"] == "clean"
    assert (tmp_path / "train/weights/last.pt").exists()


def test_the_weights_are_torchs_and_nothing_more_is_printed(train, tmp_path):
    (plain, theirs), (job, ours) = train(), train(launcher=protected(tmp_path))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs) and ours.keys() == theirs.keys()
    assert "robustloader" not in job.err and "rank 0" not in job.err, job.err
    assert len(job.err.splitlines()) == len(plain.err.splitlines())
    report = command("report", tmp_path / "logs", "--json").json
    assert report["outcome"] == "clean" and "early" not in report["likely_cause"]


def test_the_report_keeps_training_and_validation_apart(train, tmp_path):
    spoiled = [tmp_path / "images/train/30.jpg", tmp_path / "images/val/15.jpg"]
    train(*spoiled, launcher=protected(tmp_path))
    report = command("report", tmp_path / "logs", "--json").json
    files = [{each["file"] for each in group["samples"]} for group in report["incidents"] if group["loader"]]
    assert {frozenset(each) for each in files} == {frozenset([str(path)]) for path in spoiled}
    assert report["outcome"] == "survived" and "early" not in report["likely_cause"]
    assert command("report", tmp_path / "logs", "--bad-files").out.split() == list(map(str, spoiled))
