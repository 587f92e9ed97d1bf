"""Makes the cost of an embedding table proportional to the rows that a batch touches.

Keras 3's `Embedding` reads the whole table to take rows, and its Adagrad takes the root of the
whole accumulator. Keras 2's SGD adds a whole table of momentum, even of zeros. In both, a mirrored
variable is read whole for any gather. Here all of these work on rows, with the same result.
A `ShardedEmbedding` goes further: whatever the optimizer, it sees a table of just the touched rows.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import tensorflow as tf

from strategy_utils import partition
from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import AnyTensor, Gradient, Layer, Model, Optimizer, Variable
from strategy_utils._patches import (
    optimizer_updates,
    row_optimizers,
    variable_access,
    virtual_variable,
)
from strategy_utils._patches.attributes import patched
from strategy_utils.errors import UsageError
from strategy_utils.runtime.tpu import is_tpu

LARGE_TABLE = 1 << 22  # Values, beyond which an update of every row is worth a log line.
# These optimizers update each row independently of the others.
_ELEMENTWISE = (
    *("SGD", "Adagrad", "Adam", "AdamW", "Adamax", "Adadelta", "Nadam", "RMSprop", "Ftrl", "Lion"),
    "ScheduleFreeAdamW",
)


def row_wise_tables(model: Model) -> list[Variable]:
    """Returns the tables of the model's `ShardedEmbedding` layers."""
    layers = (x for x in keras_compat.layers(model) if getattr(x, "updates_rows_only", False))
    return keras_compat.distinct(weight for layer in layers for weight in layer.weights)


@contextlib.contextmanager
def by_rows(model: Model, optimizers: list[Optimizer]) -> Iterator[None]:
    """Makes a step that is traced in the block read and update embedding tables by rows."""
    keras, row_wise = keras_compat.keras_of(model), set(map(id, row_wise_tables(model)))
    is_keras_3 = keras_compat.is_keras_3(model)
    stock = [x for x in keras_compat.layers(model) if type(x) is keras.layers.Embedding]
    cores = [core for outer in optimizers for core in optimizer_compat.cores(outer)]
    for core, table in itertools.product(cores, row_wise_tables(model)):
        _require_row_wise(core, table)
    weights = model.trainable_weights if row_wise else []
    paths = {id(keras_compat.raw(v)): getattr(v, "path", v.name) for v in weights}

    def is_row_wise(variable: Variable) -> bool:
        return id(keras_compat.raw(variable)) in row_wise

    touched: dict[int, tf.Tensor] = {}  # For each such table, the ids in the update under way.

    def as_values(
        optimizer: Optimizer,
        gradients: list[Gradient],
        weights: list[Variable],
        apply: Callable[[list[Gradient]], Variable | None],
    ) -> Variable | None:
        """Passes on only the rows' values, since Keras 3's clipping and scaling would densify."""
        for place, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
            if gradient is not None and is_row_wise(weight):
                if not isinstance(gradient, tf.IndexedSlices):
                    raise UsageError(
                        "The gradient of a ShardedEmbedding has become dense, so it would touch "
                        "every row. Use the table only by calling the layer, and keep its gradient "
                        "an IndexedSlices."
                    )
                touched[id(keras_compat.raw(weight))] = gradient.indices
                gradients[place] = gradient.values
        return apply(gradients)

    def updater(
        optimizer: Optimizer, gradient: Gradient, variable: Variable
    ) -> Callable[[], None] | None:
        is_adagrad = is_keras_3 and type(optimizer) is keras.optimizers.Adagrad
        if is_row_wise(variable):
            gradient = tf.IndexedSlices(gradient, touched[id(keras_compat.raw(variable))])
            path = paths[id(keras_compat.raw(variable))]
            # With these, Keras 3's Adagrad gets the sum of a repeated row, and squares that.
            options = ("weight_decay", "global_clipnorm", "loss_scale_factor")
            if not is_adagrad or any(getattr(optimizer, name) for name in options):
                return functools.partial(_update, optimizer, gradient, variable, path)
        is_sgd = not is_keras_3 and type(optimizer) is keras.optimizers.SGD and _is_plain(optimizer)
        is_ours = (is_adagrad or is_sgd) and isinstance(gradient, tf.IndexedSlices)
        update = _adagrad if is_adagrad else _sgd
        return functools.partial(update, optimizer, gradient, variable) if is_ours else None

    with contextlib.ExitStack() as stack:
        for layer in stock:
            call = (_call_with_gather if is_keras_3 else _call_on_local_copy)(layer)
            stack.enter_context(patched(layer, call=do_not_convert(call)))
        tables = keras_compat.tables(model)
        slots = [v for outer in optimizers if tables for v in optimizer_compat.variables_of(outer)]
        for variable in filter(distribute.is_distributed, keras_compat.distinct(tables + slots)):
            stack.enter_context(variable_access.gathering_locally(variable))
        for core in cores:
            if (stock or row_wise) and hasattr(core, "update_step"):  # Not a legacy one.
                choose = functools.partial(updater, core)
                stack.enter_context(row_optimizers.updates_diverted(core, choose, is_row_wise))
        if row_wise and optimizers:
            stack.enter_context(optimizer_updates.intercepted(model, as_values))
        yield


