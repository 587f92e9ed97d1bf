"""Serves `Lists` as batches for `fit` and `evaluate`."""

import functools

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils.data.sources import Source, untuned
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.data.lists import gather_padded
from strategy_utils.ranking.settings import Settings

# The numbers of rows that the model computes on, eight for each doubling: oneDNN compiles its
# kernels anew for each shape, which takes longer than a step.
ROW_COUNTS = np.unique([n << shift for n in range(16) for shift in range(4, 28)]).astype(np.int32)
# This share of tokens is hidden in training, so that the model copes with new ones.
_AS_UNSEEN = 0.1


class ListBatches(Source):
    """Makes each batch from its number alone, so that resuming anywhere costs nothing.

    A batch is `(inputs, labels)`, all numeric. In training, weights join the labels on a last axis.
    With `static`, every batch is padded to one length, for a TPU.

    - `rows` are the features, ragged so that lists need no padding; zeros after the last one make
      up one of `ROW_COUNTS`. `valid` tells documents from padding.
    - `noise` is one random number for each document, from which the model derives its dropout. It
      travels with the example, so every strategy drops the same units.
    - `ids` are each list's tokens, and `bags` their cells: document * columns + column.
    - `shown` is each document's position.
    """

    def __init__(
        self, lists: Lists, settings: Settings, training: bool, static: bool = False
    ) -> None:
        self._lists, self._settings, self._training = lists, settings, training
        self._size = settings.batch_size(len(lists)) if training else settings.valid_batch_size
        self._list_size = settings.list_size if training else None
        self._weights = lists.weights if training else None
        longest = int(lists.sizes.max())
        self._pad_to = min(longest, self._list_size or longest) if static else None
        self._pad_tokens_to = None
        self._types = {"rows": tf.float32, "labels": tf.float32, "noise": tf.int64}
        if lists.tokens is not None:
            self._types |= {"ids": tf.int64, "bags": tf.int64, "splits": tf.int64}
            if static:
                ends = lists.tokens.offsets()[np.append(lists.starts, len(lists.labels))]
                self._pad_tokens_to = max(int(np.diff(ends).max()) // 4, 1)
        if lists.shown is not None:
            self._types["shown"] = tf.int64
        if self._weights is not None:
            self._types["weights"] = tf.float32
        self._per_pass = -(-len(lists) // self._size)
        self._order = functools.lru_cache(2)(self._order_of_pass)
        read = tf.function(self._dataset, [tf.TensorSpec([], tf.int64)] * 2, autograph=False)
        self._read = read.get_concrete_function()  # Calling `read` would warn of retracing.
        self.length = self._start_of(1)

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        start, stop = self._start_of(index), self._start_of(index + 1)
        self.length = stop - start
        return untuned(self._read(np.int64(start + skip), np.int64(stop)))

    def order(self) -> list[str | int]:
        return ["lists", self._per_pass, self._size]

    def _start_of(self, epoch: int) -> int:
        steps = self._settings.num_train_steps if self._training else None
        return epoch * steps // self._settings.epochs if steps else epoch * self._per_pass

    def _dataset(self, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
        rows = self._size if self._pad_to and len(self._lists) % self._size == 0 else None
        shape = [rows, self._pad_to]

        def by_list(tokens: tf.Tensor, splits: tf.Tensor, padding: int) -> AnyTensor:
            flat = (tf.ensure_shape(part, [None]) for part in (tokens, splits))
            ragged = tf.RaggedTensor.from_row_splits(*flat, validate=False)
            if not self._pad_to:
                return ragged
            dense = ragged.to_tensor(padding, shape=[None, self._pad_tokens_to])
            return tf.ensure_shape(dense, [rows, self._pad_tokens_to])

        def read(number: tf.Tensor) -> Nest:
            values = tf.numpy_function(self._batch, [number], list(self._types.values()))
            parts = dict(zip(self._types, values, strict=True))
            inputs: dict[str, AnyTensor] = {
                n: tf.ensure_shape(parts[n], shape) for n in parts if n in ("noise", "shown")
            }
            labels, width = tf.ensure_shape(parts["labels"], shape), self._lists.schema.width
            inputs["valid"] = labels >= 0
            if self._pad_to:
                inputs["rows"] = tf.ensure_shape(parts["rows"], [*shape, width])
            else:
                inputs["rows"] = tf.RaggedTensor.from_row_starts(
                    tf.ensure_shape(parts["rows"], [None, width]),
                    tf.cumsum(tf.math.count_nonzero(inputs["valid"], 1), exclusive=True),
                    validate=False,
                )
            if "ids" in parts:
                inputs["ids"] = by_list(parts["ids"], parts["splits"], padding=0)
                inputs["bags"] = by_list(parts["bags"], parts["splits"], padding=-1)
            if "weights" in parts:
                return inputs, tf.stack([labels, tf.ensure_shape(parts["weights"], shape)], 2)
            return inputs, labels

        read = tf.autograph.experimental.do_not_convert(read)
        return tf.data.Dataset.range(start, stop).map(read).prefetch(2)

    def _order_of_pass(self, lap: int) -> np.ndarray:
        if not self._training:
            return np.arange(len(self._lists))
        return np.random.default_rng([self._settings.seed, 1, lap]).permutation(len(self._lists))

    def _batch(self, number: int) -> list[np.ndarray]:
        lap, place = divmod(int(number), self._per_pass)
        lists, queries = (
            self._lists,
            self._order(lap)[place * self._size : (place + 1) * self._size],
        )
        random = np.random.default_rng([self._settings.seed, 2, int(number)])
        documents = lists.documents(queries, self._list_size, random, self._pad_to)
        labels, valid = gather_padded(lists.labels, documents, -1), documents >= 0
        rows = lists.features(documents, None if self._pad_to else _round_up_rows)
        parts = {
            "rows": rows.astype(np.float32, copy=False),
            "labels": self._settings.labels(labels),
            "noise": np.zeros(labels.shape, np.int64),
        }
        parts["noise"][valid] = random.integers(2**32, size=valid.sum(), dtype=np.uint32)
        if lists.shown is not None:
            parts["shown"] = gather_padded(lists.shown, documents, 0).astype(np.int64)
        if self._weights is not None:
            parts["weights"] = gather_padded(self._weights, documents, 0)
        if lists.tokens is not None:
            ids, lengths = lists.tokens.take(documents[valid], np.int32)
            offsets = lists.token_offsets
            columns = np.searchsorted(offsets[1:], ids, "right")
            if self._training:
                ids = np.where(random.random(len(ids)) < _AS_UNSEEN, offsets[columns], ids)
            parts["ids"] = ids.astype(np.int64)
            parts["bags"] = np.repeat(valid.nonzero()[1], lengths) * (len(offsets) - 1) + columns
            parts["splits"] = np.append(0, np.cumsum(lengths)[np.cumsum(valid.sum(1)) - 1])
        return [parts[name] for name in self._types]


def _round_up_rows(count: int) -> int:
    return int(ROW_COUNTS[np.searchsorted(ROW_COUNTS, count)])


def synthetic_lists(queries: int, seed: int, width: int) -> Lists:
    """Generates lists of 10 to 30 documents whose labels, 0 to 4, follow one noisy linear rule."""
    rule = np.random.default_rng(0).normal(size=width)
    random = np.random.default_rng([3, seed])
    sizes = random.integers(10, 31, queries)
    features = random.normal(size=(sizes.sum(), width))
    merit = features @ rule / np.linalg.norm(rule) + random.normal(0, 0.3, sizes.sum())
    return Lists.from_arrays(features, np.digitize(merit, [0, 0.7, 1.3, 1.9]), sizes)
