"""Implements `doctor --selftest`, which compares training on the real devices with one device."""

import faulthandler
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.table import Table

from strategy_utils import selftest_costs
from strategy_utils._compat import distribute
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils.api.functions import evaluate, fit, predict
from strategy_utils.embedding.layer import ShardedEmbedding
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.startup.one_machine import default_strategy
from strategy_utils.strategies import strategy_scope

keras, layers = tf.keras, tf.keras.layers
_TIMED_VALUES = 1 << 22
_WIDE = 16  # Narrower rows travel as a sum, and would not try the gather.
_IDS = 64


def _largest_errors(y: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    return tf.reduce_logsumexp(tf.square(y - y_pred))


def _mixing_layers() -> list[Any]:
    """Returns layers in which each example gets the earlier ones' sum, from a gather."""
    return [
        layers.Dense(_WIDE, "tanh"),
        layers.Lambda(lambda x: tf.sin(tf.cumsum(x) / 8), (_WIDE,)),
    ]


_CASES: dict[str, tuple[Callable[[], list[Any]], Any]] = {
    "Dense layers": (lambda: [layers.Dense(8, "tanh")], "mse"),
    "BatchNorm": (lambda: [layers.Dense(8), layers.BatchNormalization()], "mse"),
    "Embedding": (lambda: [layers.Embedding(_IDS, _WIDE), layers.Flatten()], "mse"),
    "ShardedEmbedding": (lambda: [ShardedEmbedding(_IDS, _WIDE), layers.Flatten()], "mse"),
    "A loss over the whole batch": (lambda: [layers.Dense(8, "tanh")], _largest_errors),
    "A layer that mixes examples": (_mixing_layers, "mse"),
}


def run(strategy: tf.distribute.Strategy | None, timeout: float) -> bool:
    """Runs the selftest on every task, and returns whether it passed. The chief prints a table."""
    faulthandler.dump_traceback_later(timeout, exit=True)  # With the exit code 1.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    log.setLevel(logging.WARNING)
    tf.get_logger().setLevel(logging.ERROR)  # Stock Keras, the reference, warns of retracing.
    job, tolerance = job_of(strategy), 2e-2 if is_tpu(strategy) else 1e-4
    table, passed = Table("Test", "Largest difference", "Result", box=None), True
    for name, difference in _differences(strategy):
        worst = float(np.max(job.communicator.all_gather_object("selftest", difference)))
        table.add_row(name, f"{worst:.0e}", "pass" if worst <= tolerance else "FAIL")
        passed &= worst <= tolerance
    for name, holds in selftest_costs.findings(strategy):
        table.add_row(name, "", "pass" if holds else "FAIL")
        passed &= holds
    speed = _all_reduce_speed(strategy)
    faulthandler.cancel_dump_traceback_later()
    if job.context.is_chief:
        name = "No strategy" if strategy in (None, default_strategy()) else type(strategy).__name__
        devices = sorted({d.device_type for d in tf.config.list_logical_devices()})
        print(f"{name}, {distribute.replica_count(strategy)} replica(s), {' and '.join(devices)}")
        Console().print(table)
        print(f"All-reduce of {_TIMED_VALUES >> 18} MiB{_back_end(strategy)}: {speed}")
    return passed


def _differences(strategy: tf.distribute.Strategy | None) -> Iterator[tuple[str, float]]:
    """Yields each case's name, and how far its results are from stock Keras's on one CPU."""
    size = max(4, 2 * distribute.replica_count(strategy))
    if not is_tpu(strategy):
        size += 1  # So that the replicas get unequal shares.
    random = np.random.default_rng(0)
    x = random.integers(0, _IDS, (2 * size + 3, 3)).astype("float32")  # The last batch is short.
    y = random.normal(size=(len(x), 1)).astype("float32")
    # With a batch hook, even a parameter-server job takes one step at a time.
    in_order = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)

    def outcome(
        case: str, epochs: int = 2, is_reference: bool = False, **saving: Any
    ) -> np.ndarray:
        hidden, loss = _CASES[case]
        with strategy_scope(None if is_reference else strategy):
            scaling = [] if "Embedding" in case else [layers.Rescaling(8 / _IDS)]
            model = keras.Sequential([keras.Input((3,)), *scaling, *hidden(), layers.Dense(1)])
            model.compile(
                keras.optimizers.SGD(0.1 if "Embedding" in case else 0.01), loss, jit_compile=False
            )
        generator = np.random.default_rng(1)
        for weight in model.trainable_weights:
            weight.assign(generator.uniform(-0.3, 0.3, weight.shape).astype("float32"))
        options: dict[str, Any] = {
            "epochs": epochs,
            "verbose": 0,
            "shuffle": False,
            "callbacks": [in_order],
        }
        if is_reference:
            loss = model.fit(x, y, size, **options).history["loss"][-1]
            outputs = [loss, model.evaluate(x, y, size, 0), model.predict(x, size, 0)]
        else:
            loss = fit(model, x, y, size, **options, **saving).history["loss"][-1]
            outputs = [loss, evaluate(model, x, y, size, 0), predict(model, x, size, 0)]
        return np.concatenate([np.ravel(array) for array in (*outputs, *model.get_weights())])

    with tf.device("/device:CPU:0"):
        stock = [case for case in _CASES if not case.startswith("Sharded")]
        references = {case: outcome(case, is_reference=True) for case in stock}
    for case in _CASES:
        expected = references[case.removeprefix("Sharded")]
        yield case, float(np.abs(outcome(case) - expected).max())
    with tempfile.TemporaryDirectory() as folder:
        first = next(iter(_CASES))
        outcome(first, 1, model_dir=folder)
        resumed = outcome(first, model_dir=folder)
    yield "Saving and resuming", float(np.abs(resumed - references[first]).max())


def _back_end(strategy: tf.distribute.Strategy | None) -> str:
    """Returns a phrase that names what sums the gradients, as far as that can be known."""
    if strategy is None or distribute.replica_count(strategy) == 1 or is_tpu(strategy):
        return ""
    if distribute.has_own_reduction(strategy):
        return f" by {type(distribute.reduction_of(strategy)).__name__}"
    on_gpus = "GPU" in strategy.extended.worker_devices[0]
    if on_gpus and distribute.collective_group(strategy, 0)[2] == "nccl":
        return " by TensorFlow's collectives, which may use NCCL and do not say if they did"
    return " by TensorFlow's ring"


def _all_reduce_speed(strategy: tf.distribute.Strategy | None) -> str:
    if strategy is None or strategy.num_replicas_in_sync == 1:
        return "none, with one replica"

    @do_not_convert
    def add(seed: tf.Tensor) -> tf.Tensor:
        values = tf.distribute.get_replica_context().all_reduce(
            "SUM", tf.fill([_TIMED_VALUES], seed)
        )
        return values[0]

    step = tf.function(lambda x: strategy.experimental_local_results(strategy.run(add, [x]))[0])
    seconds = []
    with job_of(strategy).health.guard("timing an all-reduce"):
        for _ in range(6):
            start = time.perf_counter()
            step(tf.constant(1.0)).numpy()
            seconds.append(time.perf_counter() - start)
    median = np.median(seconds[1:])
    return f"{median * 1000:.1f} ms, {4 * _TIMED_VALUES / median / 1e9:.2f} GB/s"
