"""Cases whose activations do not fit into 100 MB."""

import numpy as np
import tensorflow as tf

from tests.programs.common import Messages, compiled, error_of, keras, layers, same_start
from tests.programs.micro_batches import with_size


def tower():
    """Each example has 64 items, and about 200 kB of activations."""
    middle = [layers.Dense(width, "tanh") for width in (256, 4, 256)]
    last = [layers.GlobalAveragePooling1D(), layers.Dense(8)]
    return keras.Sequential([keras.Input((64, 1)), *middle, *last])


class Retrieval(keras.Model):
    """Two towers, with every other candidate of the batch as a negative."""

    def __init__(self):
        super().__init__()
        self.queries, self.candidates, self.built = tower(), tower(), True

    def call(self, pair):
        return tf.matmul(self.queries(pair[0]), self.candidates(pair[1]), transpose_b=True)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        own = tf.range(tf.shape(y_pred)[0])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(own, y_pred))


def retrieval(c, rows=512):
    queries = np.random.default_rng(0).normal(size=(rows, 64, 1)).astype("float32")
    model = compiled(c, lambda: same_start(Retrieval()), loss=None)
    with Messages() as lines:
        history = c.fit(model, (queries, queries + 0.1), batch_size=rows, shuffle=False).history
    return {"weights": model.get_weights(), "history": history, "lines": lines}


def large_batch(c):
    with with_size(c, 32):
        return retrieval(c, 16_384)["history"]


def batch_that_fits(c):
    """A later call with a larger batch, and no fixed number of rows, must choose anew."""
    queries = np.zeros((513, 64, 1), "float32")
    model = compiled(c, Retrieval, loss=None)
    with Messages() as lines:
        for rows, batch_size in ((33, 32), (513, 512)):
            c.fit(model, (queries[:rows], queries[:rows]), batch_size=batch_size)
    return lines


def running_out(c):
    return error_of(lambda: retrieval(c, 512 * c.replicas))
