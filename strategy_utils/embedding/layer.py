"""The public `ShardedEmbedding` layer."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import AnyTensor, Variable
from strategy_utils._patches import variable_creation, virtual_variable
from strategy_utils.embedding.tables import sharded_table
from strategy_utils.errors import BAD_INPUT, UsageError
from strategy_utils.runtime import replica, variable_io

Shape = tuple[int | None, ...]

# What these initializers give for a block of rows does not depend on the size of the table.
_BY_RUNS = ("RandomUniform", "RandomNormal", "TruncatedNormal", "Zeros", "Ones")


@tf.keras.utils.register_keras_serializable("strategy_utils")
class ShardedEmbedding(tf.keras.layers.Layer):
    """An `Embedding` layer whose rows are divided among the workers or the ps tasks.

    With any optimizer, only the rows that a batch touches change, and only their slots. That is
    so under every strategy and under none. Train it with `strategy_utils.fit`, or on Keras 3 with
    `model.fit` of a model made in `strategy_scope`.

    Args:
      input_dim: The number of rows. Ids run from 0 to `input_dim - 1`.
      output_dim: The width of a row.
      embeddings_initializer: Uniform, normal, truncated normal, zeros and ones fill the table piece
        by piece. Any other makes it whole once.
      mask_zero: Whether id 0 is padding, which later layers ignore.
      **options: The arguments of any layer, such as `name` and `dtype`.

    >>> ShardedEmbedding(1000, 4)(tf.constant([[1, 999]])).shape.as_list()
    [1, 2, 4]
    """

    updates_rows_only = True

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: str | Callable[..., tf.Tensor] = "uniform",
        mask_zero: bool = False,
        **options: Any,
    ) -> None:
        if input_dim < 1 or output_dim < 1:
            raise UsageError(
                f"input_dim and output_dim must be 1 or more, not {input_dim} and {output_dim}."
            )
        super().__init__(**{"autocast": False, **options})
        self.input_dim, self.output_dim, self.mask_zero = int(input_dim), int(output_dim), mask_zero
        self.embeddings_initializer = tf.keras.initializers.get(embeddings_initializer)
        self.supports_masking, self.supports_jit = mask_zero, False

    def build(self, input_shape: Shape | None = None) -> None:
        if "embeddings" in vars(self):
            return
        shape = (self.input_dim, self.output_dim)
        options = {"name": "embeddings", "shape": shape}
        table = sharded_table(shape, self.dtype, "embeddings")
        if table is None:
            whole = [range(self.input_dim)]
            self.embeddings = self.add_weight(
                initializer=lambda *_, **__: tf.concat(
                    [x for _, x in self._initial_rows(whole)], 0
                ),
                **options,
            )
        else:
            with tf.init_scope():
                for start, piece in self._initial_rows(table.held_runs()):
                    table.write_piece(start, piece)
            with (
                variable_creation.creating_at_once(),
                tf.variable_creator_scope(lambda _, **__: table),
            ):
                self.embeddings = self.add_weight(initializer="zeros", **options)
        self.built = True

    def _initial_rows(self, wanted: list[range]) -> Iterator[tuple[int, tf.Tensor]]:
        """Yields `(start, rows)` blocks that cover `wanted`, and are the same for any sharding."""
        initializer, shape = self.embeddings_initializer, [self.input_dim, self.output_dim]
        size = variable_io.rows_per_piece(shape, tf.as_dtype(self.dtype))
        if size >= self.input_dim or type(initializer).__name__ not in _BY_RUNS:
            yield 0, tf.convert_to_tensor(initializer(tuple(shape), dtype=self.dtype))
            return
        config = initializer.get_config()
        seed = random.getrandbits(30) if config.get("seed") is None else config["seed"]
        for start in range(0, self.input_dim, size):
            if any(start < run.stop and run.start < start + size for run in wanted):
                if "seed" in config:
                    config["seed"] = random.Random(f"{seed} {start}").getrandbits(30)
                make = type(initializer).from_config(config)
                yield start, make((min(size, self.input_dim - start), shape[1]), dtype=self.dtype)

    @do_not_convert
    def call(self, inputs: AnyTensor) -> AnyTensor:
        ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int64)
        return tf.cast(tf.ragged.map_flat_values(self._look_up, ids), self.compute_dtype)

    def _look_up(self, ids: tf.Tensor) -> tf.Tensor:
        lowest, highest = tf.reduce_min(ids), tf.reduce_max(ids)
        limits = f"takes ids from 0 to {self.input_dim - 1}"
        message = f"{BAD_INPUT}ShardedEmbedding {self.name} {limits}, and got"
        is_valid = (lowest >= 0) & (tf.cast(highest, tf.int64) < self.input_dim)
        check = tf.debugging.Assert(is_valid, [message, tf.where(lowest < 0, lowest, highest)])
        with tf.control_dependencies([check]):
            rows = tf.gather(keras_compat.raw(self.embeddings), tf.identity(ids))
        if replica.current() is None and self.trainable and tf_compat.is_taped():
            return _untrainable(rows, keras_compat.raw(self.embeddings))
        return rows

    def compute_mask(self, inputs: AnyTensor, mask: AnyTensor = None) -> AnyTensor:
        if not self.mask_zero:
            return None
        return getattr(tf.keras, "ops", tf).not_equal(inputs, 0)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "embeddings_initializer": tf.keras.initializers.serialize(self.embeddings_initializer),
            "mask_zero": self.mask_zero,
        }


def _untrainable(rows: tf.Tensor, table: Variable) -> tf.Tensor:
    """Returns `rows` with a gradient that raises, since Keras would update the whole table."""

    def refuse(upstream: tf.Tensor) -> None:
        raise UsageError(
            "Keras's own loops would update every row of a ShardedEmbedding. Train the model with "
            "strategy_utils.fit(model, ...), or put strategy_utils.function on your own step."
        )

    leads = [table.carrier()] if isinstance(table, virtual_variable.VirtualVariable) else []
    return tf.custom_gradient(lambda x, *_: (tf.identity(x), refuse))(rows, *leads)
