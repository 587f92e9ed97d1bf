"""Cases that look at the graphs which a GPU or a TPU would be given."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels

import strategy_utils as su
from strategy_utils._compat import keras as keras_compat
from strategy_utils.training.runners import graph_loop
from tests.programs import agreement, user_steps
from tests.programs.common import (
    TOKENS,
    Messages,
    X,
    Y,
    compiled,
    dense,
    error_of,
    keras,
    layers,
    same_start,
    trained,
)

custom_train_step = agreement.custom_train_step.__wrapped__
synchronised_batch_norm = agreement.synchronised_batch_norm.__wrapped__


class Counting(keras.metrics.Metric):
    def __init__(self, dtype):
        super().__init__(name=dtype)
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", dtype=dtype)

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.count.assign_add(tf.cast(tf.shape(y_true)[0], self.count.dtype))

    def result(self):
        return tf.convert_to_tensor(self.count)


def embedded():
    rest = [layers.Embedding(6, 3), layers.Flatten(), layers.Dense(1)]
    return same_start(keras.Sequential([keras.Input((5,), dtype="int32"), *rest]))


def counts():
    return [su.per_example(Counting(dtype)) for dtype in ("int32", "int64")]


def embeddings_gathered_and_inference(c):
    results = []
    for loss in ("mse", user_steps.masked_mean):
        model = compiled(c, embedded, loss=loss, metrics=counts)
        results += [
            trained(c, model, TOKENS, abs(Y)),
            c.evaluate(model, TOKENS, abs(Y), batch_size=8),
        ]
    return [results, c.predict(model, TOKENS, batch_size=8)]


def sharded_embedding(c):
    from tests.programs import tables

    return tables.equals_embedding(c)


def masked_recurrence_on_an_idle_replica(c):
    """cuDNN rejects a sequence that is all padding, so no replica may be given one."""

    class Strict(layers.Layer):
        def call(self, tokens):
            with tf.control_dependencies([tf.debugging.assert_positive(tokens[:, 0])]):
                return tf.identity(tokens)

    def make():
        rest = [Strict(), layers.Embedding(6, 3, mask_zero=True), layers.GRU(1)]
        return same_start(keras.Sequential([keras.Input((5,), dtype="int32"), *rest]))

    model, examples = compiled(c, make), tf.data.Dataset.from_tensor_slices((TOKENS, Y))
    return [
        trained(c, model, TOKENS, Y),
        trained(c, model, user_steps.as_input_function(c, examples, 8)),
    ]


class Traced(Exception):
    pass


def traced(action):
    """Every op in the first graph with a step that `action` would run, as (type, op)."""
    found = []

    def prepared(self, *args, real=graph_loop.Traced.prepared):
        function = real(self, *args)
        if self._function.__name__ not in ("_steps", "_step_on"):
            return function if self._function.__name__ == "read" else lambda *_: None
        found.extend(operations(self._traces[-1][1].graph))
        raise Traced

    with mock.patch.object(graph_loop.Traced, "prepared", prepared), contextlib.suppress(Traced):
        action()
    return found


def operations(graph):
    for op in graph.get_operations():
        yield op
        for name in ("body", "then_branch", "else_branch", "f"):
            if name in op.node_def.attr and not op.type.endswith("Dataset"):
                yield from operations(graph._get_function(op.get_attr(name).name).graph)


def programs(c, static):
    """Actions that train each kind of model, on 16 rows in batches of 8."""
    from tests.programs.ranker import trained_weights

    def fit(model, x=X, y=Y, rows=16, **options):
        return lambda: c.fit(model, x[:rows], y[:rows], **{"batch_size": 8, **options})

    return {
        "dense": fit(compiled(c, metrics=lambda: ["mae", *counts()])),
        "short last batch": fit(compiled(c), rows=14),
        "batch norm": fit(compiled(c, lambda: dense(layers.BatchNormalization()))),
        "dropout": fit(compiled(c, lambda: dense(layers.Dropout(0.5)))),
        "gather": fit(compiled(c, loss=lambda y, y_pred: tf.cumsum(y - y_pred) ** 2)),
        "embedding": fit(compiled(c, embedded), TOKENS.astype("int32")),
        "custom loss": fit(
            compiled(c, embedded, loss=user_steps.masked_mean), TOKENS.astype("int32")
        ),
        "custom step": fit(compiled(c, user_steps.MaskedStep)),
        "ranker": lambda: trained_weights(c, static=static),
    }


def on_a_tpu(c):
    """For each program: what the TPU would compute, and how."""
    found = {}
    for name, action in programs(c, static=True).items():
        ops = [op for op in traced(action) if "_tpu_replicate" in op.node_def.attr]
        updates = [
            op
            for op in ops
            if op.type.startswith(("AssignSub", "ResourceScatter", "ResourceApply"))
            # Keras 2's SGD adds its update.
            or (
                op.type.startswith("AssignAdd")
                and "SGD/" in op.name
                and op.inputs[1].dtype.is_floating
            )
        ]
        values = [x for op in ops for x in op.outputs if x.dtype != tf.resource]
        found[name] = {
            "updates": len(updates),
            "unsummed": [op.name for op in updates if not follows_a_sum(op)],
            "summed types": {
                op.outputs[0].dtype.name for op in ops if op.type == "CrossReplicaSum"
            },
            "types": {x.dtype.name for x in values},
            "unknown shapes": [
                x.name
                for x in values
                if not x.shape.is_fully_defined() and x.op.type == "CrossReplicaSum"
            ],
            "inputs": {
                x.shape.is_fully_defined()
                for op in ops
                for x in op.inputs
                if x.op.type == "TPUReplicatedInput"
            },
            "collectives": {op.type for op in ops if "Collective" in op.type},
        }
    return found


def follows_a_sum(update):
    """Whether the update depends on the replicas' inputs, and only through a sum over them."""
    waiting, seen, has_sum = [x for x in update.inputs if x.dtype != tf.resource], set(), False
    while waiting:
        op = (tensor := waiting.pop()).op
        if tensor.name in seen or op.type in ("Shape", "Size"):
            continue
        seen.add(tensor.name)
        if op.type == "ReadVariableOp":  # Keras 2's updates go through their slots.
            for write in op.inputs[0].consumers():
                if write.type.startswith(("Assign", "ResourceScatter")) and write._id < op._id:
                    waiting += write.inputs[1:]
            continue
        if op.type == "TPUReplicatedInput":
            return False
        has_sum |= op.type == "CrossReplicaSum"
        inputs = [op.inputs[tensor.value_index]] if op.type == "IdentityN" else op.inputs
        waiting += [] if op.type == "CrossReplicaSum" else inputs
    return has_sum


