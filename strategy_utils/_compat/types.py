"""Names the types of Keras and TensorFlow objects, whose classes differ between releases."""

from typing import Any

Model = Any
Layer = Any
Loss = Any
Metric = Any
Optimizer = Any
Callback = Any
History = Any
Variable = Any  # Keras's or TensorFlow's, distributed or not.
Gradient = Any  # A tensor, `IndexedSlices`, or None for a variable that the loss does not use.
Strategy = Any  # A `tf.distribute.Strategy`, or None.
DataIterator = Any  # An iterator of a `tf.data.Dataset`.
AnyTensor = Any  # Dense, ragged or sparse.
Nest = Any  # Tuples, lists and dictionaries within each other, as `tf.nest` sees them.
Spec = Any  # A nest of `tf.TypeSpec`s.
Count = Any  # A Python number if it is known while tracing, and otherwise a tensor.
Logs = dict[str, Any]  # A step's or an epoch's values, by name.
