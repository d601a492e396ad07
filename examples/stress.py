"""Checks the five promises on a dataset, as `robustloader stress examples/stress.py:Spirals --compare` does."""

import sys

import torch

import robustloader


class Spirals(torch.utils.data.Dataset):
    """Put your own dataset here."""

    def __len__(self):
        return 500

    def __getitem__(self, index):
        angle = torch.linspace(0, 6, 64) + index
        return torch.stack([angle.cos(), angle.sin()]) + 0.1 * torch.randn(2, 64), index % 10


def main(duration=20, compare=True):
    result = robustloader.stress(Spirals(), seed=0, duration=duration, compare=compare)
    print(result)
    return 0 if result.ok else 1


if __name__ == "__main__":
    sys.exit(main())
