"""What a checkpoint holds of its data. None of it is an example."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from strategy_utils.data import batches, hashes


@dataclasses.dataclass(frozen=True)
class Place:
    """A cursor's state. The default is the beginning.

    Attributes:
        seed: That of a source that shuffles itself.
        passes: The steps that each finished pass had.
        position: The steps taken in the current pass.
        pauses: How many epochs have ended within a pass.
        orders: JSON for each task that has its own data, or else for the chief: the "source"'s
            state, and a `Mark` if that state does not decide the order.
    """

    seed: int = 0
    passes: Sequence[int] = ()
    position: int = 0
    pauses: int = 0
    orders: Sequence[dict[str, Any]] = ()

    @property
    def is_beginning(self) -> bool:
        return not (self.passes or self.position or self.pauses)


class Mark(NamedTuple):
    """How a pass began.

    Attributes:
        generators: The state of the global generators before it.
        batch: A hash of its first batch.
        labels: A hash of that batch's labels, if they vary. Augmentation leaves them as they are.
    """

    generators: list[Any]
    batch: int
    labels: int | None

    @classmethod
    def of(cls, generators: list[Any], read: list[batches.Batch]) -> "Mark":
        labels = batches.leaves([batches.unpack(batch)[1] for batch in read])
        vary = any(part.shape.rank and len(set(hashes.of_rows([part]))) > 1 for part in labels)
        return cls(generators, hashes.of_values(read), hashes.of_values(labels) if vary else None)

    def shows_order_of(self, other: "Mark") -> bool:
        return self.batch == other.batch or (
            self.labels is not None and self.labels == other.labels
        )
