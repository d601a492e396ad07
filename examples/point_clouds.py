"""A replay buffer's `sample()` as a dataset, through a generator function.

A few point clouds have 1,200 points in place of 1,250. The loader names the odd field, and training goes on.
"""

import itertools
import logging

import numpy as np
import torch

from robustloader import DataLoader


class ReplayBuffer:
    def __init__(self, steps=2000):
        rng = np.random.default_rng(0)
        self.targets = rng.normal(size=(steps, 3)).astype(np.float32)
        sizes = np.where(np.arange(steps) % 500 == 7, 1200, 1250)
        self.clouds = [
            target + rng.normal(size=(size, 3)).astype(np.float32) for target, size in zip(self.targets, sizes)
        ]

    def sample(self):
        step = np.random.randint(len(self.clouds))
        return {"obs": {"xyz": self.clouds[step]}, "action": self.targets[step]}


buffer = ReplayBuffer()


def transitions():
    while True:
        yield buffer.sample()


def main():
    logging.basicConfig(format="log: %(message).200s")
    torch.manual_seed(0)
    policy = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(policy.parameters(), 0.1)
    with DataLoader(transitions, batch_size=32, num_workers=2) as loader:
        for batch in itertools.islice(loader, 200):
            loss = (policy(batch["obs"]["xyz"].mean(1)) - batch["action"]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"Loss after 200 steps: {loss.item():.4f}")
    print(loader.health)
    print(loader.health.diagnose())


if __name__ == "__main__":
    main()
