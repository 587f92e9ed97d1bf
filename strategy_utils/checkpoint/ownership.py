"""Which `fit` call a checkpoint belongs to. No TensorFlow.

It belongs to the call with its model, compiled optimizer, `initial_epoch` and data. Any other call
leaves it alone in a `BackupAndRestore` folder. In a `model_dir` it is refused, unless it takes the
run further: to a later phase, to more epochs, or, while the run is unfinished, to more data.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from strategy_utils.checkpoint.progress import Progress
from strategy_utils.data.fingerprints import Fingerprint
from strategy_utils.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of `fit`. Each list has the values that something had during the call: a model may
    be built by it, and a callback may change the learning rate.

    Attributes:
        layouts: Hashes of the model's layers and weights.
        compilations: Hashes of which weights are trained, and by which class of optimizer.
        settings: By name, those of the layers and the loss.
        optimizer: By name, its settings. Programs scale them by `replicas`.
        data: None for data that cannot be known without reading it, such as a generator's.
    """

    initial_epoch: int
    layouts: list[str]
    compilations: list[str]
    settings: dict[str, list[str]]
    optimizer: dict[str, list[str]]
    replicas: int
    data: Fingerprint | None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Call":
        return cls(**{**state, "data": state["data"] and Fingerprint.from_state(state["data"])})

    def get_state(self) -> dict[str, Any]:
        return {**vars(self), "data": self.data and self.data.get_state()}

    def including(self, later: "Call") -> "Call":
        """With the values that things have come to have."""
        return dataclasses.replace(
            self,
            layouts=_union(self.layouts, later.layouts),
            compilations=_union(self.compilations, later.compilations),
            settings=_merged(self.settings, later.settings),
            optimizer=_merged(self.optimizer, later.optimizer),
        )

    def other_setting(self, then: "Call") -> str | None:
        """One in which this call differs from an earlier one."""
        now = self.settings | (self.optimizer if self.replicas == then.replicas else {})
        for name, there in (then.settings | then.optimizer).items():
            if name in now and not {*now[name]} & {*there}:
                return f"{name} ({there[0]} there, {now[name][0]} here)"
        return None

    def has_other_data(self, then: "Call") -> bool:
        return bool(self.data and then.data and self.data.differs_from(then.data))


class Record(NamedTuple):
    """What a checkpoint says of itself. Formats 1 and 2 have no `call`."""

    path: str
    progress: Progress
    call: Call | None


def why_not_own(record: Record, call: Call) -> str | None:
    """For a `BackupAndRestore` folder."""
    then = record.call
    if then is None:
        return None
    if then.initial_epoch != call.initial_epoch:
        return f"initial_epoch={then.initial_epoch}"
    if not {*call.layouts} & {*then.layouts}:
        return "another model"
    if not {*call.compilations} & {*then.compilations}:
        return "another optimizer or other trainable weights"
    if setting := call.other_setting(then):
        return f"another {setting}"
    return "other data" if call.has_other_data(then) else None


def precedes(record: Record, call: Call) -> bool:
    """Whether a backup that was kept is the end of an earlier phase of the call's run."""
    then, progress = record.call, record.progress
    if then is None or not progress.why_finished(progress.epochs or 0):
        return False
    is_same_model = bool({*call.layouts} & {*then.layouts})
    is_earlier = then.initial_epoch < call.initial_epoch
    return is_same_model and is_earlier and not call.has_other_data(then)


def by_preference(records: Sequence[Record], call: Call, epochs: int) -> list[Record]:
    """Of one run, the best last: the newest, unless the call is a phase that has been followed."""
    if not records or records[-1].progress.phase <= call.initial_epoch:
        return list(records)
    ends = [
        record
        for record in records
        if os.path.basename(record.path) in records[-1].progress.earlier_phases
        and record.progress.phase == call.initial_epoch
        and record.progress.why_finished(epochs)
    ]
    return [*(record for record in records if record not in ends), *ends]


def require_same_run(record: Record, call: Call, epochs: int) -> str | None:
    """Refuses a call that neither is the checkpoint's nor takes its run further.

    Returns what is new about one that does.
    """
    then, progress = record.call, record.progress
    if then is None:
        return None
    if progress.phase > call.initial_epoch:
        raise CheckpointError(
            f"{record.path} is of a later phase, which began with initial_epoch={progress.phase}. "
            "It is left as it is. Pass that initial_epoch to go on, or use another model_dir."
        )
    setting = call.other_setting(then)
    if not setting and not call.has_other_data(then):
        return None
    difference = f"with another {setting}" if setting else "on other data"
    is_finished = progress.why_finished(epochs)
    has_grown = not setting and call.data and then.data and call.data.has_grown_from(then.data)
    if not is_finished and (has_grown or epochs > (progress.epochs or 0)):
        return difference
    raise CheckpointError(
        f"{record.path} is {'a finished' if is_finished else 'an unfinished'} run {difference}, so "
        "it is not this call's. It is left as it is. Give each run, such as each fold, a model_dir "
        f"of its own; or to train that model further, ask for more epochs than {progress.epochs}."
    )


def _union(first: list[str], second: list[str]) -> list[str]:
    return list(dict.fromkeys([*first, *second]))


def _merged(first: dict[str, list[str]], second: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: _union(first.get(name, []), second.get(name, [])) for name in first | second}
