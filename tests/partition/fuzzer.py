"""A differential fuzzer: random programs with their gradients, on replicas against one device.

    TF_ENABLE_ONEDNN_OPTS=0 python -m tests.partition.fuzzer 0 2000  # oneDNN is slow to start.

A seed fixes the program, the batches and the data. `tests/programs/fuzzed.py` takes the same
programs through `model.fit`.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import gc
import random
import sys
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from strategy_utils.errors import UsageError
from tests.partition.quick_tracing import quick_tracing, unoptimised
from tests.partition.simulation import Simulation, difference, numbers

# The rows of each batch, and whether the trace knows them. The width is 4, so some sizes coincide.
BATCHES = [
    *(([rows, rows], True) for rows in (1, 2, 3, 4, 5, 6)),
    *((rows, False) for rows in ([6, 6], [4, 4], [5, 4], [4, 1], [2, 1])),
]
WEIGHTS = [numbers(4, 4) * 0.6, numbers(48, 6) * 0.6, numbers(2) * 0.6]


def rank(a):
    return a.shape.rank


def axis(r, a):
    return r.randrange(rank(a))


def size(a, i):
    """Returns a size as Keras does: as a Python number if it is static."""
    return tf.shape(a)[i] if a.shape[i] is None else a.shape[i]


def shape(a):
    return [size(a, i) for i in range(rank(a))]


def ids(a, count):
    return (tf.cast(a > 0, "int32") + tf.cast(a > 0.43, "int32")) * (count - 1) // 2


def at(a, i, what):
    return a[(slice(None),) * i + (what,)]


def dense(r, m, a, b):
    return tf.tanh(a @ m.middle[: size(a, -1), : r.choice([1, 2, 3, 4, 6])])


def reshape(r, m, a, b):
    s, i, k = shape(a), axis(r, a), r.choice([1, 2, 3, 4])
    forms = [[-1], [-1, k], [k, -1], [s[0], -1], [-1, s[-1]], [s[0], k, -1], [k, s[0], -1]]
    forms += [[*s[:i], -1, *s[i + 2 :]], [*s[:i], k, -1, *s[i + 1 :]], s[::-1], tf.shape(b)]
    return tf.reshape(a, r.choice(forms))


def einsum(r, m, a, b):
    left, right = ("".join(r.sample("ijkl", rank(x))) for x in (a, b))
    labels = sorted(set(left + right))
    result = "".join(r.sample(labels, r.randint(0, len(labels))))
    return tf.einsum(f"{left},{right}->{result}", a, b)


def inner_gradient(r, m, a, b):
    with tf.GradientTape() as tape:
        tape.watch(a)
        result = tf.sin(OPS[r.choice(["dense", "binary", "reduce", "take", "cumsum"])](r, m, a, b))
    return tf.convert_to_tensor(tape.gradient(result, a))


def keeping_shape(r, m, a, b, depth=0):
    """Returns a function of a tensor like `a`, which may have control flow and effects."""
    i, seed = axis(r, a), r.randrange(999)
    functions = [
        lambda z: tf.sin(2 * z),
        lambda z: z * tf.reduce_mean(b),
        lambda z: tf.reverse(z, [i]),
        lambda z: z * tf.reduce_mean(z, i, keepdims=True),
        lambda z: tf.cos(z) * a,
        lambda z: z * m.middle[0, 0],
        lambda z: effect(random.Random(seed), m, z, b),
    ]
    if depth < 2:
        functions += [
            lambda z, f=f: f(random.Random(seed), m, z, b, depth + 1) for f in (cond, loop)
        ]
    return r.choice(functions)


def cond(r, m, a, b, depth=0):
    first, second = (keeping_shape(r, m, a, b, depth) for _ in range(2))
    chooser = tf.reduce_sum(r.choice([b, m.middle[r.randrange(9)]])) > 0.01
    return tf.cond(chooser, lambda: first(a), lambda: second(a))


def loop(r, m, a, b, depth=0):
    function, i = keeping_shape(r, m, a, b, depth), axis(r, a)
    count = r.choice([2, size(a, i) % 3, tf.cast(tf.reduce_max(b) > 0.5, "int32") + 1])

    def body(n, z, total):
        return n + 1, tf.ensure_shape(function(z), z.shape), total + tf.reduce_mean(z)

    _, z, total = tf.while_loop(lambda n, *_: n < count, body, (0, a, 0.0), maximum_iterations=3)
    return z * tf.cos(total)


def growing_loop(r, m, a, b):
    """Runs a loop whose variable starts as one row."""
    scalar, loose = tf.TensorShape([]), tf.TensorShape([None, *a.shape[1:]])
    start = (0, tf.stop_gradient(a[:1]), 0.0)
    body = lambda n, z, total: (n + 1, z / 2 + tf.stop_gradient(a), total + tf.reduce_sum(z))  # noqa: E731
    return a * tf.cos(tf.while_loop(lambda n, *_: n < 3, body, start, (scalar, loose, scalar))[2])


def effect(r, m, a, b):
    """Returns a tensor like `a`, after an effect. `m.log` has what Python has seen."""
    kind, seen = r.randrange(5), tf.reduce_sum(tf.stop_gradient(r.choice([a, b])))
    if m.table is None or kind == 0:
        return tf.debugging.check_numerics(a, "not finite")
    if kind == 1:
        with tf.control_dependencies([tf.debugging.assert_less(b, 1e30)]):
            return tf.identity(a)
    if kind == 2:
        tf.numpy_function(lambda x: m.log.append(float(x)), [seen], [])
        return a
    if kind == 3:
        count = tf.numpy_function(
            lambda x: np.float32(m.log.append(float(x)) or len(m.log) % 3), [seen], tf.float32
        )
        return a * tf.cos(tf.reshape(count, []))
    count = tf.reshape(m.table.lookup(1), []) + 1
    m.table.insert(1, count)
    return a * tf.cos(count)


def two_views(r, m, a, b):
    both, count = tf.sin(tf.concat([a, a * a], 0)), size(a, 0)
    return r.choice(
        [lambda: both[:count] * both[count:], lambda: tf.subtract(*tf.split(both, 2))]
    )()


def last_token(r, m, a, b):
    last = ids(tf.reshape(a, [size(a, 0), -1])[:, 0], size(a, 1))
    rows = r.choice([tf.range(size(a, 0)), tf.range(size(a, 0))[::-1]])
    return tf.gather_nd(a, tf.stack([rows, last], 1))


def in_a_list(r, m, a, b):
    items = tf.TensorArray(tf.float32, 2, infer_shape=False, element_shape=[None] * rank(a))
    return items.write(0, a).write(1, r.choice([b, a[:1]])).read(r.randrange(2))


def function(r, m, a, b):
    inner = keeping_shape(r, m, a, b, depth=1)
    return tf.function(inner, autograph=False)(a)


SLICES = [slice(1), slice(1, None), slice(-1, None), slice(None, None, 2), slice(2), 0, -1, None]
REDUCTIONS = [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod]
REDUCTIONS += [tf.reduce_logsumexp, tf.math.reduce_variance]
BINARY = [tf.add, tf.subtract, tf.multiply, tf.math.squared_difference]
BINARY += [lambda a, b: tf.where(a > 0.1, a, b)]


def along_an_axis(function):
    return lambda r, m, a, b: function(r, a, b, axis(r, a))


OPS = {
    **{f.__name__: f for f in (dense, reshape, einsum, inner_gradient, cond, loop, growing_loop)},
    **{f.__name__: f for f in (effect, two_views, last_token, in_a_list, function)},
    "binary": lambda r, m, a, b: r.choice(BINARY)(a, b),
    "one_row": lambda r, m, a, b: r.choice(BINARY)(dense(r, m, a[:1], b), b),
    "outer": along_an_axis(
        lambda r, a, b, i: r.choice(BINARY)(tf.expand_dims(a, i), tf.expand_dims(b, axis(r, b)))
    ),
    "weight": lambda r, m, a, b: (
        a * tf.reshape(m.middle[0, : r.choice([2, 3, 4, 6])], [-1] + [1] * axis(r, a))
    ),
    "reduce": along_an_axis(
        lambda r, a, b, i: r.choice(REDUCTIONS)(
            a, r.sample(range(rank(a)), i + 1), r.random() < 0.5
        )
    ),
    "transpose": lambda r, m, a, b: tf.transpose(a, r.sample(range(rank(a)), rank(a))),
    "concat": along_an_axis(lambda r, a, b, i: tf.concat([a, b], i)),
    "stack": lambda r, m, a, b: tf.stack([a, b], r.randint(0, rank(a))),
    "split": along_an_axis(lambda r, a, b, i: tf.multiply(*tf.split(a, 2, i))),
    "tile": lambda r, m, a, b: tf.tile(a, [r.choice([1, 1, 2, size(b, 0)]) for _ in a.shape]),
    "repeat": along_an_axis(lambda r, a, b, i: tf.repeat(a, 2, i)),
    "broadcast": lambda r, m, a, b: tf.broadcast_to(
        a, r.choice([shape(b), [size(b, 0), *shape(a)]])
    ),
    "slice": along_an_axis(lambda r, a, b, i: at(a, i, r.choice(SLICES))),
    "half": along_an_axis(
        lambda r, a, b, i: at(a, i, slice(r.choice([size(a, i) // 2, size(b, 0)])))
    ),
    "pad": lambda r, m, a, b: tf.pad(a, [r.choice([[0, 0], [0, 0], [1, 0]]) for _ in a.shape]),
    "sort": along_an_axis(lambda r, a, b, i: tf.sort(a, i)),
    "top_k": lambda r, m, a, b: tf.math.top_k(a, (size(a, -1) + 1) // 2).values,
    "cumsum": along_an_axis(lambda r, a, b, i: tf.cumsum(a, i)),
    "roll": along_an_axis(lambda r, a, b, i: tf.roll(a, 1, i)),
    "softmax": along_an_axis(lambda r, a, b, i: tf.nn.softmax(a, i)),
    "gather": along_an_axis(
        lambda r, a, b, i: tf.gather(a, ids(b, size(a, i)), axis=i, batch_dims=r.randint(0, i))
    ),
    "take": along_an_axis(
        lambda r, a, b, i: tf.experimental.numpy.take_along_axis(a, ids(b, size(a, i)), i)
    ),
    "gather_nd": along_an_axis(
        lambda r, a, b, i: tf.gather_nd(a, ids(b, size(a, i))[..., None], i)
    ),
    "segments": lambda r, m, a, b: tf.math.unsorted_segment_sum(
        a, ids(b, count := r.choice([3, size(a, 0)])), count
    ),
    "mask": along_an_axis(
        lambda r, a, b, i: tf.boolean_mask(a, tf.reshape(b, [size(b, 0), -1])[:, 0] > 0.1, axis=i)
    ),
    "matmul": lambda r, m, a, b: tf.matmul(a, b, r.random() < 0.5, r.random() < 0.5),
    "eye": lambda r, m, a, b: a * (1 - tf.eye(size(a, -2), size(a, -1))),
    "size": lambda r, m, a, b: a / tf.cast(1 + r.choice([size(b, 0), tf.size(b)]), a.dtype),
    "fill": along_an_axis(lambda r, a, b, i: a + tf.fill(shape(a)[i:], tf.reduce_mean(b))),
    "dropout": lambda r, m, a, b: tf.nn.experimental.stateless_dropout(
        a, 0.3, (1, 2), noise_shape=[r.choice([n, n, 1]) for n in shape(a)]
    ),
    "noise": lambda r, m, a, b: a + tf.random.stateless_normal(shape(b), (3, 4)),
    "map_fn": lambda r, m, a, b: tf.map_fn(lambda z: tf.sin(z) * tf.reduce_mean(z), a),
}


class Program(NamedTuple):
    """Each step is an op's name, the places of its two inputs, and a seed."""

    steps: list
    rows: list
    is_static: bool

    def batches(self):
        return [[numbers(n, 4, seed=2 * i + j) for j in (0, 1)] for i, n in enumerate(self.rows)]

    def values(self, state, x, y):
        values = [tf.tanh(x @ state.before), y]
        for name, a, b, seed in self.steps:
            values.append(OPS[name](random.Random(seed), state, values[a], values[b]))
        return values

    def loss(self, state, x, y):
        """Returns a loss that is made of the values that no step uses."""
        used, loss = {a for _, a, _, _ in self.steps} | {1}, 0.0
        for place, z in enumerate(self.values(state, x, y)):
            if place not in used:
                z = tf.tanh(z) * state.after[0]
                for i in range(rank(z) if place % 2 else 0):  # So that order matters.
                    places = tf.cast(tf.range(size(z, i)), z.dtype)
                    z += tf.reshape(places, [-1] + [1] * (rank(z) - i - 1))
                z = tf.sin(z + state.after[1])
                loss += tf.reduce_mean(z) if place % 3 else tf.reduce_sum(z) / 20
        return loss


