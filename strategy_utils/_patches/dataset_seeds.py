"""Each worker would give an unseeded `shuffle` an order of its own.

Seeds cannot be changed once a dataset is made, and a global seed would also make every random op
in a `map` repeat in each pass. So only the functions by which tf.data's own stages get their
seeds are replaced.
"""

import hashlib
from collections import Counter
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.datasets import JOB_SEED_MARK
from strategy_utils._compat.tensorflow import global_seed
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import replace


class _Unseeded(NamedTuple):
    """A stand-in for a seed of None, which says what kind of stage is asking."""

    kind: str = ""


def draw_from(job_seed: int) -> None:
    """Makes tf.data's unseeded stages get the same seeds in every process with this `job_seed`.

    Those are `shuffle`, `list_files`, `random` and `sample_from_datasets`. The seeds follow from
    the stage's arguments, and from how many like it the process has made. So a shuffle that one
    task makes alone changes only later ones with the same arguments. Inside a `flat_map` it stays
    unseeded: with seeds it would have one order in every pass.
    """
    seeds = private_import("tensorflow.python.data.util.random_seed")
    shuffles = private_import("tensorflow.python.data.ops.shuffle_op")
    stock_seeds, stock_shuffle = private(seeds, "get_seed"), private(shuffles, "_shuffle")
    counts = Counter[str]()

    def is_ours(seed: Any) -> bool:
        return seed is None and global_seed() is None and tf.executing_eagerly()

    def get_seed(seed: Any) -> tuple[tf.Tensor, tf.Tensor]:
        seed = _Unseeded() if is_ours(seed) else seed
        if not isinstance(seed, _Unseeded):
            return stock_seeds(seed)
        counts[seed.kind] += 1
        digest = hashlib.sha256(f"{job_seed} {seed.kind} {counts[seed.kind]}".encode()).digest()
        op_seed = int.from_bytes(digest[:7])
        return tf.constant(JOB_SEED_MARK, tf.int64), tf.constant(op_seed, tf.int64)

    def shuffle(
        data: tf.data.Dataset, buffer_size: Any, seed: Any, reshuffles: Any, **options: Any
    ) -> tf.data.Dataset:
        if is_ours(seed):
            types = [str(getattr(x, "dtype", None)) for x in tf.nest.flatten(data.element_spec)]
            sizes = int(data.cardinality()), int(buffer_size)
            seed = _Unseeded(f"{sorted(types)} {sizes} {reshuffles in (None, True)}")
        return stock_shuffle(data, buffer_size, seed, reshuffles, **options)

    replace(seeds, get_seed=get_seed)
    replace(shuffles, _shuffle=shuffle)
