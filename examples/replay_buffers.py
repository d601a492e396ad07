"""Three ways in which a replay buffer ends a reinforcement-learning run, and what happens instead.

A: one file of an endless sampler is zeroed.  B: the buffer is empty.  C: a worker that holds the
only copy of its episodes grows until it is killed.
"""

import itertools
import logging
import os
import pickle
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from robustloader import DataLoader, TooManyBadSamples


class DiskBuffer(IterableDataset):
    """Samples a task, then one of its transitions, for ever."""

    def __init__(self, folder, counts):
        self.tasks = [[folder / f"{task}-{step}.replay" for step in range(count)] for task, count in enumerate(counts)]
        for number, path in enumerate(itertools.chain(*self.tasks)):
            path.write_bytes(pickle.dumps({"number": number, "obs": np.zeros(8, np.float32)}))

    def __iter__(self):
        while True:
            paths = random.choice(self.tasks)
            with open(paths[np.random.randint(len(paths))], "rb") as file:
                yield pickle.load(file)


class MemoryBuffer(IterableDataset):
    """Each worker takes its share of the episodes into memory, and deletes their files."""

    def __init__(self, folder):
        self.folder, self.episodes, self.draws = folder, [], 0

    def __iter__(self):
        worker = get_worker_info().id
        while True:
            if self.draws % 1000 == 0:
                for path in sorted(self.folder.glob(f"*-{worker}.npy")):
                    self.episodes.append(np.load(path))
                    path.unlink()
            self.draws += 1
            episode = random.choice(self.episodes)
            yield worker, episode[np.random.randint(len(episode))]


def write_episode(folder, worker):
    draft = folder / "draft.npy"
    np.save(draft, np.random.default_rng().random((250_000, 8), np.float32))  # 8 MB
    draft.rename(folder / f"{time.time_ns()}-{worker}.npy")


def zeroed_file(folder, workers):
    buffer = DiskBuffer(folder, [100, 100])
    buffer.tasks[1][17].write_bytes(bytes(200))
    with DataLoader(buffer, batch_size=16, num_workers=workers) as loader:
        seen = {number for batch in itertools.islice(loader, 200) for number in batch["number"].tolist()}
    print(f"Sampled {len(seen)} of the 199 good transitions. Bad files: {len(loader.health.quarantine)}.")


def empty_buffer(folder, counts):
    try:
        for _ in DataLoader(DiskBuffer(folder, counts), batch_size=16, num_workers=2):
            pass
    except (ValueError, TooManyBadSamples) as error:
        print(f"Raised {type(error).__name__}: {str(error).splitlines()[0]}")


def killed_worker(folder):
    """The budget stands in for the machine's memory, and `os.kill` for the kernel."""
    kinds = []
    loader = DataLoader(
        MemoryBuffer(folder),
        256,
        num_workers=2,
        memory_budget="600MiB",
        on_event=lambda event: kinds.append(event.kind),
    )
    write_episode(folder, 0), write_episode(folder, 1)
    batches = iter(loader)

    def train(steps):
        served_by = set()
        for workers, _ in itertools.islice(batches, steps):
            served_by.add(int(workers[0]))
            time.sleep(0.01)
        return served_by

    while "memory" not in kinds:
        write_episode(folder, 0), write_episode(folder, 1)
        train(20)
    while list(folder.glob("*-1.npy")):
        train(2)
    os.kill(loader.health.worker_pids[1], signal.SIGKILL)
    train(10)
    print(f"With no episode for the new worker, batches come from {train(50)}.")
    write_episode(folder, 1)
    while 1 not in train(2):
        pass
    print(f"Once it has one, they come from {train(50)}.")
    loader.close()


class FirstOfEachKind(logging.Filter):
    def filter(self, record):
        record.msg, record.args = record.getMessage().splitlines()[0], ()
        return "of this kind" not in record.msg


def main():
    handler = logging.StreamHandler(sys.stdout)
    handler.addFilter(FirstOfEachKind())
    handler.setFormatter(logging.Formatter("  log: %(message)s"))
    logging.getLogger("robustloader").addHandler(handler)
    for title, case, *arguments in (
        ("A. A zeroed file, with no workers", zeroed_file, 0),
        ("A. A zeroed file, with 2 workers", zeroed_file, 2),
        ("B. An empty buffer", empty_buffer, [0, 0]),
        ("B. Only one task of three has data", empty_buffer, [50, 0, 0]),
        ("C. A worker is killed with its episodes", killed_worker),
    ):
        print(f"\n{title}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            case(Path(folder), *arguments)


if __name__ == "__main__":
    main()
