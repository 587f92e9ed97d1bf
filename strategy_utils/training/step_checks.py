"""Implements `STRATEGY_UTILS_CHECK`, which compares the first steps with one device's, op by op."""

import contextlib
import os
import re
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils.errors import StrategyUtilsError, UsageError
from strategy_utils.logs import log
from strategy_utils.partition import DIFFERENCE

VARIABLE = "STRATEGY_UTILS_CHECK"
# Relative to an op's largest value. A GPU may choose another algorithm for fewer rows.
TOLERANCE = 2e-3


class StepChecks:
    """Counts the steps of one kind that are still to be compared."""

    def __init__(self, method: str) -> None:
        text = os.environ.get(VARIABLE, "").strip() or "0"
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise UsageError(f"{VARIABLE} must be a number of steps, such as 3, not {text!r}.")
        self._method, self._done = method, 0
        self.wanted = int(text)

    @property
    def is_due(self) -> bool:
        return self._done < self.wanted

    def count(self, steps: int) -> None:
        """Notes steps that have run."""
        if self.is_due:
            self._done += steps
            if not self.is_due:
                log.info("%s equals one device's in %d checked step(s).", self._method, self._done)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Opens a context that turns a comparison's failed assertion into our error."""
        try:
            yield
        except tf.errors.OpError as error:
            if failure := re.search(rf"\[({DIFFERENCE}.*?)\] \[(.*?)\]", error.message):
                raise StrategyUtilsError(
                    f"{VARIABLE} in {self._method}: {failure[1]} {failure[2]}. Do not trust this "
                    "model on several replicas: use --strategy=one_device, and report that op."
                ) from None
            raise
