"""The CPU time of batches that the trainer makes itself."""

import pytest

from robustloader._tuning import stopwatch


@pytest.mark.parametrize("stalls", [(), (200,), (201,), range(100, 1000, 50)])
def test_quick_batches_share_readings_and_neither_steps_nor_stalls_count_as_cpu(stalls, monkeypatch):
    clock = {"cpu": 0.0, "readings": 0}

    def process_time():
        clock["readings"] += 1
        return clock["cpu"]

    monkeypatch.setattr(stopwatch, "process_time", process_time)
    batch_cpu, total = stopwatch._BatchCpu(), 0.0
    for batch in range(1000):
        batch_cpu.start()
        work = 0.0016 if batch % 7 == 3 else 0.0009
        clock["cpu"] += work
        total += batch_cpu.stop(5.0 if batch in stalls else work)
        clock["cpu"] += 0.01  # the training step
    assert total == pytest.approx(1.0, abs=0.08 if stalls else 0.001)
    assert len(stalls) > 1 or clock["readings"] < 600
