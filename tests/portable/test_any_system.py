"""What works on every system. These tests use nothing that only Linux has, and start workers by `spawn`."""

import io
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import robustloader

WITH_WORKERS = {"num_workers": 2, "multiprocessing_context": "spawn"}
PLAIN_DATA_ONLY = {"weights_only": True} if torch.__version__ >= "2.4" else {}
TorchLoader = torch.utils.data.DataLoader


class Files:
    """Each file holds a number. The samples are augmented from all three global generators."""

    def __init__(self, folder, count=24):
        self.paths = [folder / f"näme {number}.txt" for number in range(count)]
        for number, path in enumerate(self.paths):
            path.write_text(str(number))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, key):
        noise = random.random() + np.random.rand() + torch.rand(())
        text = self.paths[key].read_text()
        return int(text), noise, np.full((64, 64), key, np.float32)


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return robustloader.guarded(lambda key: 12 // (key - 7) and key, range(info.id, 12, info.num_workers))


def seeded(loader):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return loader


def values(batches):
    return [[field.tolist() for field in batch] for batch in batches]


def numbers(batches):
    return [number for batch in batches for number in batch[0].tolist()]


@pytest.mark.parametrize("options", [{}, {**WITH_WORKERS, "persistent_workers": True}], ids=["inline", "workers"])
def test_two_epochs_are_torchs(options, tmp_path):
    def two_epochs(kind):
        loader = seeded(kind(Files(tmp_path), 4, shuffle=True, **options))
        return values([*loader, *loader]), torch.rand(1).item()

    assert two_epochs(robustloader.DataLoader) == two_epochs(TorchLoader)


@pytest.mark.parametrize("options", [{}, WITH_WORKERS], ids=["inline", "workers"])
@pytest.mark.slow
def test_bad_files_are_quarantined_logged_and_remembered(options, tmp_path):
    dataset, logs = Files(tmp_path), tmp_path / "lögs"
    dataset.paths[9].write_text(""), dataset.paths[10].unlink()
    with robustloader.DataLoader(dataset, 4, on_error="skip", log_dir=logs, **options) as loader:
        assert numbers(loader) == [number for number in range(24) if number not in (9, 10)]
        assert [record.key for record in loader.health.quarantine] == [9, 10]
        assert loader.health.as_dict()["skipped"] == 2 and str(loader.health.diagnose())
    with robustloader.DataLoader(dataset, 4, log_dir=logs) as later:
        iter(later)
        assert [record.key for record in later.health.quarantine] == [9, 10]
    assert "näme 10.txt" in json.dumps(json.loads(command("report", logs, "--json")), ensure_ascii=False)


def command(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(os.path.dirname(robustloader.__file__))}
    return subprocess.check_output([sys.executable, "-m", "robustloader", *map(str, arguments)], env=environment)


@pytest.mark.slow
def test_a_guarded_stream_loses_only_its_bad_key():
    loader = robustloader.DataLoader(Numbers(), batch_size=None, on_error="skip", **WITH_WORKERS)
    assert sorted(loader) == [number for number in range(12) if number != 7]


@pytest.mark.slow
def test_seeded_samples_resume_with_other_workers(tmp_path):
    def make(**options):
        return seeded(robustloader.StatefulDataLoader(Files(tmp_path), 4, shuffle=True, seeding="sample", **options))

    expected, first, checkpoint = values(make()), make(), io.BytesIO()
    batches = iter(first)
    before = values([next(batches), next(batches)])
    torch.save(first.state_dict(), checkpoint)
    second = make(**WITH_WORKERS)
    second.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), **PLAIN_DATA_ONLY))
    assert before + values(second) == expected


@pytest.mark.slow
def test_a_shared_list_reaches_the_workers():
    rows = [{"name": f"row {number}"} for number in range(6)]
    loader = robustloader.DataLoader(robustloader.SharedList(rows), batch_size=None, **WITH_WORKERS)
    assert list(loader) == rows
