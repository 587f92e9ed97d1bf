"""Records how far a `fit` has come. To store one more fact, add a field with a default."""

import dataclasses
from typing import Any

from strategy_utils._compat.types import Logs


@dataclasses.dataclass
class Progress:
    """The position of a `fit` in its epochs and phases. Format 1 has the fields up to `order`.

    Attributes:
        step: Steps since the start of `epoch`.
        total: Steps since the start of training, with any that were taken back.
        begun: The callbacks have been told of the epoch.
        trained: The epoch's steps are done, and its validation is not.
        logs: The epoch's training logs so far.
        stopped_at: The `epochs` of a run that a callback stopped.
        order: The data's `order()`.
        phase, epochs: The `initial_epoch` with which this phase began, and its `epochs`.
        earlier_phases: The names of the earlier phases' last checkpoints that are kept.
        ended_phases: A note of each earlier phase, which `phases` writes and reads.
        run: An id shared by all checkpoints that descend from the same start of training.
        compiled_rate: The learning rate with which the phase began.
        sizes: The batch size and `steps_per_epoch`.
        labels: In format 2, the `labels_digest` of arrays.
    """

    epoch: int = 0
    step: int = 0
    total: int = 0
    begun: bool = False
    trained: bool = False
    logs: Logs = dataclasses.field(default_factory=dict)
    stopped_at: int | None = None
    order: Any = None
    phase: int = 0
    epochs: int | None = None
    earlier_phases: list[str] = dataclasses.field(default_factory=list)
    compiled_rate: float | None = None
    sizes: dict[str, int | None] | None = None
    labels: list[int] | None = None
    ended_phases: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    run: str | None = None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in state.items() if name in names})

    def why_finished(self, epochs: int) -> str | None:
        """Returns why a `fit` to `epochs` has nothing left to do, or None."""
        if self.stopped_at is not None and epochs <= self.stopped_at:
            return f"a callback stopped it after epoch {self.epoch}"
        if self.epoch >= epochs:
            return f"it has {self.epoch} epochs, and {epochs} were asked for"
        return None

    @property
    def is_within_steps(self) -> bool:
        """Tells whether the epoch's steps are partly done, so that its metrics still accumulate."""
        return self.step > 0 and not self.trained

    def begin_epoch(self) -> None:
        self.begun, self.stopped_at = True, None

    def advance(self, steps: int, logs: Logs) -> None:
        self.step, self.total, self.logs = self.step + steps, self.total + steps, logs

    def end_steps(self) -> None:
        self.trained = True

    def end_epoch(self, is_stopped: bool) -> None:
        self.epoch, self.step, self.logs = self.epoch + 1, 0, {}
        self.begun = self.trained = False
        self.stopped_at = self.epochs if is_stopped else None