def _require_row_wise(core: Optimizer, table: Variable) -> None:
    if optimizer_compat.index_of(core, table) is None:
        return
    optimizer_compat.require_row_updates(core)
    is_virtual = isinstance(table, virtual_variable.VirtualVariable)
    shape = table.stand_in.shape if is_virtual else table.shape
    if any(v.shape in (shape, table.shape) for v in optimizer_compat.unlisted_variables(core)):
        raise row_optimizers.not_by_rows(core, "it does not keep its slots in lists")


def cost_advice(model: Model, optimizers: list[Optimizer]) -> list[str]:
    """Returns a line for the log if an optimizer updates every row of a large `Embedding`."""
    row_wise, trained = (
        set(map(id, row_wise_tables(model))),
        keras_compat.trainable_variables(model),
    )
    tables = set(map(id, keras_compat.tables(model))) - row_wise
    large = [v for v in trained if id(v) in tables and v.shape.num_elements() > LARGE_TABLE]
    return [
        f"{type(core).__name__} moves all {table.shape[0]:,} rows of an Embedding in every step. "
        "strategy_utils.ShardedEmbedding updates only those that a batch touches."
        for optimizer in optimizers
        for core in optimizer_compat.cores(optimizer)
        for table in large
        if type(core).__name__ not in ("SGD", "Adagrad") or not _is_plain(core)
    ][:1]


def _is_plain(optimizer: Optimizer) -> bool:
    return not any(getattr(optimizer, x, None) for x in ("momentum", "weight_decay", "use_ema"))


def _call_with_gather(layer: Layer) -> Callable[[AnyTensor], AnyTensor]:
    original = layer.call

    def call(inputs: AnyTensor) -> AnyTensor:
        is_plain = not layer.lora_enabled and isinstance(inputs, (tf.Tensor, tf.RaggedTensor))
        if not is_plain or layer.dtype_policy.quantization_mode:
            return original(inputs)
        ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
        table = keras_compat.raw(layer.embeddings)
        rows = tf.ragged.map_flat_values(
            lambda flat: tf.gather(table, tf.where(flat < 0, flat + layer.input_dim, flat)), ids
        )
        return tf.cast(rows, layer.compute_dtype)

    return functools.wraps(original)(call)


def _call_on_local_copy(layer: Layer) -> Callable[[AnyTensor], AnyTensor]:
    original = layer.call

    def call(inputs: AnyTensor) -> AnyTensor:
        with patched(layer, embeddings=distribute.local_copy(layer.embeddings)):
            return original(inputs)

    return functools.wraps(original)(call)


def _read(variable: Variable, ids: tf.Tensor, everywhere: bool = False) -> tf.Tensor:
    """Returns the rows `ids`. Unless `everywhere`, another worker's rows may come as zeros."""
    variable = keras_compat.raw(variable)
    if isinstance(variable, virtual_variable.VirtualVariable):
        return variable.lookup(ids) if everywhere else variable.held_rows(ids)
    return tf.gather(distribute.local_copy(variable), ids)