@dataclasses.dataclass
class State:
    """What a program uses beside its batch. One that has no table calls no Python either."""

    before: tf.Tensor
    middle: tf.Tensor
    after: tf.Tensor
    table: object = None
    log: list = dataclasses.field(default_factory=list)


def new_state():
    table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.float32, 0.0)
    return State(*map(tf.constant, WEIGHTS), table)


def generate(seed):
    """Returns a seed's program. Each step is tried eagerly, and kept if every batch allows it."""
    r, state = random.Random(seed), new_state()
    program, length = Program([], *r.choice(BATCHES)), r.randint(3, 6)
    names = [*OPS, "dense", "binary", "binary", "reshape"]
    pools = [program.values(state, *map(tf.constant, batch)) for batch in program.batches()]
    while len(program.steps) < length:
        name, count = r.choice(names), len(pools[0])
        for _ in range(8):
            a, b, own = (
                r.choice([count - 1, r.randrange(count)]),
                r.randrange(count),
                r.randrange(999),
            )
            with contextlib.suppress(Exception):
                made = [OPS[name](random.Random(own), state, pool[a], pool[b]) for pool in pools]
                if all(
                    0 < tf.size(z) < 3000 and rank(z) < 5 and np.isfinite(z).all() for z in made
                ):
                    program.steps.append((name, a, b, own))
                    pools = [[*pool, z] for pool, z in zip(pools, made, strict=True)]
                    break
    return program


