"""Trains on two ranks, one of which has bad samples and has its workers killed.

torchrun --master_addr=127.0.0.1 --nproc_per_node=2 examples/ddp.py
"""

import logging
import os
import signal

import torch
import torch.distributed as dist

from robustloader import DataLoader

TRUE_WEIGHTS = torch.tensor([2.0, -3.0, 0.5])


class Measurements(torch.utils.data.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        if index == 33:
            raise OSError("this record is unreadable")
        if index == 71:
            os.abort()  # as a decoder written in C might
        inputs = torch.randn(3)
        return inputs, inputs @ TRUE_WEIGHTS


def print_incident(event):
    if event.kind in ("quarantine", "restart"):
        print(event.message, flush=True)


def main():
    dist.init_process_group("gloo")
    logging.getLogger("robustloader").setLevel(logging.ERROR)  # print_incident shows them, without tracebacks
    dataset = Measurements()
    sampler = torch.utils.data.DistributedSampler(dataset, shuffle=False)
    loader = DataLoader(dataset, batch_size=16, sampler=sampler, num_workers=2, on_event=print_incident)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    steps = 0
    for _ in range(3):
        for inputs, targets in loader:
            if dist.get_rank() == 1 and steps % 20 == 5:
                os.kill(loader.health.worker_pids[0], signal.SIGKILL)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs).squeeze(1), targets).backward()
            optimizer.step()
            steps += 1
    weights = [round(weight, 2) for weight in model.module.weight.flatten().tolist()]
    print(f"rank {dist.get_rank()}: {steps} steps, weights {weights}; {loader.health}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
