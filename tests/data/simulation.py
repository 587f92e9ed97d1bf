"""The workers of a job as threads of one process, which read their data and train nothing."""

import json
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from strategy_utils.data import batches
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.datasets import DatasetSource
from strategy_utils.data.sources import LocalReplicas

SECONDS = 120


class Communicator:
    """Exchanges values between threads. They take turns, since they share global generators."""

    def __init__(self, rank, slots, barrier, turn):
        self.rank, self.size = rank, len(slots)
        self._slots, self._barrier, self._turn = slots, barrier, turn

    def all_gather_tensors(self, topic, value):
        self._slots[self.rank] = topic, value
        self._turn.release()
        try:
            self._barrier.wait()
            topics, values = zip(*self._slots, strict=True)
            self._barrier.wait()
        finally:
            assert self._turn.acquire(timeout=SECONDS)
        assert len(set(topics)) == 1, topics
        return list(values)

    def all_gather_object(self, topic, value):
        return list(map(json.loads, self.all_gather_tensors(topic, json.dumps(value))))


def on_workers(size, work):
    """Returns the future of `work(job)` for each worker, when all have ended."""
    slots, barrier, turn = [None] * size, threading.Barrier(size, timeout=SECONDS), threading.Lock()

    def run(rank):
        context = types.SimpleNamespace(
            rank=rank, size=size, is_chief=not rank, name="worker {}".format
        )
        communicator = Communicator(rank, slots, barrier, turn)
        with turn:
            return work(types.SimpleNamespace(context=context, communicator=communicator))

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(run, rank) for rank in range(size)]


def read_epochs(job, dataset, epochs, steps=None, after_epoch=lambda: None):
    """Returns, for each epoch, the inputs of the rows that this worker would train on."""
    source, rank = DatasetSource(dataset), job.context.rank
    source.is_for_training, source.steps = True, steps
    replicas = LocalReplicas(rank, rank + 1, job.context.size)
    cursor, by_epoch = Cursor(source, replicas=replicas), []
    cursor.start(job)
    for _ in range(epochs):
        read = []
        while cursor.left != 0 and len(read) != steps:
            cursor.bounded(1)
            batch = next(cursor.next_iterator(), None)
            cursor.advance(batch is not None)
            if batch is None:
                break
            read.append(own_inputs(batch, replicas, source.is_split))
        (cursor.pause if steps else cursor.end_pass)()
        by_epoch.append(np.concatenate(read))
        after_epoch()
    return by_epoch


def own_inputs(batch, replicas, is_split):
    total = int(batch[0].size_and_hash[0, 0] if is_split else batches.rows(batch))
    start, stop = (replicas.start_of(replica, total) for replica in (replicas.first, replicas.stop))
    inputs = batches.unpack(batch[1] if is_split else batch)[0].numpy()
    return inputs[: stop - start] if is_split else inputs[start:stop]
