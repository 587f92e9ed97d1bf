"""Builds the ranker, and compiles it with its optimizer, loss and metrics."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from strategy_utils._compat.types import Strategy
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.model import losses
from strategy_utils.ranking.model.metrics import RankingMetrics
from strategy_utils.ranking.model.network import Ranker
from strategy_utils.ranking.settings import METRICS, Settings
from strategy_utils.runtime import devices
from strategy_utils.strategies import strategy_scope
from strategy_utils.training.declarations import per_example

_SHORTEST_STAGE = 500  # Steps at one learning rate. Few lists need them all at the first.
_STAGES_IN_A_PASS = 3  # At most, or the rate would be spent before many lists are all seen.


def build_model(
    settings: Settings,
    lists: Lists,
    strategy: Strategy,
    static: bool = False,
    in_blocks: bool = False,
    metrics: Sequence[str] = METRICS,
) -> Ranker:
    """Returns the compiled ranker for training on `lists`. `static` fixes shapes, for a TPU."""
    precision = {"off": "float32", "on": "float16" if devices.count_gpus() else "bfloat16"}.get(
        settings.mixed_precision, settings.mixed_precision
    )
    with strategy_scope(strategy):
        offsets, has_positions = lists.token_offsets.tolist(), lists.shown is not None
        model = Ranker(settings, lists.schema.width, precision, static, offsets, has_positions)
        kinds = {name.lower(): name for name in dir(tf.keras.optimizers) if name[0].isupper()}
        rate = _learning_rate(settings, len(lists))
        optimizer = getattr(tf.keras.optimizers, kinds[settings.optimizer])(rate)
        if precision == "float16":
            optimizer = tf.keras.mixed_precision.LossScaleOptimizer(optimizer)
        model.compile(
            optimizer,
            _ListLoss(settings.loss, in_blocks),
            metrics=[RankingMetrics(dtype="float32" if static else "float64", reported=metrics)],
            steps_per_execution=settings.steps_per_execution or 1,
            jit_compile=False,  # Compiling takes seconds, and the default model gains nothing.
        )
    return per_example(model)  # Its packing of documents hides that it keeps lists apart.


def _learning_rate(settings: Settings, queries: int) -> float | Callable[[tf.Tensor], tf.Tensor]:
    """Returns a schedule whose nth stage has 1/n of the first rate, or else the constant rate.

    At a constant rate the weights follow the noise of the last few batches. Noisy labels, such as
    clicks, hide that from validation, so the seed would decide how good the exported epoch is.
    """
    if not settings.decay_learning_rate:
        return settings.learning_rate
    stage = max(_SHORTEST_STAGE, queries // settings.batch_size(queries) // _STAGES_IN_A_PASS)
    return tf.keras.optimizers.schedules.InverseTimeDecay(
        settings.learning_rate, stage, decay_rate=1.0, staircase=True
    )


class _ListLoss(tf.keras.losses.Loss):
    def __init__(self, key: str, in_blocks: bool) -> None:
        super().__init__(name=key)
        self._function = losses.get_loss(key, in_blocks)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        labels, weights = losses.labels_and_weights(y_true)
        return self._function(labels, y_pred, weights)