def refused_on_a_tpu(c):
    def fit(model, x=X[:16]):
        return error_of(lambda: traced(lambda: c.fit(model, x, Y[:16], batch_size=8)))

    def in_python(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)

    one_draw = layers.Lambda(lambda x: x + tf.random.normal([]), (3,))
    generator = ((X[:8], Y[:8]) for _ in range(2))
    with mock.patch("strategy_utils.training.tpu_rules.is_remote", lambda _: True):
        remote = error_of(lambda: c.fit(compiled(c), generator))
    return {
        "dense numbers only": fit(compiled(c), tf.sparse.from_dense(X[:16])),
        "calls Python": fit(compiled(c, lambda: dense(layers.Lambda(in_python, (3,))))),
        "computes in float64": fit(compiled(c, lambda: dense(layers.Dense(3, dtype="float64")))),
        "cannot be made to draw alike": fit(compiled(c, lambda: dense(one_draw))),
        "remote TPU's host cannot run": remote,
    }


def metric_restored_on_a_tpu(c):
    from strategy_utils.runtime import variable_io

    with c.scope():
        metric = keras.metrics.Sum()
    total = getattr(metric.variables[0], "_value", metric.variables[0])
    variable_io.write_piece(total, 0, tf.constant(8.0))
    return [float(copy.numpy()) for copy in total._values]


