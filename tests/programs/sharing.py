"""Marks a case as one that must agree with stock Keras, and says how its steps must be shared.

A step that no replica divides also agrees, so such a case returns what the replicas did as well.
"""

import contextlib
import functools
import warnings

import tensorflow as tf

import strategy_utils as su
from strategy_utils._patches.attributes import patched
from strategy_utils.partition.marks import Mark
from strategy_utils.partition.placements import REPLICATE
from strategy_utils.partition.plan import OpPlan
from tests.programs.common import BATCH, KERAS_3, Messages, layers

PERHAPS = "if its parts need it"
# An op with this mark runs on every replica, on whatever that has of its input.
ON_EACH_REPLICA = Mark(lambda node: OpPlan([None], [REPLICATE], equals_whole=False), is_needed=True)


def same_as_stock(gathers=None, rows=BATCH, share=None, tolerance=1e-5, declared=False):
    """Marks a case, whose `c.fit` is then `model.fit` on Keras 3, and `su.fit` on Keras 2.

    Args:
      gathers: Why some of its steps gather rows. Left out, none may.
      rows: The most that the model's last dense layer gets on one device.
      share: The most of those that a replica may get. Left out, an equal one.
      tolerance: Of every number that the case returns.
      declared: Whether its steps run as `per_example` declares.
    """
    expected = {"gathers": gathers, "rows": rows, "share": share, "tolerance": tolerance}

    def decorate(case):
        @functools.wraps(case)
        def run(c, *arguments):
            c.expected, path = {**expected, "declared": declared}, c.folder / f"rows.{c.rank}"
            for name in ("fit", "evaluate", "predict"):
                setattr(c, name, functools.partial(call, c, name, path))
            with Messages() as lines, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                result = case(c, *arguments)
            ours = [x for x in caught if x.category is UserWarning and "keras/" not in x.filename]
            printed = path.read_text().splitlines() if path.exists() else []
            return {
                "result": result,
                "expected": c.expected,
                "replicas": c.replicas,
                "lines": [
                    line for line in lines if line.startswith(("Each step", "Every replica"))
                ],
                "cuts": [line for line in lines if "is cut into micro-batches" in line],
                "warnings": [str(each.message) for each in ours],
                "rows": {len(line.split()) for line in printed},
            }

        return run

    return decorate


def call(c, name, path, model, *args, **options):
    options = {"verbose": 0, **options}
    if c.stock:
        return getattr(model, name)(*args, **options)
    with printing_rows(model, path) if c.replicas > 1 else contextlib.nullcontext():
        if KERAS_3 and c.strategy and "model_dir" not in options:
            return getattr(model, name)(*args, **options)
        return getattr(su, name)(model, *args, **options)


@contextlib.contextmanager
def printing_rows(model, path):
    """Has the last dense layer, or else the model, print a word for each row of its replica."""
    plain = (x for x in model._flatten_layers() if not getattr(x, "quantization_mode", None))
    layer = [model, *(layer for layer in plain if type(layer) is layers.Dense)][-1]
    own_call = layer.call

    @tf.function(autograph=False)
    def print_words(x):
        tf.print(x, summarize=-1, output_stream=f"file://{path}")
        return tf.constant(0)

    @functools.wraps(own_call)
    def printing(*args, **kwargs):
        made = own_call(*args, **kwargs)
        if tf.distribute.has_strategy():
            for_each_row = tf.reduce_any(made > 0, list(range(1, made.shape.rank)))
            ON_EACH_REPLICA.call(print_words, for_each_row)
        return made

    with patched(layer, call=tf.autograph.experimental.do_not_convert(printing)):
        yield
