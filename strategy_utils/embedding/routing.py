"""Sends each id to the replica that holds its row, and the answers back, by all-to-all."""

import tensorflow as tf

from strategy_utils.runtime.collectives import Group


class Route:
    """The routing of one vector of items on each replica. Every replica must call each method.

    All-to-all takes equal shapes, so each replica sends every other as many items as the most
    that any sends to any, and the spare ones are dropped.
    """

    def __init__(self, group: Group, receivers: tf.Tensor) -> None:
        """Routes item `i` to the replica whose number is `receivers[i]`."""
        self._group = group
        chosen = tf.one_hot(receivers, group.size, dtype=tf.int64)
        counts = group.gather(tf.reduce_sum(chosen, 0))
        self._capacity = tf.maximum(tf.reduce_max(counts), 1)
        earlier = tf.reduce_sum(tf.cumsum(chosen, exclusive=True) * chosen, 1)
        # Where the real items stand in what this replica sends, and in what it receives.
        self._sent = tf.cast(receivers, tf.int64) * self._capacity + earlier
        is_real = tf.sequence_mask(counts[:, group.index], self._capacity)
        self._received = tf.where(tf.reshape(is_real, [-1]))[:, 0]

    def send(self, items: tf.Tensor) -> tf.Tensor:
        """Sends the items, and returns those that this replica receives, ordered by sender."""
        return self._exchange(items, self._sent, self._received)

    def answer(self, answers: tf.Tensor) -> tf.Tensor:
        """Sends back an answer to each received item, and returns the answers to those sent."""
        return self._exchange(answers, self._received, self._sent)

    def _exchange(self, items: tf.Tensor, places: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        shape = [self._group.size * self._capacity, *items.shape[1:]]
        parcels = tf.scatter_nd(places[:, None], items, shape)
        swapped = self._group.all_to_all(tf.reshape(parcels, [self._group.size, -1]))
        return tf.gather(tf.reshape(swapped, [-1, *items.shape[1:]]), wanted)
