"""Sets a call's steps: as many as lately fitted in its time, and fewer if it is overdue.

Steps may become slow in the middle of a call, so a timer lowers the call's limit, which the graph
reads before each step. Several tasks must lower it to the same step. Asking each other before
every step would cost as much as a small step does, so each call has one exchange: when it ends or
when it is overdue. Meanwhile no task begins a step, and the limit becomes the furthest one begun.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.runtime.jobs import Job, job_of
from strategy_utils.training.step import Step

MAX_STEPS = 100_000
_LATE_SECONDS = 0.75  # After the time that a call should take.
_DRIFT_STEPS = 4  # How far a task may get ahead: the others must catch up before a call can end.
_UNDECIDED = -1
_HOST = "/device:CPU:0"
_KEY = 1_900_000_100  # A group of its own, since the exchange runs beside the steps' collectives.

_paces: "weakref.WeakKeyDictionary[Step, Pace]" = weakref.WeakKeyDictionary()


def pace_of(step: Step) -> "Pace":
    """Returns the step's pace, which lasts as long as the traces that hold its variables."""
    if step not in _paces:
        _paces[step] = Pace(job_of(step.strategy), in_step=step.method == "train_step")
    return _paces[step]


class Pace:
    """Groups steps into calls by their timing, which never changes their results.

    Attributes:
        steps: For the next call.
        is_overdue: Whether the present or last call was cut short. The same on every task.
    """

    def __init__(self, job: Job, in_step: bool) -> None:
        """With `in_step`, each step makes the tasks wait for each other, as gradients do."""
        self._may_drift = job.context.size > 1 and not in_step
        self._size, self._stalls = job.context.size, job.health.stalls
        self.steps, self.is_overdue = 1, False
        self._lock = threading.Lock()
        self._is_decided = True
        self._failure: tf.errors.OpError | None = None
        # The steps begun in this call, and its limit: for a loop in Python, and for one in a graph.
        self._begun, self._limit = 0, MAX_STEPS
        with tf.init_scope(), outside_scope(), tf.device(_HOST):
            self._graph_begun = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._graph_limit = tf.Variable(MAX_STEPS, dtype=tf.int64, trainable=False)
            self._decisions = tf.queue.FIFOQueue(1, tf.int64, [()]) if self._size > 1 else None

    def expect_other_data(self) -> None:
        """Shortens the next call, since other data may come more slowly."""
        self.steps = min(self.steps, 64)

    def adapt(self, steps: int, seconds: float, wanted_seconds: float) -> None:
        """Sets the next call's steps, given the steps and the seconds of the last one."""
        fitting = int(wanted_seconds * steps / max(seconds, 1e-6))
        # A call of fewer steps than were possible says little: its fixed cost weighs more.
        is_telling = max(steps, fitting - 1) >= self.steps
        if self.is_overdue:
            self.steps = 1
        elif steps and (is_telling or seconds > wanted_seconds):
            self.steps = max(1, min(fitting, 16 * self.steps, MAX_STEPS))

    def may_begin(self, index: Count) -> bool | tf.Tensor:
        """Tells whether step `index` of a call may read its input. The first always may."""
        if tf.executing_eagerly():
            with self._lock:
                self._begun = int(index) + 1
                return self._begun <= self._limit
        with tf.device(_HOST):
            begun = tf.cast(index, tf.int64) + 1
            # In this order, the timer either sees the step or holds it back.
            with tf.control_dependencies([self._graph_begun.assign(begun, read_value=False)]):
                limit = self._graph_limit.read_value()
            if self._decisions:
                limit = tf.cond(limit == _UNDECIDED, self._decisions.dequeue, lambda: limit)
            if not self._may_drift:
                return begun <= limit
            waits = (begun <= limit) & (begun % _DRIFT_STEPS == 0)
            return tf.cond(waits, lambda: self._greatest(begun, _KEY + 1), lambda: begun) <= limit

    @contextlib.contextmanager
    def call(self, count: int, wanted_seconds: float) -> Iterator[None]:
        """Opens a context, which every task enters, for a call of up to `count` steps."""
        if self._limit != MAX_STEPS:
            self._set_limit(MAX_STEPS)
        self.is_overdue = False
        if count == 1:
            yield
            return
        self._begun, self._is_decided, self._failure = 0, False, None
        self._graph_begun.assign(0, read_value=False)
        timer = threading.Timer(wanted_seconds + _LATE_SECONDS, self._decide, [True])
        timer.daemon = True
        timer.start()
        try:
            with self._stalls.counting(self._steps_begun):
                yield
        finally:  # After an error too, or the tasks would be an exchange apart.
            timer.cancel()
            self._decide(is_overdue=False)
        if self._failure:
            raise self._failure

    def _steps_begun(self) -> int:
        return max(self._begun, int(self._graph_begun.numpy()))

    def _decide(self, is_overdue: bool) -> None:
        """Settles the call's limit, once: on the timer's thread, or when the call has ended."""
        with self._lock:
            if self._is_decided:
                return
            self._is_decided = True
            if self._decisions is None:
                self.is_overdue = is_overdue
                if is_overdue:
                    self._set_limit(1)
            elif is_overdue:
                if self._decisions.size():  # An earlier call ended before it needed this.
                    self._decisions.dequeue()
                self._graph_limit.assign(_UNDECIDED)
                self._set_limit(self._exchange(is_overdue))
                self._decisions.enqueue(tf.constant(self._limit, tf.int64))
            else:
                self._exchange(is_overdue)

    def _set_limit(self, limit: int) -> None:
        self._limit = limit
        self._graph_limit.assign(limit, read_value=False)

    def _exchange(self, is_overdue: bool) -> int:
        """Returns the most steps that any task has begun."""
        try:
            with tf.device(_HOST):
                own = tf.constant([self._steps_begun(), int(is_overdue)], tf.int64)
                greatest = self._greatest(own, _KEY).numpy()
        except tf.errors.OpError as error:
            self._failure = error
            return 1
        self.is_overdue = bool(greatest[1])
        return max(int(greatest[0]), 1)

    def _greatest(self, own: tf.Tensor, instance_key: int) -> tf.Tensor:
        greatest = tf.raw_ops.CollectiveReduceV2(
            input=own,
            group_size=self._size,
            group_key=_KEY,
            instance_key=instance_key,
            ordering_token=[],
            merge_op="Max",
            final_op="Id",
            communication_hint="ring",
        )
        return tf.ensure_shape(greatest, own.shape)