def verdict(program, replicas, tolerance=None, micro_batch_size=None):
    """Returns "agreed", "invalid" if one device cannot run the program, or what went wrong."""
    state = new_state()

    def step(x, y, *weights):
        state.before, state.middle, state.after = weights
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = program.loss(state, x, y)
        return [
            loss,
            *(tf.convert_to_tensor(g) for g in tape.gradient(loss, weights) if g is not None),
        ]

    def outcome(run):
        state.log.clear()
        state.table.insert(1, 0.0)
        results = [run([*batch, *WEIGHTS]) for batch in program.batches()]
        return results, [*sorted(state.log), float(state.table.lookup(1))]

    try:
        simulation = Simulation(
            step, [*program.batches()[0], *WEIGHTS], 2, program.is_static, micro_batch_size
        )
        expected, effects = outcome(lambda inputs: simulation.whole(*map(tf.constant, inputs)))
        assert all(np.isfinite(x).all() for result in expected for x in result)
    except Exception as error:
        return "invalid", repr(error)[:200]
    try:
        actual, our_effects = outcome(lambda inputs: simulation.run(inputs, replicas, tolerance))
    except UsageError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"
    gaps = [
        difference(ours, theirs)
        for wanted, of_replicas in zip(expected, actual, strict=True)
        for result in of_replicas
        for ours, theirs in zip(result, wanted, strict=True)
    ]
    gaps.append(difference(tf.constant(our_effects), tf.constant(effects)))
    return ("agreed", "") if max(gaps) <= 1e-3 else ("wrong", f"off by {gaps}")


