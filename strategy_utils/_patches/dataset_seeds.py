"""Each worker would give an unseeded `shuffle` an order of its own.

Seeds cannot be changed once a dataset is made, and a global seed would also make every random op
in a `map` repeat in each pass. So only the function from which tf.data's own stages take their
seeds is replaced.
"""

import hashlib
import traceback
from collections import Counter

import tensorflow as tf

from strategy_utils._compat.datasets import JOB_SEED_MARK
from strategy_utils._compat.tensorflow import global_seed
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import replace


def draw_from(job_seed: int) -> None:
    """From now on an unseeded `shuffle`, `list_files`, `random` or `sample_from_datasets` has the
    same seeds in every process with this `job_seed`.

    They follow from the calls that lead to it, so a dataset that one task makes alone changes no
    other. Inside a `flat_map` it stays unseeded: with seeds it would have one order in every pass.
    """
    module = private_import("tensorflow.python.data.util.random_seed")
    original, made = private(module, "get_seed"), Counter[str]()

    def get_seed(seed: int | None) -> tuple[tf.Tensor, tf.Tensor]:
        if seed is not None or global_seed() is not None or not tf.executing_eagerly():
            return original(seed)
        calls = " ".join(f"{f.f_code.co_name}:{line}" for f, line in traceback.walk_stack(None))
        made[calls] += 1
        digest = hashlib.sha256(f"{job_seed} {calls} {made[calls]}".encode()).digest()
        own = int.from_bytes(digest[:7])
        return tf.constant(JOB_SEED_MARK, tf.int64), tf.constant(own, tf.int64)

    replace(module, get_seed=get_seed)
