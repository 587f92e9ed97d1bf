"""Sending tensors in buckets while the backward pass goes on."""

import tensorflow as tf

from strategy_utils.training.replicas.held import Held, Peers

# Nothing overlaps the last bucket, so it should be small, but a ring cuts it into a message for
# each replica. Both numbers count values.
_MESSAGE, _LARGEST_BUCKET = 1 << 17, 1 << 22


class Buckets:
    """Small tensors are copied into a bucket, which is sent once it is full. Others go alone."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._capacity = min(_MESSAGE * peers.group.size, _LARGEST_BUCKET)
        self._open: list[Held] = []
        self._values = 0
        self._sent: list[list[Held]] = []

    def add(self, held: Held, values: int) -> None:
        if held.whole is not None or held in self._open or self._peers.is_alone:
            return
        if values >= self._capacity:
            self._send([held])
            return
        self._open.append(held)
        self._values += values
        if self._values >= self._capacity:
            self._send_open()

    def finish(self) -> None:
        """Makes all that was added whole.

        The sums of two buckets are held back until the last two can start, so that their weights'
        updates fill the wait for those. Holding back all would cost a copy of the weights.
        """
        self._send_open()
        held_back, last = self._sent[-4:-2], self._sent[-2:]
        with tf.control_dependencies([held.own for bucket in last for held in bucket]):
            for bucket in held_back:
                for held in bucket:
                    held.whole = tf.identity(held.whole)
        self._sent = []

    def _send_open(self) -> None:
        if self._open:
            self._send(self._open)
        self._open, self._values = [], 0

    def _send(self, bucket: list[Held]) -> None:
        self._peers.exchange(bucket)
        self._sent.append(bucket)
