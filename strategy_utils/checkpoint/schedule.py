"""Decides when to save within an epoch."""

import contextlib
import time
from collections.abc import Iterator

SAVE_SECONDS = 60.0
_SHARE = 0.02  # The largest fraction of the time that saving by the clock may take.


class SaveSchedule:
    """Makes a save due every `steps` steps, or by the clock if `steps` is None."""

    def __init__(self, steps: int | None, total: int) -> None:
        self._steps, self._saved_total = steps, total
        self._due_at = time.monotonic() + SAVE_SECONDS

    def steps_left(self, total: int) -> int | None:
        """Returns the steps from `total` to the next save, or None if saving by the clock."""
        return self._steps - total % self._steps if self._steps else None

    def is_due_at(self, total: int) -> bool:
        return self.steps_left(total) == (self._steps or 0) and total != self._saved_total

    def is_overdue(self) -> bool:
        return not self._steps and time.monotonic() > self._due_at

    @contextlib.contextmanager
    def saving(self, total: int) -> Iterator[None]:
        """Times the part of a save that blocks training, and schedules the next save by it."""
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._saved_total, self._due_at = total, end + max(SAVE_SECONDS, (end - start) / _SHARE)
