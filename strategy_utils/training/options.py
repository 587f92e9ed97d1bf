"""The arguments of `fit`, as one value."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

from strategy_utils.checkpoint.files import KEEP
from strategy_utils.data import batches
from strategy_utils.data.arguments import DataArguments
from strategy_utils.errors import UsageError
from strategy_utils.training import checks


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The arguments of `fit`, which documents all of them but one.

    Attributes:
        like_keras: The call is `model.fit`, so where Keras 3's conventions differ, they hold.
    """

    x: Any
    y: Any
    batch_size: int | None
    epochs: int
    verbose: Any
    callbacks: Any
    validation_split: float
    validation_data: Any
    shuffle: bool | str
    class_weight: Mapping[int, float] | None
    sample_weight: Any
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: int | Container[int]
    model_dir: str | None = None
    checkpoint_steps: int | None = None
    keep_checkpoints: int | None = KEEP
    validation_device: str | None = None
    like_keras: bool = False

    def __post_init__(self) -> None:
        names = ["batch_size", "steps_per_epoch", "validation_steps", "validation_batch_size"]
        names += ["checkpoint_steps", "keep_checkpoints"]
        if not isinstance(self.validation_freq, Container):
            names.append("validation_freq")
        checks.check_counts(**{name: getattr(self, name) for name in names})
        if not hasattr(self.initial_epoch, "__index__") or self.initial_epoch < 0:
            raise UsageError(
                f"initial_epoch must be a whole number, 0 or more, not {self.initial_epoch!r}."
            )
        if not 0 <= (self.validation_split or 0) < 1:
            raise UsageError(
                f"validation_split must be from 0 to below 1, not {self.validation_split!r}."
            )
        if self.checkpoint_steps and not self.model_dir:
            raise UsageError("checkpoint_steps needs a model_dir to write to.")
        if self.validation_device and self.validation_data is None and not self.validation_split:
            raise UsageError("validation_device needs validation_data or validation_split.")

    def data(self) -> tuple[DataArguments, DataArguments | None]:
        """Returns the training data, and the validation data or None."""
        given = (self.x, self.y, self.sample_weight, self.batch_size, self.shuffle)
        data = DataArguments(*given, self.class_weight, self.like_keras)
        if self.validation_data is not None:
            is_tuple = isinstance(self.validation_data, (tuple, list))
            held_out = DataArguments(
                *batches.unpack(tuple(self.validation_data)) if is_tuple else [self.validation_data]
            )
        elif self.validation_split:
            data, held_out = data.split(self.validation_split)
        else:
            return data, None
        size = self.validation_batch_size or (self.batch_size if held_out.is_arrays else None)
        return data, dataclasses.replace(held_out, batch_size=size, like_keras=self.like_keras)

    def validates_after(self, epoch: int) -> bool:
        if isinstance(self.validation_freq, Container):
            return epoch + 1 in self.validation_freq
        return (epoch + 1) % self.validation_freq == 0

    def comparable(self) -> dict[str, Any]:
        """Returns the options on which the tasks must agree. Their `model_dir`s may differ."""
        harmless = ("x", "y", "sample_weight", "verbose", "callbacks", "like_keras")
        values = {name: value for name, value in vars(self).items() if name not in harmless}
        for name in ("validation_data", "model_dir"):
            values[name] = "not given" if values[name] is None else "given"
        values["validation_device"] = self.validation_device and self.validation_device.upper()
        values["class_weight"] = {int(k): float(v) for k, v in (self.class_weight or {}).items()}
        return values
