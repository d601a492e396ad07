"""A short stress run for systems on which `robustloader stress` can't run, since it forks."""

import errno
import faulthandler
import os
import random
import time

import numpy as np
import psutil
import pytest
import torch

import robustloader

LENGTH = 400
PASSING = ["error"] * 20 + ["outage"] * 3 + ["segfault"] * 2 + ["exit"]
LASTING = {"raises": "error", "none": "none"}
KILLS = 2
METHOD = "fork" if psutil.LINUX else "spawn"  # which saves a minute of imports


class Faulty:
    """Each passing fault happens once, after the sample's draws. A file in `folder` records that it has."""

    def __init__(self, folder, faults):
        self.folder, self.faults = folder, faults

    def __len__(self):
        return LENGTH

    def __getitem__(self, key):
        sample = key, torch.randn(1).expand(128, 64) + random.random() + np.random.rand()
        fault, mark, outage = self.faults.get(key), self.folder / str(key), self.folder / "outage"
        if fault in PASSING and not mark.exists():
            mark.touch()
            self.strike(fault, outage)
        if self.faults and outage.exists() and time.time() < outage.stat().st_mtime + 0.3:
            raise OSError(errno.EIO, "the storage is down")
        if fault == "raises":
            raise ValueError("this sample is broken")
        return None if fault == "none" else sample

    def strike(self, fault, outage):
        if fault == "error":
            raise RuntimeError("this try failed")
        if fault == "segfault":
            faulthandler._sigsegv()
        if fault == "exit":
            os._exit(3)
        outage.touch()


def by_key(batches):
    return [(key, image.numpy().tobytes()) for keys, images in batches for key, image in zip(keys.tolist(), images)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("has_bad_samples", [False, True])
@pytest.mark.slow
def test_faults_of_every_kind_cost_only_the_bad_samples(has_bad_samples, tmp_path):
    """A bad sample shifts its worker's later draws, unless each sample has its own seed."""
    rng = random.Random(has_bad_samples)
    kinds = PASSING + list(LASTING) * 4 * has_bad_samples
    faults = dict(zip(rng.sample(range(40, LENGTH), len(kinds)), kinds))
    bad = {key: LASTING[kind] for key, kind in faults.items() if kind in LASTING}

    def load(kind, faults, workers=2, **options):
        context, generator = METHOD if workers else None, torch.Generator().manual_seed(0)
        dataset = Faulty(tmp_path, faults)
        return kind(dataset, 4, num_workers=workers, multiprocessing_context=context, generator=generator, **options)

    seeding = "sample" if has_bad_samples else "worker"
    clean = load(robustloader.DataLoader, {}, 0, seeding=seeding) if bad else load(torch.utils.data.DataLoader, {})
    expected = [each for each in by_key(clean) if each[0] not in bad]
    kills, batches = rng.sample(range(LENGTH // 8), KILLS), []
    with load(robustloader.DataLoader, faults, seeding=seeding, on_error="skip", prefetch_factor=2) as loader:
        for batch in loader:
            batches.append(batch)
            if len(batches) - 1 in kills:
                kill_a_living_one(loader.health.worker_pids)
        assert by_key(batches) == expected
        assert {record.key: record.reason for record in loader.health.quarantine} == bad
        assert loader.health.restarts > 3
    assert all((tmp_path / str(key)).exists() for key in faults.keys() - bad.keys())


def kill_a_living_one(pids):
    for pid in pids:
        try:
            return psutil.Process(pid).kill()
        except (psutil.NoSuchProcess, psutil.AccessDenied):  # Windows gives the second for one that is exiting
            continue
