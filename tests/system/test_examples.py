"""The examples run, and so does the package once installed elsewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_distributed import torchrun

pytestmark = pytest.mark.extras
ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0 and "(check: " not in result.stdout + result.stderr, result.stdout + result.stderr
    return result.stdout


def assert_digits_were_learnt(output):
    assert len(output.splitlines()) <= 32 and max(map(len, output.splitlines())) <= 120
    assert output.count("would end the run") == 5
    assert "5 samples in quarantine" in output and "4 worker restarts" in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 90


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "robustloader", copy / "robustloader", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_the_demo_runs_on_an_installed_copy(origin, source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--isolated"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("robustloader-*-py3-none-any.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "-m", "all")
        package = f"git+{source.as_uri()}"
    site = tmp_path / "site"
    run(*pip, "install", *offline, "--target", site, package)
    elsewhere = {"cwd": site.parent, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert (site / "robustloader" / "py.typed").exists()
    assert run(sys.executable, "-c", "import robustloader; print(robustloader.__file__)", **elsewhere).startswith(
        str(site)
    )
    assert_digits_were_learnt(run(sys.executable, shutil.copy(ROOT / "examples" / "digits.py", tmp_path), **elsewhere))


@pytest.mark.slow
def test_replay_buffers():
    output = run(sys.executable, ROOT / "examples" / "replay_buffers.py")
    inline, workers, empty, partly_empty, killed = output.split("\n\n")
    for case in (inline, workers):
        assert "1-17.replay" in case and "Sampled 199 of the 199" in case
    assert "Raised ValueError: high <= 0" in empty
    assert "Raised TooManyBadSamples" in partly_empty
    story = ["will be reached in", "killed by SIGKILL", "come from {0}.", "is not exact", "come from {0, 1}."]
    assert sorted(story, key=killed.index) == story


@pytest.mark.slow
def test_point_clouds():
    done = subprocess.run([sys.executable, ROOT / "examples" / "point_clouds.py"], capture_output=True, text=True)
    assert done.returncode == 0 and all(word in done.stderr.splitlines()[0] for word in ("xyz", "1200", "1250"))
    assert float(done.stdout.splitlines()[0].split()[-1]) < 0.01


@pytest.mark.slow
def test_minerl_cloning():
    *quarantine, result = run(sys.executable, ROOT / "examples" / "minerl_cloning.py").splitlines()
    first, last = map(float, re.search(r"loss from (\S+) to (\S+)", result).groups())
    assert len(quarantine) == 5 and last < first / 10


@pytest.mark.timeout(300)  # it takes half a minute of CPU time, and shares the cores with other tests
@pytest.mark.slow
def test_episodes():
    done = subprocess.run([sys.executable, ROOT / "examples" / "episodes.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "(check: " not in done.stderr, done.stderr[-3000:]
    losses = re.findall(r"loss from (\S+) to (\S+)", done.stdout)
    assert len(losses) == 2 and all(float(last) < float(first) / 3 for first, last in losses)
    assert "times as long" in done.stdout
    assert len(re.findall("^WARNING ", done.stderr, re.MULTILINE)) <= 10
    assert "episode_005.hdf5" in done.stderr and "episode_017.mp4" in done.stderr


@pytest.mark.slow
def test_ddp():
    output = run(sys.executable, *torchrun(2), ROOT / "examples" / "ddp.py")
    assert output.count("48 steps, weights [2.0, -3.0, 0.5]") == 2
    assert "2 samples in quarantine (1 error, 1 crash)" in output and "SIGKILL" in output
