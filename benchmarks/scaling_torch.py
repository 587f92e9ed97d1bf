"""A worker of `scaling.py`: the same models under PyTorch DDP, with gloo and buckets of 4 MB."""

import functools
import itertools
import os
import sys

import torch
from torch import nn

from benchmarks.scaling_worker import CHANNELS, CLUSTER, ROWS, TOKENS, WIDTH, WORDS, measure


def dense(rows):
    stack = [layer for _ in range(12) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return [*stack, nn.Linear(1024, 10)], torch.rand(rows, 1024), torch.randint(10, (rows,))


def convolutional(rows):
    stack = []
    for number, (given, made) in enumerate(itertools.pairwise((3, *CHANNELS))):
        stack += [nn.Conv2d(given, made, 3, padding=1, bias=False), nn.BatchNorm2d(made), nn.ReLU()]
        if number % 2:
            stack.append(nn.MaxPool2d(2))
    stack += [nn.Flatten(), nn.Linear(4 * CHANNELS[-1], 10)]
    return stack, torch.rand(rows, 3, 32, 32), torch.randint(10, (rows,))


def transformer(rows):
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(4)]
    stack = [nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS), nn.Flatten(0, 1)]
    tokens = torch.randint(WORDS, (rows, TOKENS))
    return stack, tokens, tokens.flatten()


def trainer(name, shared):
    stack, x, y = globals()[name](ROWS[name])
    model = nn.Sequential(*stack)
    if shared:
        os.environ["GLOO_SOCKET_IFNAME"] = "link0"
        address, rank = CLUSTER["cluster"]["worker"][0], CLUSTER["task"]["index"]
        torch.distributed.init_process_group("gloo", f"tcp://{address}", world_size=2, rank=rank)
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
    optimizer = torch.optim.Adam(model.parameters())
    loss = nn.CrossEntropyLoss(ignore_index=0 if name == "transformer" else -100)

    def train(steps, after_step):
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            after_step()

    return train, sum(weight.numel() for weight in model.parameters())


if __name__ == "__main__":
    measure(functools.partial(trainer, sys.argv[1]))
