"""Clones a behaviour from robot episodes in HDF5 and MP4 files: first intact, then with one file of each cut short.

The episodes are made up. A gripper, drawn as a square, moves to the middle of the camera's view.
Every frame of a damaged episode is a bad sample, so `max_bad` has to allow for whole episodes.
"""

import bisect
import itertools
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import av
import h5py
import numpy as np
import torch

from robustloader import DataLoader

EPISODES, SIDE, CROP, FPS = 24, 64, 56, 30


def write_episode(stem, rng):
    """States and actions go in HDF5, and the camera in a video beside it. Returns the number of frames."""
    length = int(rng.integers(200, 300))
    positions = rng.uniform(-1, 1, 2) * np.linspace(1, 0, length)[:, None]
    with h5py.File(stem.with_suffix(".hdf5"), "w") as file:
        file["observations/qpos"] = (positions + rng.normal(0, 0.2, positions.shape)).astype(np.float32)
        file["action"] = -positions.astype(np.float32)
    with av.open(str(stem.with_suffix(".mp4")), "w") as video:
        stream = video.add_stream("mpeg4", rate=FPS, options={"g": "4"})  # frequent key frames, for quick seeks
        stream.width = stream.height = SIDE
        for row, column in (SIDE / 2 + 20 * positions).astype(int):
            image = np.full((SIDE, SIDE, 3), 40, np.uint8)
            image[row - 6 : row + 6, column - 6 : column + 6] = (230, 120, 30)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        video.mux(stream.encode())
    return length


def read_frame(path, index):
    with av.open(str(path)) as video:
        stream = video.streams.video[0]
        stream.thread_count = 1
        timestamp = round(index / FPS / stream.time_base)
        video.seek(timestamp, stream=stream)
        for frame in video.decode(stream):
            if frame.pts >= timestamp:
                return frame.to_ndarray(format="rgb24")
    raise IndexError(f"{path} has no frame {index}")


class Frames(torch.utils.data.Dataset):
    """A sample is one frame of one episode."""

    def __init__(self, stems, lengths):
        self.stems = stems
        self.starts = [0, *itertools.accumulate(lengths)]

    def __len__(self):
        return self.starts[-1]

    def __getitem__(self, index):
        episode = bisect.bisect(self.starts, index) - 1
        stem, step = self.stems[episode], index - self.starts[episode]
        with h5py.File(stem.with_suffix(".hdf5"), "r") as file:
            state, action = file["observations/qpos"][step], file["action"][step]
        image = read_frame(stem.with_suffix(".mp4"), step)
        top, left = np.random.randint(SIDE - CROP + 1, size=2)
        image = torch.from_numpy(image[top : top + CROP, left : left + CROP]).permute(2, 0, 1) / 255
        return {"image": image * np.random.uniform(0.8, 1.2), "state": state, "action": action}


def train_one_epoch(dataset, name):
    """Returns the seconds that it took."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3 * 7 * 7 + 2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2, max_bad=0.15)
    began, losses = time.monotonic(), []
    for batch in loader:
        features = torch.cat([torch.nn.functional.avg_pool2d(batch["image"], 8).flatten(1), batch["state"]], 1)
        loss = torch.nn.functional.mse_loss(model(features), batch["action"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    seconds = time.monotonic() - began
    print(f"{name}: {seconds:.1f} s, loss from {losses[0]:.3f} to {np.mean(losses[-10:]):.3f}\n  {loader.health}")
    return seconds


def main():
    logging.basicConfig(format="%(levelname)s %(message)s")
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder, f"episode_{number:03}") for number in range(EPISODES)]
        dataset = Frames(stems, [write_episode(stem, rng) for stem in stems])
        print(f"{EPISODES} episodes, {len(dataset)} frames.")
        clean = train_one_epoch(dataset, "Clean epoch")
        for path in (stems[5].with_suffix(".hdf5"), stems[17].with_suffix(".mp4")):
            os.truncate(path, path.stat().st_size // 2)
            print(f"Cut short: {path.name}")
        damaged = train_one_epoch(dataset, "Damaged epoch")
    print(f"The damaged epoch took {damaged / clean:.2f} times as long.")


if __name__ == "__main__":
    sys.exit(main())