def _select(gradient: tf.IndexedSlices, table: Variable, everywhere: bool) -> tf.IndexedSlices:
    """Returns the gradient's rows. Unless `everywhere`, another worker's may be left out."""
    table = keras_compat.raw(table)
    if not isinstance(table, virtual_variable.VirtualVariable):
        return gradient
    return partition.whole_slices(gradient) if everywhere else table.for_owners(gradient)


def _add(variable: Variable, ids: tf.Tensor, values: tf.Tensor) -> None:
    """Adds to rows, which unlike writing loses no update of another parameter-server worker."""
    distribute.local_copy(keras_compat.raw(variable)).scatter_add(tf.IndexedSlices(values, ids))


def _write(variable: Variable, ids: tf.Tensor, rows: row_optimizers.Rows) -> None:
    """Stores the updated rows of distinct `ids`, by the faster write if no task shares them."""
    copy = distribute.local_copy(keras_compat.raw(variable))
    if isinstance(copy, virtual_variable.VirtualVariable) or "/job:ps" in copy.device:
        _add(variable, ids, rows.now - rows.before)
    else:
        copy.scatter_update(tf.IndexedSlices(rows.now, ids))


def _sgd(optimizer: Optimizer, gradient: tf.IndexedSlices, table: Variable) -> None:
    values = tf.cast(gradient.values, table.dtype)
    _add(table, gradient.indices, -values * tf.cast(optimizer.learning_rate, values.dtype))


def _adagrad(optimizer: Optimizer, gradient: tf.IndexedSlices, table: Variable) -> None:
    """Applies Adagrad to rows. As in Keras 3, a repeated row adds the sum of its squares."""
    (accumulator,) = optimizer_compat.slots_of(optimizer, table).values()
    gradient = _select(gradient, table, everywhere=False)
    values = tf.cast(gradient.values, table.dtype)
    ids = gradient.indices
    _add(accumulator, ids, tf.square(values))
    root = tf.sqrt(_read(accumulator, ids) + optimizer.epsilon)
    _add(table, ids, -tf.cast(optimizer.learning_rate, values.dtype) * values / root)


def _without_repeats(gradient: tf.IndexedSlices, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each id once, and the sum of its values.

    On a TPU `tf.unique` would be a loop over the ids. There they are sorted, and the spare places
    get zeros, and an id beyond the table's `rows`, to which nothing is written.
    """
    if not is_tpu(tf.distribute.get_strategy()):
        ids, places = tf.unique(gradient.indices)
        return ids, tf.math.unsorted_segment_sum(gradient.values, places, tf.size(ids))
    order, count = tf.argsort(gradient.indices), tf.size(gradient.indices)
    ids = tf.gather(gradient.indices, order)
    places = tf.cumsum(tf.cast(ids != tf.concat([ids[:1], ids[:-1]], 0), tf.int32))
    summed = tf.math.unsorted_segment_sum(tf.gather(gradient.values, order), places, count)
    return tf.minimum(tf.math.unsorted_segment_min(ids, places, count), rows), summed


def _update(optimizer: Optimizer, gradient: tf.IndexedSlices, table: Variable, path: str) -> None:
    variables = {"": table, **optimizer_compat.slots_of(optimizer, table)}
    kinds = {
        isinstance(keras_compat.raw(variable), virtual_variable.VirtualVariable)
        for variable in variables.values()
    }
    is_keras_own = keras_compat.keras_package(type(optimizer))
    everywhere = len(kinds) > 1 or not (is_keras_own and type(optimizer).__name__ in _ELEMENTWISE)
    gradient = _select(gradient, table, everywhere)
    ids, summed = _without_repeats(gradient, table.shape[0])
    taken = {}
    for name, variable in variables.items():
        rows = _read(variable, ids, everywhere)
        if is_tpu(tf.distribute.get_strategy()):
            rows = tf.where((ids < table.shape[0])[:, None], rows, tf.zeros_like(rows))
        taken[name] = row_optimizers.Rows(keras_compat.raw(variable), rows, path)
    slots = {name: slot for name, slot in taken.items() if name}
    row_optimizers.update_rows(optimizer, table, tf.cast(summed, table.dtype), taken[""], slots)
    for name, variable in variables.items():
        _write(variable, ids, taken[name])