def without_gpu_kernel(c):
    """For each program: the ops that a GPU lacks, unless they are placed on the host."""
    found = {}
    for name, action in programs(c, static=False).items():
        ops = traced(action)
        on_devices = [op for op in ops if op.device.endswith("CPU:1")]
        found[name] = (
            len(on_devices),
            sorted({describe(op) for op in on_devices if not has_gpu_kernel(op)}),
        )
    return found


def describe(op):
    return f"{op.type}{[x.dtype.name for x in op.inputs]}"


def has_gpu_kernel(op):
    def fits(kernel):
        def allows(constraint):
            value, allowed = op.node_def.attr[constraint.name], constraint.allowed_values.list.type
            return all(kind in allowed for kind in value.list.type or [value.type])

        return kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))

    return any(map(fits, kernels.get_registered_kernels_for_op(op.type).kernel))


def collectives_of_a_step(c):
    """For the second replica: its collectives' attributes, those of stock's, and their order."""

    def make():
        wide = [layers.Dense(1024), layers.BatchNormalization()]
        return dense(*wide, layers.Dense(1024), layers.Dense(1024), layers.Dense(1024))

    ops = traced(lambda: c.fit(compiled(c, make, jit_compile=True), X[:16], Y[:16], batch_size=8))
    ours = [op for op in ops if op.type.startswith("Collective") and op.device.endswith("CPU:1")]
    products = [op for op in ops if op.type == "MatMul" and op.device.endswith("CPU:1")]

    def summed():
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(tf.ones([4])))

    stock = tf.function(lambda: c.strategy.run(summed)).get_concrete_function().graph
    theirs = [op for op in stock.get_operations() if op.type.startswith("Collective")]
    sources = [before(op) for op in ours]
    return {
        "hints": [{op.get_attr("communication_hint") for op in each} for each in (ours, theirs)],
        "tokens": len({op.inputs[-1].name for op in ours}),
        "chained": [earlier in found for earlier, found in zip(ours, sources[1:], strict=False)],
        # How many matrix products each waits for, of all that there are.
        "products": ([len(found & set(products)) for found in sources], len(products)),
        "compiled": [{op.get_attr("_XlaCompile") for op in each} for each in (ours, products)],
    }


def cudnn(c):
    """The log of a step whose RNNs take their cuDNN branch, and the sizes of cuDNN's inputs."""

    def make():
        steps = [layers.LSTM(3, return_sequences=True), layers.Bidirectional(layers.GRU(2))]
        return keras.Sequential([keras.Input((4, 1)), *steps, layers.Dense(1)])

    with (
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True),
        Messages() as lines,
    ):
        ops = traced(lambda: c.fit(compiled(c, make), X[:16, :, None], Y[:16], batch_size=8))
    return lines, [op.inputs[0].shape[0] for op in ops if op.type.startswith("CudnnRNN")]


def xla_on_a_gpu_machine(c):
    """Whether a step is compiled, for each value of `jit_compile`."""
    found = {}
    for asked in ("auto", True, False):
        with mock.patch.object(
            tf.config, "list_physical_devices", lambda *_: [mock.Mock(device_type="GPU")]
        ):
            found[asked] = keras_compat.wants_xla(compiled(c, jit_compile=asked))
    return found


def before(op):
    """The ops that must have run."""
    waiting, found = [op], set()
    while waiting:
        last = waiting.pop()
        new = {*(x.op for x in last.inputs), *last.control_inputs} - found
        found |= new
        waiting += new
    return found


def placement_of_input(c):
    """The devices on which batches are cut, and those that receive a part a step ahead."""
    model = compiled(c)
    context.enable_run_metadata()
    c.fit(model, X, Y, batch_size=5)
    functions = context.export_run_metadata().function_graphs
    context.disable_run_metadata()
    nodes = [node for f in functions for graph in f.partition_graphs for node in graph.node]

    def devices(is_wanted):
        return {node.device.split("device:")[1] for node in nodes if is_wanted(node)}

    return (
        devices(lambda node: node.op.startswith("IteratorGetNext")),
        devices(lambda node: node.op == "NextIteration" and node.attr["T"].type == tf.float32),
    )
