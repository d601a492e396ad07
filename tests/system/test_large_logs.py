"""Reading a long event log, which takes too long for a unit test."""

import json
import shutil
import tracemalloc

import pytest
from old_files import EVENTS

from robustloader._tools.report.tally import Tally


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path):
    """Every event has a rank, process, cause and key of its own, which is the worst case."""
    template = json.loads(EVENTS.read_bytes().splitlines()[0])

    def peak(events):
        shutil.rmtree(tmp_path), tmp_path.mkdir()
        with open(tmp_path / "a.jsonl", "w") as file:
            for at in range(events):
                unique = {"time": at, "rank": at, "key": at, "process": str(at), "details": {"cause": f"{at}.py"}}
                print(json.dumps({**template, **unique, "kind": ("quarantine", "vitals")[at % 3 == 0]}), file=file)
        tracemalloc.start()
        try:
            assert Tally(str(tmp_path)).events == events
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24_000) < 1.2 * peak(9_000)
