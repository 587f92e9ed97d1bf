"""Sending tensors in buckets while the backward pass goes on."""

import collections

import tensorflow as tf

from strategy_utils.partition.mesh import LocalTensor, Mesh


class Buckets:
    """Small tensors are copied into a bucket, which is sent once it is full. Others go alone.

    Tensors share a bucket only if they are due in the same round. So an exchange that the next
    layer waits for, such as BatchNorm's, carries no weight's gradient.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._round = mesh, 0
        self._open: dict[int, list[LocalTensor]] = collections.defaultdict(list)
        self._sent: dict[int, list[list[LocalTensor]]] = collections.defaultdict(list)

    def add(self, tensor: LocalTensor, due: int) -> None:
        """Takes a tensor that must be whole when round `due` begins."""
        if tensor.whole is not None:
            return
        capacity = self._mesh.group.bucket_values
        if _values([tensor]) >= capacity:
            self._send([tensor], due, in_background=True)
            return
        self._open[due].append(tensor)
        if _values(self._open[due]) >= capacity:
            self._send(self._open.pop(due), due, in_background=True)

    def end_round(self) -> None:
        """Makes whole all that is due in the next round.

        The sums of two buckets are held back until the last two can start, so that their weights'
        updates fill the wait for those. Holding back all would cost a copy of the weights.
        """
        due = self._round + 1
        if due in self._open:
            self._send(self._open.pop(due), due, in_background=False)
        sent = self._sent.pop(due, [])
        with tf.control_dependencies([tensor.local for bucket in sent[-2:] for tensor in bucket]):
            for bucket in sent[-4:-2]:
                for tensor in bucket:
                    tensor.whole = tf.identity(tensor.whole)
        self._round = due

    def _send(self, bucket: list[LocalTensor], due: int, in_background: bool) -> None:
        self._mesh.exchange(bucket, in_background)
        self._sent[due].append(bucket)


def _values(bucket: list[LocalTensor]) -> int:
    return sum(tensor.traced.shape.num_elements() or 0 for tensor in bucket)