def settings_of(seed, in_micro_batches):
    """Returns the arguments of `verdict` with which a seed's program runs."""
    if in_micro_batches:
        return {"replicas": 1 + seed % 2, "micro_batch_size": 1 + seed // 2 % 3}
    return {"replicas": 2 + seed % 2}


def shrunk(program, fails):
    """Drops one step at a time, while the program still fails. Its users take its first input."""
    for place in reversed(range(len(program.steps))):
        first = program.steps[place][1]
        moved = lambda i, at=place + 2, first=first: i if i < at else first if i == at else i - 1  # noqa: E731
        steps = [(name, moved(a), moved(b), seed) for name, a, b, seed in program.steps]
        fewer = program._replace(steps=steps[:place] + steps[place + 1 :])
        if fewer.steps and fails(fewer):
            program = fewer
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--micro_batches", action="store_true", help="cut each batch in time too")
    tf.get_logger().setLevel("ERROR")
    tf.debugging.disable_traceback_filtering()
    arguments, counts = parser.parse_args(), collections.Counter()
    for seed in range(arguments.first, arguments.end):
        program = generate(seed)
        judge = functools.partial(verdict, **settings_of(seed, arguments.micro_batches))
        kind, detail = judge(program)
        counts[kind] += 1
        if kind in ("wrong", "crashed"):
            program = shrunk(program, lambda x, judge=judge, kind=kind: judge(x)[0] == kind)
        print(seed, kind, *([] if kind == "agreed" else [program, detail]), flush=True)
    print(dict(counts))
    sys.exit(bool(counts["wrong"] + counts["crashed"]) or counts["invalid"] > counts["agreed"])


if __name__ == "__main__":
    gc.freeze()  # Or every collection goes through all of TensorFlow's modules.
    gc.set_threshold(200_000, 2, 2)
    with quick_tracing(), unoptimised():
        main()
