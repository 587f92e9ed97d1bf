"""A worker of `scaling.py`: the same models under PyTorch DDP with gloo.

It has fused Adam, gradients that are views of their buckets of 4 MB, and images with channels last.
"""

import itertools
import os

import torch
from torch import nn

from benchmarks.scaling_models import CLASSES, Convolutional, Dense, Transformer
from benchmarks.scaling_worker import CLUSTER, measure


def dense(sizes):
    stack = []
    for inputs, outputs in itertools.pairwise(sizes.widths):
        stack += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    model = nn.Sequential(*stack, nn.Linear(sizes.widths[-1], CLASSES))
    return model, torch.rand(sizes.rows, sizes.widths[0]), torch.randint(CLASSES, (sizes.rows,))


def convolutional(sizes):
    stack, pixels = [], sizes.pixels
    for number, (inputs, outputs) in enumerate(itertools.pairwise((3, *sizes.channels))):
        stack.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        stack += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        if number % 2:
            stack.append(nn.MaxPool2d(2))
            pixels //= 2
    model = nn.Sequential(*stack, nn.Flatten(), nn.Linear(pixels**2 * sizes.channels[-1], CLASSES))
    images = torch.rand(sizes.rows, 3, sizes.pixels, sizes.pixels)
    model, images = (each.to(memory_format=torch.channels_last) for each in (model, images))
    return model, images, torch.randint(CLASSES, (sizes.rows,))


def transformer(sizes):
    width = sizes.width
    stack = [nn.Embedding(sizes.words, width)]
    for _ in range(sizes.blocks):
        stack.append(nn.TransformerEncoderLayer(width, sizes.heads, 4 * width, batch_first=True))
    tokens = torch.randint(sizes.words, (sizes.rows, sizes.tokens))
    model = nn.Sequential(*stack, nn.Linear(width, sizes.words), nn.Flatten(0, 1))
    return model, tokens, tokens.flatten()


BUILDERS = {Dense: dense, Convolutional: convolutional, Transformer: transformer}


def trainer(sizes, shared):
    model, x, y = BUILDERS[type(sizes)](sizes)
    if shared:
        model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=4, gradient_as_bucket_view=True
        )
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    loss = nn.CrossEntropyLoss(ignore_index=0 if isinstance(sizes, Transformer) else -100)

    def train(steps, after_step):
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            after_step()

    return train, sum(weight.numel() for weight in model.parameters())


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # As TensorFlow does.
    if CLUSTER:
        os.environ["GLOO_SOCKET_IFNAME"] = "link0"
        address, rank = CLUSTER["cluster"]["worker"][0], CLUSTER["task"]["index"]
        torch.distributed.init_process_group("gloo", f"tcp://{address}", world_size=2, rank=rank)
    measure(trainer)
