"""The sizes of the models in `scaling.py`. Widths vary, so that no figure rests on one kernel."""

from typing import NamedTuple

CLASSES = 10


class Dense(NamedTuple):
    """Dense layers with ReLU. `rows` is a worker's, and the first width is the input's."""

    rows: int
    widths: tuple[int, ...]


class Convolutional(NamedTuple):
    """3x3 convolutions with BatchNorm and ReLU, and pooling after every second one."""

    rows: int
    pixels: int
    channels: tuple[int, ...]


class Transformer(NamedTuple):
    """Encoder blocks with dropout, and a loss that leaves out padding."""

    rows: int
    tokens: int
    words: int
    width: int
    heads: int
    blocks: int


MODELS = {
    "dense-wide": Dense(256, (1000, 1536, 2000, 1280, 1792, 1200, 1024, 600)),
    "dense-deep": Dense(512, (400, *(640, 500, 896, 384) * 4)),
    "conv-deep": Convolutional(32, 32, (32, 32, 64, 64, 128, 128, 256, 256)),
    "conv-wide": Convolutional(16, 40, (48, 80, 112, 160, 224, 400)),
    "transformer-deep": Transformer(8, 96, 3000, 192, 3, 6),
    "transformer-wide": Transformer(8, 128, 4000, 384, 6, 2),
}
TINY_MODELS = {
    "dense-tiny": Dense(2, (4, 3)),
    "conv-tiny": Convolutional(2, 4, (2, 2)),
    "transformer-tiny": Transformer(2, 3, 5, 4, 2, 1),
}
ALL_MODELS = MODELS | TINY_MODELS
