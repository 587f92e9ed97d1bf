"""Sending each id to the replica that keeps its row, and the answers back, by all-to-all."""

import tensorflow as tf

from strategy_utils.runtime.collectives import Group


class Route:
    """For one vector of items on each replica. Every replica makes each call.

    All-to-all takes equal shapes, so each replica sends every other as many items as the most
    that any sends to any, and the spare ones are dropped.
    """

    def __init__(self, group: Group, receivers: tf.Tensor) -> None:
        """`receivers`: the number of the replica that each item goes to."""
        self._group = group
        chosen = tf.one_hot(receivers, group.size, dtype=tf.int64)
        everyones = group.gather(tf.reduce_sum(chosen, 0))
        self._most = tf.maximum(tf.reduce_max(everyones), 1)
        earlier = tf.reduce_sum(tf.cumsum(chosen, exclusive=True) * chosen, 1)
        # Where the real items stand in what this replica sends, and in what it receives.
        self._sent = tf.cast(receivers, tf.int64) * self._most + earlier
        is_real = tf.sequence_mask(everyones[:, group.index], self._most)
        self._received = tf.where(tf.reshape(is_real, [-1]))[:, 0]

    def send(self, items: tf.Tensor) -> tf.Tensor:
        """The items that come to this replica, in the order of their senders."""
        return self._moved(items, self._sent, self._received)

    def answer(self, answers: tf.Tensor) -> tf.Tensor:
        """Given one for each item that came, those for the items that this replica sent."""
        return self._moved(answers, self._received, self._sent)

    def _moved(self, items: tf.Tensor, places: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        shape = [self._group.size * self._most, *items.shape[1:]]
        parcels = tf.scatter_nd(places[:, None], items, shape)
        swapped = self._group.all_to_all(tf.reshape(parcels, [self._group.size, -1]))
        return tf.gather(tf.reshape(swapped, [-1, *items.shape[1:]]), wanted)
