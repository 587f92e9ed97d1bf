"""Cases for simulated GPUs, and for the graphs that a GPU or a TPU would be given."""

import collections
import contextlib
import itertools
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.handle_data_util import get_resource_handle_data

import strategy_utils as su
from strategy_utils._compat import graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils.training.runners import graph_loop
from strategy_utils.training.runners.single_device import SingleDeviceRunner
from strategy_utils.training.runners.synchronous import SynchronousRunner
from tests import simulated_gpus
from tests.programs import user_steps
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


class TwoTowers(keras.Model):
    """In-batch negatives: row i of one tower belongs with row i of the other."""

    def __init__(self, table):
        super().__init__()
        self.table, self.dense = table, layers.Dense(16)

    def call(self, ids):
        return tf.matmul(self.table(ids), self.dense(tf.one_hot(ids, 48)), transpose_b=True)


def wide_rows_in_order(c):
    """They are gathered, and a sharded table's go all to all. Every replica gets some of 24."""
    ids, results = np.random.default_rng(0).permutation(48), []
    for kind in (layers.Embedding, layers.Embedding if c.stock else su.ShardedEmbedding):

        def make(kind=kind):
            model = TwoTowers(kind(48, 16))
            model.table.build((None,))
            model.dense.build((None, 48))
            model.built = True
            return same_start(model)

        model = compiled(c, make, loss=keras.losses.SparseCategoricalCrossentropy(True))
        results.append(trained(c, model, ids, np.arange(48) % 24, batch_size=24, epochs=1))
    return results


def resumed_and_validated_on_the_cpu(c):
    def make():
        keras.utils.set_random_seed(0)
        return dense(layers.BatchNormalization(), layers.Dropout(0.3))

    ours = {} if c.stock else {"model_dir": c.folder, "validation_device": "CPU"}
    for epochs in (3,) if c.stock else (1, 3):
        model = compiled(c, make, lambda: keras.optimizers.SGD(0.05, 0.9))
        result = trained(c, model, X[:16], Y[:16], epochs=epochs, validation_data=(X, Y), **ours)
    return result


def ranker(c):
    from tests.programs.ranker import trained_weights

    return list(trained_weights(c, dropout=0.0))


def residual_network():
    x = inputs = keras.Input((4, 4, 3))
    x = layers.Conv2D(8, 3, padding="same")(x)
    for _ in range(5):
        x = x + layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling2D()(x)))


def transformer():
    inputs = keras.Input((6, 16))
    x = layers.Dropout(0.1)(layers.MultiHeadAttention(2, 8, dropout=0.1)(inputs, inputs))
    x = layers.Dropout(0.1)(layers.Dense(16)(layers.LayerNormalization()(x + inputs)))
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))


@mock.patch.object(SingleDeviceRunner, "seconds_per_loop", 3600)
@mock.patch.object(SynchronousRunner, "seconds_per_loop", 3600)
def costs_of_a_step(c):
    """What a step costs this task's last GPU, from the difference between two lengths of epoch.

    Either is one call, however slow the machine is, since each call has copies of its own.
    """
    device, costs = f"GPU:{c.replicas // c.tasks - 1}", {}
    for make, is_static in ((residual_network, True), (transformer, True), (transformer, False)):
        model, counts = compiled(c, make, metrics=["mae"]), []
        for steps in (1, 4, 24):
            x = np.zeros((8 * steps, *model.input_shape[1:]), "float32")
            data = tf.data.Dataset.from_tensor_slices((x, x[:, 0].reshape(len(x), -1)[:, :1]))
            c.fit(model, data.batch(8, drop_remainder=is_static), shuffle=False)
            counts.append(simulated_gpus.counts(device))
        in_a_step = collections.Counter()
        for kind, name in counts[2]:
            if name == "empty_name":  # The ring's own messages, which NCCL would not copy.
                continue
            key = "collectives" if name.startswith("Collective") and "OP" in kind else kind
            in_a_step[key] += (counts[2][kind, name] - counts[1][kind, name]) / 20
        costs[make.__name__, is_static] = {
            "copies to the host": round(in_a_step["D2H"]),
            "collectives": round(in_a_step["collectives"]),
            "names": [key for key, n in counts[2].items() if key[0] == "D2H" and n > 20],
        }
    return costs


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
    return {"written": 8.0, "copies": [float(copy.numpy()) for copy in total._values]}


def collectives_of_a_step(c):
    """For this task's last replica: the attributes of its collectives, their sizes and order."""

    def make():
        wide = [layers.Dense(width) for width in (1024, 1024, 1024, 4400)]
        return dense(layers.Dense(8), layers.BatchNormalization(), *wide)

    ops = traced(lambda: c.fit(compiled(c, make, jit_compile=True), X[:16], Y[:16], batch_size=8))
    ops = [op for op in ops if op.device == c.strategy.extended.worker_devices[-1]]
    ours = [op for op in ops if op.type.startswith("Collective") and "while" in op.graph.name]
    products = [op for op in ops if op.type == "MatMul"]
    chains = collections.defaultdict(list)
    for op in ours:
        chains[op.inputs[-1].name].append(op)
    return {
        "hints": {op.get_attr("communication_hint") for op in ours},
        "sizes": [[op.inputs[0].shape[0] for op in chain] for chain in chains.values()],
        "chained": all(a in before(b) for x in chains.values() for a, b in itertools.pairwise(x)),
        "waits for products": [len(before(op) & set(products)) for op in ours],
        "products": len(products),
        "compiled": [{"_XlaCompile" in op.node_def.attr for op in x} for x in (ours, products)],
    }


