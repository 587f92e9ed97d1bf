"""What a checkpoint holds of its data. None of it is an example."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from strategy_utils.data import batches, hashes

_COINCIDENCE = 1e-3  # The chance that a batch in another order has the same labels, at most.


@dataclasses.dataclass(frozen=True)
class Place:
    """Holds a cursor's state. The default is the beginning.

    Attributes:
        seed: The seed of a source that shuffles itself.
        passes: The steps that each finished pass had.
        position: The steps taken in the current pass.
        pauses: How many epochs have ended within a pass.
        orders: JSON for each task that has its own data, or else for the chief: the "source"'s
            state, and `OrderMark`s if that state does not decide the order.
        fallback: The position to take if that order cannot be brought back. This field and the
            following ones are not stored.
        fallback_rows: The rows beyond that position, if it lies within a batch of the new size.
        is_reordered: Whether the order is already known to have changed.
    """

    seed: int = 0
    passes: Sequence[int] = ()
    position: int = 0
    pauses: int = 0
    orders: Sequence[dict[str, Any]] = ()
    fallback: int = 0
    fallback_rows: int = 0
    is_reordered: bool = False

    @property
    def is_beginning(self) -> bool:
        return not (self.passes or self.position or self.pauses)

    def in_other_order(self) -> "Place":
        """Returns the place for data with another length or batch size."""
        passes, orders = [0] * len(self.passes), self.orders if self.fallback else ()
        return dataclasses.replace(self, passes=passes, orders=orders, is_reordered=True)


class OrderMark(NamedTuple):
    """Records how a pass or an epoch began, so that a resumed run can compare its order.

    Attributes:
        generators: The state of the global generators before it.
        batch: A hash of its first batch.
        labels: A hash of that batch's labels, if other examples would hardly have the same.
            Augmentation leaves them as they are.
    """

    generators: list[Any]
    batch: int
    labels: int | None

    @classmethod
    def of(cls, generators: list[Any], read: list[batches.Batch]) -> "OrderMark":
        labels = batches.leaves([batches.unpack(batch)[1] for batch in read])
        rows = hashes.of_rows(part for part in labels if part.shape.rank)
        counts = np.unique(rows, return_counts=True)[1]
        is_telling = np.prod((counts / len(rows)) ** counts) < _COINCIDENCE
        return cls(
            generators, hashes.of_values(read), hashes.in_order(rows) if is_telling else None
        )

    def shows_order_of(self, other: "OrderMark") -> bool:
        return self.batch == other.batch or (
            self.labels is not None and self.labels == other.labels
        )
