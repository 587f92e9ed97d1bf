"""When to save within an epoch."""

import contextlib
import time
from collections.abc import Iterator

SAVE_SECONDS = 60.0
_SHARE = 0.02  # Of the time, the most that saving by the clock may take.


class SaveSchedule:
    """Every `steps` steps, or else by the clock."""

    def __init__(self, steps: int | None, total: int) -> None:
        self._steps, self._saved_total = steps, total
        self._due_at = time.monotonic() + SAVE_SECONDS

    def steps_left(self, total: int) -> int | None:
        """Until the next save by steps, after `total` of them."""
        return self._steps - total % self._steps if self._steps else None

    def is_step(self, total: int) -> bool:
        return self.steps_left(total) == (self._steps or 0) and total != self._saved_total

    def is_time(self) -> bool:
        return not self._steps and time.monotonic() > self._due_at

    @contextlib.contextmanager
    def saving(self, total: int) -> Iterator[None]:
        """Around the part of a save for which training waits."""
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._saved_total, self._due_at = total, end + max(SAVE_SECONDS, (end - start) / _SHARE)
