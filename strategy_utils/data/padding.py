"""Giving the batches of several replicas one width, as one `padded_batch` would have."""

from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat.datasets import Stage
from strategy_utils._compat.types import AnyTensor, Spec
from strategy_utils.data import batches, pipelines
from strategy_utils.errors import UsageError

# They pass batches on as they are.
_UNCHANGING = pipelines.ORDERING | {"Cache", "Filter"}


class Padding:
    """Pads the dense parts of a batch whose later axes have no fixed size."""

    def __init__(self, spec: Spec, pipeline: Stage | None) -> None:
        parts = batches.leaves(spec)
        self._places = [
            place
            for place, part in enumerate(parts)
            if isinstance(part, tf.TensorSpec) and not part.shape[1:].is_fully_defined()
        ]
        self._shapes = [part.shape for part in batches.leaves(batches.any_size(spec))]
        self._values = _values(pipeline, len(parts)) if self._places else []

    def shapes(self, batch: batches.Batch) -> list[tf.Tensor]:
        """Returns the shapes of the parts whose widths may differ."""
        parts = batches.leaves(batch)
        return [tf.shape(parts[place]) for place in self._places]

    def fitted(self, batch: batches.Batch, shapes: Sequence[tf.Tensor]) -> batches.Batch:
        """Returns the batch with those parts padded, or cut, to `shapes` beyond the first axis."""
        parts: list[AnyTensor] = batches.leaves(batch)
        for place, shape in zip(self._places, shapes, strict=True):
            part, value = parts[place], self._values[place]
            wanted = tf.concat([tf.shape(part)[:1], shape[1:]], 0)
            missing = tf.maximum(wanted - tf.shape(part), 0)
            value = tf.zeros([], part.dtype) if value is None else value
            padded = tf.pad(part, tf.stack([0 * missing, missing], 1), constant_values=value)
            parts[place] = tf.ensure_shape(
                tf.slice(padded, 0 * wanted, wanted), self._shapes[place]
            )
        given = iter(parts)
        return batches.map_parts(lambda _: next(given), batch)


def _values(pipeline: Stage | None, count: int) -> Sequence[tf.Tensor | None]:
    """Returns the value with which the pipeline pads each part. None stands for zeros."""
    stages = list(pipeline.walk()) if pipeline else []
    for number, stage in reversed(list(enumerate(stages))):
        values = stage["padding_values"] or []
        if any(value.numpy() not in (0, b"") for value in values):
            if all(later.kind in _UNCHANGING for later in stages[number + 1 :]):
                return [*values, *[None] * (count - len(values))]
            raise UsageError(
                "The replicas' batches are joined into one, and so need one width, but we cannot "
                "tell what to pad them with: padded_batch has padding_values, and a later stage "
                "changes its batches. Make it the last such stage, or give it padded_shapes."
            )
    return [None] * count