def loops_in_hlo(c):
    """The loops that XLA makes of a step with a table, on one device or for a TPU."""
    ids, loops = np.random.default_rng(0).integers(0, 999, (64, 5)).astype("int32"), {}
    on_tpu = isinstance(c.strategy, tf.distribute.TPUStrategy)
    tables = [(layers.Embedding, "adagrad"), *[(su.ShardedEmbedding, "adam")] * on_tpu]
    for kind, optimizer in tables:
        with c.scope():
            rest = [kind(999, 4), layers.Dropout(0.1), layers.Flatten(), layers.Dense(1)]
            model = keras.Sequential([keras.Input((5,), dtype="int32"), *rest])
            model.compile(optimizer, "mse", **{} if on_tpu else {"jit_compile": True})
        ops = traced(lambda model=model: c.fit(model, ids, ids[:, :1] / 999, batch_size=32))
        if on_tpu:
            ops = [op for op in ops if "_tpu_replicate" in op.node_def.attr]
        else:
            (call,) = (op for op in ops if graphs.needs_xla(op))
            ops = [
                op
                for op in graphs.functions_of(call)[0].get_operations()
                if op.type != "Placeholder"
            ]
        hlo = lowered(ops)
        loops[kind.__name__] = {"loops": hlo.count(" while("), "scatters": hlo.count(" scatter(")}
    return loops


def lowered(ops):
    """Returns the HLO of these ops, in a function whose inputs are not constants."""
    ops = [
        op for op in ops if op.type not in ("TPUReplicateMetadata", "NoOp", "TPUCompilationResult")
    ]
    inside, variables = set(ops), {}
    for x in (x for op in ops for x in op.inputs if x.op not in inside and x.dtype == tf.resource):
        source = x
        while not (data := get_resource_handle_data(source)).shape_and_type:
            source = source.op.inputs[0]
        kind = data.shape_and_type[0]
        variables[x.name] = tf.Variable(
            tf.zeros(tf.TensorShape(kind.shape), tf.as_dtype(kind.dtype))
        )

    def step():
        graph, made = graphs.current_graph(), {}
        graphs.adopt_functions(ops[0].graph)
        made.update({name: graph.capture(v.handle) for name, v in variables.items()})
        for op in ops:
            for x in (x for x in op.inputs if x.name not in made):
                made[x.name] = tf.cast(tf.random.uniform(x.shape), x.dtype)
            inputs = [made[x.name] for x in op.inputs]
            if op.type == "CrossReplicaSum":  # Only a build for TPUs has its kernel.
                outputs = [2 * inputs[0]]
            else:
                attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
                types = [x.dtype for x in op.outputs]
                outputs = graph._create_op_internal(
                    op.type, inputs, types, attrs=attributes
                ).outputs
            made.update(zip((x.name for x in op.outputs), outputs, strict=True))
        return tf.constant(0)

    function = tf.function(step, jit_compile=True, autograph=False)
    return function.experimental_get_compiler_ir()(stage="hlo", device_name="/device:CPU:0")


def fused_kernels(c):
    """The fused ops in the steps of Keras 2, with the rows or channels that each replica gives."""

    def fused(layer, declare=lambda model: model):
        def make():
            rest = [layers.Reshape((2, 1, 2)), layer(), layers.Flatten(), layers.Dense(1)]
            return declare(keras.Sequential([keras.Input((4,)), layers.Dense(4), *rest]))

        model = compiled(c, make)
        calls = [
            lambda call=call: call(model, X[:16], Y[:16], batch_size=8)
            for call in (c.fit, c.evaluate)
        ]
        return [sum(op.type.startswith("FusedBatchNorm") for op in traced(call)) for call in calls]

    return {
        "LayerNormalization": fused(layers.LayerNormalization),
        "BatchNormalization": fused(layers.BatchNormalization),
        "per_replica": fused(layers.BatchNormalization, su.per_replica),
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


def xla_by_default(c):
    """Whether a step is compiled, for each value of `jit_compile`, and what is said."""
    results = {}
    simulated_gpus.WITHOUT_XLA.stop()
    for asked in ("auto", True, False):
        with Messages() as lines:
            results[asked] = keras_compat.wants_xla(compiled(c, jit_compile=asked)), lines
    simulated_gpus.WITHOUT_XLA.start()
    return results


def before(op):
    """The ops that must have run."""
    waiting, found = [op], set()
    while waiting:
        last = waiting.pop()
        new = {*(x.op for x in last.inputs), *last.control_inputs} - found
        found |= new
        waiting += new
    return found
