"""Behaviour cloning from damaged MineRL trajectories. docs/minerl.md says how to install minerl.

The data is synthetic: each frame carries a stamp from which the camera action can be worked out, so
the policy learns only if frames and actions are in step.
"""

import logging
import tempfile

import minerl
import torch
from minerl_dataset import make_dataset

import robustloader

ENV = "MineRLNavigateDense-v0"
DAMAGE = {2: "truncated_mp4", 5: "missing_meta", 9: "count_low", 14: "short_action", 20: "bad_json"}


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.getLogger("robustloader").setLevel(logging.ERROR)  # the quarantine is printed below
    policy = torch.nn.Sequential(torch.nn.AvgPool2d(8), torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    losses = []
    with tempfile.TemporaryDirectory() as root:
        make_dataset(root, ENV, n=24, steps=(80, 120), damage=DAMAGE)
        data = minerl.data.make(ENV, data_dir=root, num_workers=2)
        data.processing_pool.terminate()  # minerl starts it and never uses it

        with robustloader.minerl.batch_iter(data, 4, 8, num_epochs=15, seed=0) as batches:
            for obs, action, _reward, _next_obs, _done in batches:
                frames = torch.from_numpy(obs["pov"]).flatten(0, 1).permute(0, 3, 1, 2) / 255 - 0.5
                camera = torch.from_numpy(action["camera"]).flatten(0, 1) / 100
                loss = torch.nn.functional.mse_loss(policy(frames), camera)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())

    for record in sorted(batches.health.quarantine, key=lambda record: record.key):
        print(f"{record.key}: {record.error}")
    print(f"{len(losses)} steps; loss from {sum(losses[:20]) / 20:.4f} to {sum(losses[-20:]) / 20:.4f}")


if __name__ == "__main__":
    main()
