"""Trains a classifier through damaged files and killed workers, after showing torch's loader fail on them.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

import logging
import os
import pickle
import random
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

from robustloader import DataLoader

EPOCHS, HELD_OUT = 12, 360


class Digits(torch.utils.data.Dataset):
    def __init__(self, paths, noise=0.0):
        self.paths, self.noise = paths, noise

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            record = pickle.load(file)
        if record is None:
            return None
        image = record["image"].repeat(2, 0).repeat(2, 1) / 16  # at 16 x 16, a batch is large enough for the arena
        return (image + np.random.normal(0, self.noise, image.shape)).astype(np.float32), record["label"]


def write_digits(folder):
    digits = load_digits()
    paths = [folder / f"digit{index:04}.pkl" for index in range(len(digits.target))]
    for path, image, label in zip(paths, digits.images, digits.target):
        path.write_bytes(pickle.dumps({"image": image, "label": int(label)}))
    random.Random(0).shuffle(paths)
    return paths[HELD_OUT:], paths[:HELD_OUT]


def damage(paths):
    for path in (paths[100], paths[900]):
        path.write_bytes(bytes(path.stat().st_size))
    for path in (paths[300], paths[1100]):
        os.truncate(path, path.stat().st_size // 2)
    paths[500].write_bytes(pickle.dumps(None))


def show_torch_failing(dataset):
    batches = iter(torch.utils.data.DataLoader(dataset, batch_size=64, num_workers=2))
    for index in range(len(batches)):
        try:
            next(batches)
        except Exception as error:
            print(f"  batch {index} would end the run: {str(error).strip().splitlines()[-1]}")
    next(batches, None)  # lets it stop its workers


def train(loader):
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(256, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(EPOCHS):
        for step, (images, labels) in enumerate(loader):
            if epoch % 3 == 1 and step == 8:
                os.kill(loader.health.worker_pids[epoch % 2], signal.SIGKILL)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model


def accuracy(model, dataset):
    exact = DataLoader(dataset, batch_size=64, max_bad=0)  # an evaluation must not count substitutes
    with torch.no_grad():
        return sum((model(images).argmax(1) == labels).sum().item() for images, labels in exact) / len(dataset)


def print_incident(event):
    if event.kind == "quarantine":
        print(f"  sample {event.key} is bad. {event.message.rpartition('. ')[2]}")
    elif event.kind == "restart":
        print(f"  worker {event.worker} was killed. {event.message.rpartition('. ')[2]}")


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.getLogger("robustloader").setLevel(logging.ERROR)  # print_incident shows them in short
    with tempfile.TemporaryDirectory() as folder:
        training, held_out = write_digits(Path(folder))
        damage(training)
        print(f"{len(training)} handwritten digits (Alpaydin and Kaynak, UCI), one pickle each. 5 are damaged.")
        dataset = Digits(training, noise=0.05)

        print("\ntorch.utils.data.DataLoader:")
        show_torch_failing(dataset)

        print(f"\nrobustloader.DataLoader, for {EPOCHS} epochs, while workers are killed:")
        loader = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2, on_event=print_incident)
        model = train(loader)

        print("\nQuarantine:")
        for record in sorted(loader.health.quarantine, key=lambda record: record.key):
            print(f"  {record.key:5} {record.reason:6} {record.error.replace(folder + os.sep, '')}")
        print("\n" + str(loader.health).partition(". Bad:")[0])
        print(f"Held-out accuracy: {accuracy(model, Digits(held_out)):.1%}")


if __name__ == "__main__":
    sys.exit(main())
