"""Defines what the training loops ask of a runner."""

import contextlib
import dataclasses
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from strategy_utils._compat.types import Logs, Nest
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.sources import Source
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.step import Step


class Rows(NamedTuple):
    """A task has `held` of a global batch's `total` rows, from `start` on."""

    start: int
    held: int
    total: int


@dataclasses.dataclass
class LoopResult:
    """Holds what one call of several steps gave.

    Attributes:
        steps: Fewer than were asked for at the end of the data, or when the call is overdue.
        logs: As after the last step.
        digest: A hash of the global batches, if several tasks read them.
        outputs: For `predict_step`, each step's.
        rows: For each of those, this task's rows in the step's batch.
    """

    steps: int
    examples: int
    logs: Logs
    digest: int = 0
    outputs: list[Nest] = dataclasses.field(default_factory=list)
    input_seconds: float = 0.0
    rows: list[Rows] = dataclasses.field(default_factory=list)


class Runner(Protocol):
    """Runs a model's `train_step`, `test_step` or `predict_step`, many at a call.

    Attributes:
        seconds_per_loop: How long a call should take: long enough to hide its cost, short enough
            to notice a signal.
        needs_whole_batch: Once it is built, whether each task must have all of a global batch.
    """

    step: Step
    job: Job
    seconds_per_loop: float
    needs_whole_batch: bool

    def input_contexts(self) -> list[tf.distribute.InputContext]:
        """Returns a context for each pipeline that this task reads, if the data is a function."""

    def cursor(self, source: Source) -> Cursor:
        """Returns a cursor, not yet started, that reads the source as this runner needs it."""

    def build(self, cursor: Cursor) -> None:
        """Creates every variable, and prepares the steps for data like the cursor's."""

    def session(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context for the calls of one `fit`, `evaluate` or `predict`."""

    def run(self, cursor: Cursor, count: int) -> LoopResult:
        """Runs up to `count` steps."""


def as_python(logs: Logs) -> dict[str, Any]:
    """Returns the logs as floats, or as arrays where a metric has several values."""
    arrays = {name: tf.convert_to_tensor(value).numpy() for name, value in sorted(logs.items())}
    return {name: float(array) if array.ndim == 0 else array for name, array in arrays.items()}
