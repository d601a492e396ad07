"""A rank's share of the cores."""

import pytest
import torch
from support import V2_MOUNT, lay_out

from robustloader._platform.limits import cpu_quota
from robustloader._tuning import cpus
from robustloader._tuning.cpus import Cores


@pytest.mark.parametrize(
    ("cores", "share"),
    [
        (Cores(64, 64, None, 8, False), 8),
        (Cores(64, 8, None, 8, True), 8),
        (Cores(64, 8, None, 8, False), 1),
        (Cores(64, 32, None, 8, True), 8),
        (Cores(64, 64, 12.0, 8, False), 1.5),
    ],
)
def test_the_share(cores, share):
    assert cores.share == share


@pytest.mark.parametrize(("name", "value"), [("LOCAL_WORLD_SIZE", "4"), ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")])
def test_the_ranks_on_this_host(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert cpus.cores().ranks == 4


def test_a_quota_of_either_version(tmp_path):
    v2 = {"proc/self/cgroup": "0::/pod/app", "proc/self/mountinfo": V2_MOUNT}
    limits = {"sys/fs/cgroup/pod/cpu.max": "250000 100000", "sys/fs/cgroup/pod/app/cpu.max": "max 100000"}
    assert cpu_quota(lay_out(tmp_path / "2", {**v2, **limits})) == 2.5
    mount = "40 36 0:36 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
    v1 = {"proc/self/cgroup": "3:cpu,cpuacct:/", "proc/self/mountinfo": mount}
    for quota, cores in ((50000, 0.5), (-1, None)):
        limits = {
            f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{name}_us": value
            for name, value in (("quota", quota), ("period", 100000))
        }
        assert cpu_quota(lay_out(tmp_path / "1", {**v1, **limits})) == cores


SRUN = {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}


def test_one_task_that_starts_all_the_ranks(monkeypatch):
    for name, value in {**SRUN, "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 16)
    assert cpus.cores().ranks == 8
