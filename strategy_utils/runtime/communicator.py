"""Exchanges values among the synchronous tasks, from Python."""

import atexit
import contextlib
import functools
import hashlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils import errors
from strategy_utils._compat.types import Nest
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.runtime.collectives import Group
from strategy_utils.runtime.context import TaskContext
from strategy_utils.runtime.health import HealthMonitor
from strategy_utils.runtime.notices import error_text, failure_message

_FAILURE = "leaving a call by an exception"
_TELLING_SECONDS = 5.0  # The others learn of a failure in less, unless their own code holds them.
_SLOT_BYTES = 256
_CHUNK_BYTES = 4 << 20
_HOST = "/device:CPU:0"
_GROUP_KEY = 1_900_000_000  # Far above the keys that strategies count up from 1.
_instance_keys = itertools.count(1_000_000_000)  # These are far above the strategies' too.


class Communicator:
    """Collectives among a job's tasks. Every task must make the same calls in the same order."""

    def __init__(self, context: TaskContext, health: HealthMonitor) -> None:
        self._context, self._health = context, health
        self.size, self.rank = context.size, context.rank
        self._telling: threading.Thread | None = None
        self._shared_error: BaseException | None = None

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Makes the other tasks raise a `ClusterError` if one leaves the block by an exception.

        That task takes part in one more exchange, which pairs with whichever the others come to
        next, so the job can go on. Tasks that fail alike each keep their own exception. One that
        waits inside a step cannot come, and aborts the job's collectives.
        """
        try:
            yield
        except errors.Preempted:  # The tasks have agreed on it.
            raise
        except BaseException as error:
            is_told, self._shared_error = error is self._shared_error, None
            if self.size > 1 and not (is_told or self._health.lost or self._health.has_given_up):
                self._tell_the_others(error)
            raise

    def _tell_the_others(self, error: BaseException) -> None:
        def tell(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            self._health.notices.post(error)
            if (notice := self._health.notices.standing) and notice.is_final:
                return
            atexit.register(self._health.give_up)  # Or TensorFlow would wait for the exchange.
            try:
                self._exchange(_FAILURE, error_text(error))
            except tf.errors.OpError:
                self._health.give_up()
            atexit.unregister(self._health.give_up)

        self._telling = threading.Thread(target=tell, args=[self._telling], daemon=True)
        self._telling.start()
        self._telling.join(_TELLING_SECONDS)

    def all_gather_object(self, topic: str, value: Any = None) -> list[Any]:
        """Returns every task's `value`, which must be JSON, by rank. It is also a barrier."""
        if self.size == 1:
            return [value]
        if self._telling:
            self._telling.join()
            self._telling = None
        topics, values = zip(*self._exchange(topic, value), strict=True)
        if _FAILURE in topics:
            rank = topics.index(_FAILURE)
            message = failure_message(self._context, rank, values[rank], is_final=False)
            raise self._mark_shared(errors.ClusterError(message))
        if len(set(topics)) > 1:
            where = "; ".join(
                f"{self._context.name(rank)}: {other}" for rank, other in enumerate(topics)
            )
            message = (
                f"The tasks are in different calls ({where}). Every task must call fit, evaluate, "
                "predict, restore, output_path and each step that has strategy_utils.function, in "
                "the same order; do not put them under `if is_chief(...)`. Each must also build "
                "the same models."
            )
            raise self._mark_shared(errors.UsageError(message))
        return list(values)

    def _mark_shared(self, error: Exception) -> Exception:
        """Marks an error that every task raises now, so that none needs to be told of it."""
        self._shared_error = error
        return error

    def _exchange(self, topic: str, value: Any) -> list[list[Any]]:
        """Returns each task's topic and value."""
        self._health.stalls.pass_point()
        payload = json.dumps([topic, value]).encode()
        width = _SLOT_BYTES
        self._health.is_exchanging = True
        try:
            while True:
                words = np.frombuffer(payload[:width].ljust(width), np.int32)
                slots = self._all_gather(np.append(np.int32(len(payload)), words))
                if slots[:, 0].max() <= width:
                    break
                width = (int(slots[:, 0].max()) + 3) // 4 * 4
            self._health.notices.exchanges += 1
        finally:
            self._health.is_exchanging = False
        return [json.loads(slot[1:].tobytes()) for slot in slots]

    def all_gather_tensors(self, topic: str, nest: Nest) -> list[Any]:
        """Returns every task's nested lists of dense tensors, by rank."""
        if self.size == 1:
            return [nest]
        flat = tf.nest.flatten(nest)
        raws = [_as_bytes(tensor) for tensor in flat]
        described = [
            f"{x.dtype.name} {len(raw)} {x.shape.as_list()}"
            for x, raw in zip(flat, raws, strict=True)
        ]
        layouts = self.all_gather_object(topic, tf.nest.pack_sequence_as(nest, described))
        results = []
        for rank, layout in enumerate(layouts):
            entries = [entry.split(" ", 2) for entry in tf.nest.flatten(layout)]
            counts = [int(count) for _, count, _ in entries]
            if rank == self.rank:
                data = raws[0] if len(raws) == 1 else np.concatenate([np.zeros(0, np.uint8), *raws])
                self._broadcast_bytes(data, rank)
                with tf.device(_HOST):
                    tensors = list(map(tf.identity, flat))
            else:
                self._broadcast_bytes(data := np.empty(sum(counts), np.uint8), rank)
                parts = np.split(data, np.cumsum(counts)[:-1])
                tensors = [
                    _from_bytes(part, tf.as_dtype(dtype), json.loads(shape))
                    for part, (dtype, _, shape) in zip(parts, entries, strict=False)
                ]
            results.append(tf.nest.pack_sequence_as(layout, tensors))
        return results

    def broadcast(self, topic: str, array: np.ndarray | None) -> np.ndarray:
        """Returns the chief's array, bit for bit, on every task."""
        layout = None if array is None else [array.dtype.str, array.shape]
        dtype, shape = self.all_gather_object(topic, layout)[0]
        array = (
            np.empty(shape, dtype) if array is None or self.rank else np.require(array, None, "C")
        )
        if self.size > 1:
            self._broadcast_bytes(array.reshape(-1).view(np.uint8), 0)
        return array

    def require_same(self, topic: str, settings: dict[str, str]) -> None:
        """Refuses tasks that differ in a setting, naming it and each task's value."""
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        if len(set(self.all_gather_object(topic, digest))) == 1:
            return
        by_rank, lines = self.all_gather_object(topic, settings), []
        for name in dict.fromkeys(name for values_of_task in by_rank for name in values_of_task):
            values = [values_of_task.get(name, "none") for values_of_task in by_rank]
            if len(set(values)) > 1:
                shown = (f"{self._context.name(r)} has {v[:200]}" for r, v in enumerate(values))
                lines.append(f"{name}: {', '.join(shown)}")
        raise errors.UsageError(
            f"The tasks differ in {'; and in '.join(lines[:4])}. Run the same program, with the "
            "same flags and package versions, on every task."
        )

    def _broadcast_bytes(self, data: np.ndarray, root: int) -> None:
        """Fills `data` with the bytes of the task whose rank is `root`."""
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            count = -(-len(chunk) // 4)
            wiring = {"group_size": self.size, "group_key": _GROUP_KEY}
            wiring["instance_key"] = _instance_key("broadcast", root, count)
            with tf.device(_HOST):
                if self.rank == root:
                    words = np.pad(chunk, (0, -len(chunk) % 4)).view(np.int32)
                    tf.raw_ops.CollectiveBcastSendV2(input=words, **wiring)
                else:
                    words = tf.raw_ops.CollectiveBcastRecvV2(shape=[count], T=tf.int32, **wiring)
                    chunk[:] = np.asarray(words).view(np.uint8)[: len(chunk)]

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        """Returns each task's row, by rank. TensorFlow orders the tasks by their names as text."""
        with tf.device(_HOST):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=np.append(np.int32(self.rank), row)[None],
                group_size=self.size,
                group_key=_GROUP_KEY,
                instance_key=_instance_key("gather", len(row)),
                ordering_token=[],
                communication_hint="ring",
            ).numpy()
        return rows[np.argsort(rows[:, 0]), 1:]

    @functools.cached_property
    def group(self) -> Group:
        """Returns the group of the tasks' CPUs, for collectives in a graph."""
        if self.size == 1:
            return Group(0, 1)
        with tf.init_scope(), outside_scope(), tf.device(_HOST):
            self._token = tf.Variable(0.0, trainable=False)
        token = self._token.handle
        return Group(self.rank, self.size, _GROUP_KEY + 1, token, device=_HOST, are_hosts=True)

    def on_chief(self, topic: str, action: Callable[[], Any]) -> Any:
        """Runs `action` on the chief. Every task gets its result, or its error."""
        if self.size == 1:
            return action()
        outcome = None
        if self.rank == 0:
            try:
                outcome = {"result": action()}
            except errors.StrategyUtilsError as error:
                outcome = {"error": type(error).__name__, "message": str(error)}
        with self._health.guard(self._health.stalls.activity or topic):
            outcome = self.all_gather_object(topic, outcome)[0]
        if "error" in outcome:
            raise getattr(errors, outcome["error"])(outcome["message"])
        return outcome["result"]


@functools.cache
def _instance_key(*kind: Any) -> int:
    """Returns one key for each kind of call. TensorFlow keeps each, which fragments the heap."""
    return next(_instance_keys)


def _as_bytes(tensor: tf.Tensor) -> np.ndarray:
    if tensor.dtype == tf.string:
        return np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8)
    return np.asarray(tensor).reshape(-1).view(np.uint8)


def _from_bytes(data: np.ndarray, dtype: tf.DType, shape: list[int]) -> tf.Tensor:
    with tf.device(_HOST):
        if dtype == tf.string:
            return tf.io.parse_tensor(data.tobytes(), dtype)
        return tf.constant(data.view(dtype.as_numpy_dtype).reshape(shape))
