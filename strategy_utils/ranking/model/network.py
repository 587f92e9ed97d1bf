"""Defines the ranker, a feed-forward network that scores each document by itself."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Layer, Nest, Variable
from strategy_utils.ranking.model import lookups
from strategy_utils.ranking.model.list_batches import ROW_COUNTS
from strategy_utils.ranking.settings import Settings

_EPSILON = 1e-3  # BatchNorm's, as in Keras.
_MASKS = 1024


def feed_forward(rows: tf.Tensor, layers: Sequence[Callable[[tf.Tensor], tf.Tensor]]) -> tf.Tensor:
    """Returns a score for each row. Training and exports share this forward pass."""
    for number, layer in enumerate(layers):
        rows = layer(tf.nn.relu(rows) if number else rows)
    return tf.cast(tf.reshape(rows, [-1]), tf.float32)


def dense(kernel: Variable, bias: Variable, rows: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(rows, tf.cast(kernel, rows.dtype))
    return tf.nn.bias_add(product, tf.cast(bias, rows.dtype))


class Ranker(tf.keras.Model):
    """Scores `ListBatches` of scaled features. The lists' padding is skipped, unless `static`."""

    def __init__(
        self,
        settings: Settings,
        width: int,
        compute_type: str,
        static: bool,
        token_offsets: Sequence[int] = (0,),
        has_positions: bool = False,
    ) -> None:
        """Builds the layers for `width` numeric inputs, and the `token_offsets` of `Lists`."""
        super().__init__(name="ranker")
        random = np.random.default_rng([settings.seed, 0])
        self.width, self.compute_type, self.static = width, compute_type, static
        self.columns = len(token_offsets) - 1
        sizes = [width + self.columns * lookups.WIDTH, *settings.hidden_layer_dims, 1]
        # Embeddings start at zero, and a ReLU whose input is exactly zero passes no gradient.
        bias = 0.01 if self.columns else 0.0
        self.blocks = [
            _Block(pair, settings, random, hidden=number < len(sizes) - 2, bias=bias)
            for number, pair in enumerate(itertools.pairwise(sizes))
        ]
        self.position_bias = lookups.position_bias() if has_positions else None
        rows = token_offsets[-1]
        self.embedding = lookups.embedding_table(rows, static) if rows else None
        self.built = True

    def call(self, inputs: dict[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        valid, noise = (tf.reshape(inputs[name], [-1]) for name in ("valid", "noise"))
        if self.static:
            rows = tf.reshape(inputs["rows"], [tf.size(valid), self.width])
            scores = self._score(self._with_embeddings(rows, inputs), valid, noise, training)
        else:
            places = tf.where(valid)
            count = tf.shape(places)[0]
            size = tf.gather(ROW_COUNTS, tf.searchsorted(ROW_COUNTS, [count])[0])
            scores = self._score(
                self._with_embeddings(_resize_rows(inputs["rows"].values, size), inputs),
                tf.range(size) < count,
                tf.concat([tf.gather(noise, places[:, 0]), tf.zeros([size - count], tf.int64)], 0),
                training,
            )
            scores = tf.math.unsorted_segment_sum(scores[:count], places[:, 0], tf.size(valid))
        scores = tf.reshape(scores, tf.shape(inputs["valid"]))
        if self.position_bias and "shown" in inputs:
            scores += self.position_bias(inputs["shown"])
        return scores

    def _with_embeddings(self, rows: tf.Tensor, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        if not self.embedding:
            return rows
        ids, bags = inputs["ids"], inputs["bags"]
        rows_of_list = tf.ones_like(inputs["valid"]) if self.static else inputs["valid"]
        sizes = tf.reduce_sum(tf.cast(rows_of_list, tf.int64), 1)
        firsts = tf.cumsum(sizes, exclusive=True) * self.columns
        if self.static:
            bags = tf.reshape(tf.where(bags < 0, bags, bags + firsts[:, None]), [-1])
            ids = tf.reshape(ids, [-1])
        else:
            tokens = tf.range(tf.size(ids.values, tf.int64))
            lists = tf.searchsorted(ids.row_splits[1:], tokens, "right")
            ids, bags = ids.values, bags.values + tf.gather(firsts, lists)
        vectors = tf.cast(self.embedding(ids), tf.float32)
        return tf.concat(
            [rows, lookups.mean_pool(vectors, bags, tf.shape(rows)[0], self.columns)], 1
        )

    def _score(
        self, rows: tf.Tensor, valid: tf.Tensor, noise: tf.Tensor, training: bool
    ) -> tf.Tensor:
        drawn = noise if training else None
        layers = [functools.partial(b.apply, valid=valid, noise=drawn) for b in self.blocks]
        return feed_forward(tf.cast(rows, self.compute_type), layers)

    def snapshot(self) -> list[np.ndarray]:
        """Returns every weight, with sharded embeddings made whole. Every task must call it."""
        return [array for layer in self._parts() for array in layer.get_weights()]

    def restore(self, snapshot: list[np.ndarray]) -> None:
        """Sets every weight from the result of `snapshot`."""
        arrays = iter(snapshot)
        for layer in self._parts():
            count = len(layer.weights) if isinstance(layer, _Block) else 1
            layer.set_weights(list(itertools.islice(arrays, count)))

    def _parts(self) -> list[Layer]:
        return [*self.blocks, *filter(None, [self.position_bias, self.embedding])]

    def network_weights(self) -> list[Variable]:
        """Returns the variables of the dense layers and their BatchNorm, layer by layer."""
        names = ("kernel", "bias", "gain", "mean", "variance")
        return [getattr(block, n) for block in self.blocks for n in names if hasattr(block, n)]

    def inference_weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each layer's kernel and bias for inference, with BatchNorm multiplied in."""
        return [block.inference_weights() for block in self.blocks]


def _resize_rows(rows: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Cuts `rows` to `size`, or pads them with zeros. Only padding copies."""
    rows = rows[:size]
    return tf.pad(rows, [[0, size - tf.shape(rows)[0]], [0, 0]])


class _Block(tf.keras.layers.Layer):
    """Applies a dense layer and, if it is hidden, BatchNorm and dropout, but not the ReLU.

    Checkpoints hold the name of this class.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        settings: Settings,
        random: np.random.Generator,
        hidden: bool,
        bias: float,
    ) -> None:
        super().__init__()
        self.hidden, self.rate, self.momentum = hidden, settings.dropout, settings.batch_norm_moment
        self.normalises = hidden and settings.use_batch_norm
        limit = np.sqrt(6 / sum(shape))  # Glorot's, drawn here so that every Keras gives the same.
        self.kernel = self._weight("kernel", random.uniform(-limit, limit, shape))
        self.bias = self._weight("bias", np.full(shape[1], bias))
        if self.normalises:
            self.gain = self._weight("gain", np.ones(shape[1]))
            self.mean = self._weight("mean", np.zeros(shape[1]), trainable=False)
            self.variance = self._weight("variance", np.ones(shape[1]), trainable=False)
        if hidden:
            # Dropout adds one of these masks to each document before the ReLU, which is far
            # cheaper than a draw for each unit. The last drops every unit, for padding.
            kept = np.arange(_MASKS) >= min(round(self.rate * _MASKS), _MASKS - 1)
            masks = random.permuted(np.tile(kept[:, None], shape[1]), axis=0)
            self.masks = np.where(np.pad(masks, [(0, 1), (0, 0)]), 0, -np.inf).astype(np.float32)
            self.boost = float(1 / kept.mean())  # Goes on the weights, which are fewer than rows.
            odd = random.integers(2**32, dtype=np.uint32) | np.uint32(1)
            self.multiplier = int(odd.view(np.int32))  # Signed, so that no product overflows.
        self.built = True

    def _weight(self, name: str, start: np.ndarray, trainable: bool = True) -> Variable:
        def initializer(shape: Sequence[int], dtype: str | None = None) -> tf.Tensor:
            return tf.constant(start, tf.float32)

        return self.add_weight(
            name=name, shape=start.shape, initializer=initializer, trainable=trainable
        )

    def apply(self, rows: tf.Tensor, valid: tf.Tensor, noise: tf.Tensor | None) -> tf.Tensor:
        """Applies the block, in training if given `noise`. BatchNorm needs invalid rows to be 0."""
        dtype = rows.dtype
        boost = self.boost if self.hidden and noise is not None else 1.0
        if self.normalises:
            rows = tf.cast(tf.matmul(rows, tf.cast(self.kernel, dtype)), tf.float32)
            moments = (self.mean, self.variance) if noise is None else self._moments(rows, valid)
            factor, shift = (part * boost for part in self._affine(*moments))
            rows = tf.cast(tf.nn.bias_add(rows * factor, shift), dtype)
        else:
            rows = dense(self.kernel * boost, self.bias * boost, rows)
        if self.hidden and noise is not None and (self.rate or self.normalises):
            mixed = tf.bitwise.right_shift(noise * self.multiplier, 22)  # Its low ten bits pick.
            choice = tf.where(valid, tf.bitwise.bitwise_and(mixed, _MASKS - 1), _MASKS)
            rows += tf.gather(tf.cast(self.masks, dtype), choice)
        return rows

    def _moments(self, rows: tf.Tensor, valid: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the mean and variance of all replicas' documents, and updates the moving ones."""
        count = tf.reduce_sum(tf.cast(valid, tf.float32), keepdims=True)
        sums = [count, *_sums_and_squares(rows)]
        total = tf.distribute.get_replica_context().all_reduce("SUM", tf.concat(sums, 0))
        mean, square = tf.split(total[1:] / total[0], 2)
        variance = tf.maximum(square - tf.square(mean), 0.0)
        for moving, value in ((self.mean, mean), (self.variance, variance)):
            moving.assign_sub((moving - value) * (1 - self.momentum))
        return mean, variance

    def _affine(self, mean: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns batchNorm as a factor and a shift for each unit."""
        factor = tf.math.rsqrt(variance + _EPSILON) * self.gain
        return factor, self.bias - mean * factor

    def inference_weights(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.normalises:
            return value_of(self.kernel), value_of(self.bias)
        factor, shift = self._affine(self.mean, self.variance)
        return value_of(self.kernel * factor), value_of(shift)


@tf.custom_gradient
def _sums_and_squares(rows: tf.Tensor) -> Nest:
    """Returns each column's sum and sum of squares.

    TensorFlow's own gradient would first copy both to the size of `rows`.
    """

    def gradient(of_sums: tf.Tensor, of_squares: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(rows * (2 * of_squares), of_sums)

    return (tf.reduce_sum(rows, 0), tf.reduce_sum(tf.square(rows), 0)), gradient


def value_of(weight: Variable) -> np.ndarray:
    """Returns a variable of any Keras and any strategy, as an array."""
    return tf.convert_to_tensor(weight).numpy()
