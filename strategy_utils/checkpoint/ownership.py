"""Decides which call of `fit` a checkpoint belongs to. This module does not import TensorFlow.

A checkpoint belongs to a call that would have trained the same weights. Any other call ignores it
in a `BackupAndRestore` folder. In a `model_dir` that call is refused, unless it takes the run
further: to a later phase, to data that has grown, or from its end to more epochs on new data.
"""

import dataclasses
import os
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from strategy_utils.checkpoint.progress import Progress
from strategy_utils.checkpoint.traced_step import TracedStep
from strategy_utils.data.fingerprints import Fingerprint
from strategy_utils.errors import CheckpointError

_NOT_STORED = ("is_under_way", "is_ahead", "as_format_3")
_FOUND_IN_DATA = re.compile(r".*(class_weight|vocabulary_size|bin_boundaries|idf_weights)")


@dataclasses.dataclass(frozen=True)
class Call:
    """Describes a call of `fit`. Two calls are compared only in what both have recorded.

    Attributes:
        settings: The settings of the layers, the losses and the optimizers, by name.
        variables: By name, the values of what a callback may change, such as a learning rate. The
            first is the one with which the call began.
        replicas: The number of replicas, by which programs scale the learning rate.
        data: The data's fingerprint, or None where that would consume it, as with a generator.
        step: The traced training step, or None for a step that runs only eagerly.
        earlier_fits, before: How many calls with checkpoints the model had finished in its
            process, and the last of them.
        is_under_way: The optimizer has taken steps, so `variables` may have moved. Not stored.
        is_ahead: The call before it has left the model with later weights than its own, so
            `variables`, and data that is made with the model, may differ. Not stored.
        as_format_3: The values under the names that format 3 gave them. Not stored.
    """

    initial_epoch: int
    settings: dict[str, str]
    variables: dict[str, list[str]]
    replicas: int
    data: Fingerprint | None
    step: TracedStep | None = None
    earlier_fits: int = 0
    before: "Call | None" = None
    is_under_way: bool = False
    is_ahead: bool = False
    as_format_3: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Call":
        data = state["data"] and Fingerprint.from_state(state["data"])
        if "layouts" in state:  # Format 3.
            recorded = state["settings"] | state["optimizer"]
            return cls(state["initial_epoch"], {}, recorded, state["replicas"], data)
        step = state["step"] and TracedStep(**state["step"])
        before = state["before"] and cls.from_state(state["before"])
        return dataclasses.replace(cls(**state), data=data, step=step, before=before)

    def get_state(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in _NOT_STORED}
        parts = {"data": self.data, "step": self.step, "before": self.before}
        return state | {name: part and part.get_state() for name, part in parts.items()}

    @property
    def digest(self) -> int:
        """Returns a hash of the settings, which tells whether the model was compiled anew."""
        kept = [item for item in self.settings.items() if "learning_rate" not in item[0]]
        return zlib.crc32(repr([x for x in kept if not _FOUND_IN_DATA.fullmatch(x[0])]).encode())

    def difference_from(self, old: "Call") -> str | None:
        """Names something besides the data in which this call differs from an earlier one."""
        has_other_data = self.has_other_data(old)
        here = {k: [v] for k, v in self.settings.items()} | self.variables | self.as_format_3
        for name, there in ({k: [v] for k, v in old.settings.items()} | old.variables).items():
            is_scaled = "learning_rate" in name and self.replicas != old.replicas
            if name not in here or is_scaled or (has_other_data and _FOUND_IN_DATA.fullmatch(name)):
                continue
            if self.is_ahead and name in old.variables:
                continue
            if not {*here[name]} & {*(there if self.is_under_way else there[:1])}:
                return (
                    f"another {name.removeprefix('the ')} ({there[0]} there, {here[name][0]} here)"
                )
        # A program may compute a constant from its data.
        return None if has_other_data else self.other_step(old)

    def other_step(self, old: "Call") -> str | None:
        difference = self.step and old.step and self.step.difference_from(old.step)
        return f"another {difference}" if difference else None

    def has_other_data(self, old: "Call") -> bool:
        return bool(self.data and old.data and self.data.differs_from(old.data))


class Record(NamedTuple):
    """A checkpoint's own description, and how its model differs from the current call's.

    Attributes:
        call: The call that wrote the checkpoint, or None in formats 1 and 2.
        other_model: How its layers or weights differ, if they do.
        other_compilation: How its trainable weights or its optimizer differ, if they do.
    """

    path: str
    progress: Progress
    call: Call | None
    other_model: str | None = None
    other_compilation: str | None = None


def restore_hint(path: str) -> str:
    """Returns the advice with which each refusal ends."""
    return (
        "To start from its weights, load them with "
        f"strategy_utils.restore(model, {path!r}), and train in another folder."
    )


def why_not_own(record: Record, call: Call) -> str | None:
    """Returns how a call differs from that of a checkpoint in a `BackupAndRestore` folder."""
    old = record.call
    if old and old.initial_epoch != call.initial_epoch:
        return f"initial_epoch={old.initial_epoch}"
    if layout := record.other_model or record.other_compilation:
        return f"another model: {layout}"
    if old is None:
        return None
    if difference := _difference(call, old):
        return difference
    # The weights with which a call begins are those that the call before it has left.
    if old.before and call.before:
        if difference := _difference(call.before, old.before):
            return f"an earlier fit with {difference}"
    elif not old.before or _difference(call, old.before):
        return None
    if old.earlier_fits != call.earlier_fits:
        return f"a model that had been through fit {old.earlier_fits} time(s)"
    return None


def _difference(call: Call, old: Call) -> str | None:
    if call.initial_epoch != old.initial_epoch:
        return f"initial_epoch={old.initial_epoch}"
    return call.difference_from(old) or ("other data" if call.has_other_data(old) else None)


def precedes(record: Record, call: Call) -> bool:
    """Tells whether a backup that was kept is the end of an earlier phase of the call's run."""
    old, progress = record.call, record.progress
    if old is None or record.other_model or not progress.why_finished(progress.epochs or 0):
        return False
    if call.before:
        return old.initial_epoch < call.initial_epoch and not _difference(call.before, old)
    return old.initial_epoch < call.initial_epoch and not call.has_other_data(old)


def by_preference(records: Sequence[Record], call: Call, epochs: int) -> list[Record]:
    """Sorts a run's checkpoints, best last: the newest, or an ended phase's own last one."""
    if not records or records[-1].progress.phase <= call.initial_epoch:
        return list(records)
    ends = [
        record
        for record in records
        if os.path.basename(record.path) in records[-1].progress.earlier_phases
        and record.progress.phase == call.initial_epoch
        and record.progress.why_finished(epochs)
    ]
    later = [record for record in records if record.progress.phase > call.initial_epoch]
    return [*later[::-1], *ends]


def require_same_run(record: Record, call: Call, epochs: int) -> str | None:
    """Refuses a call that neither is the checkpoint's nor takes its run further.

    Returns what is new about one that does.
    """
    old, progress = record.call, record.progress
    if progress.phase > call.initial_epoch:
        raise CheckpointError(
            f"{record.path} is of a later phase, which began with initial_epoch={progress.phase}. "
            f"It is left as it is. Pass that initial_epoch to go on. {restore_hint(record.path)}"
        )
    if layout := record.other_model or record.other_compilation:
        hint = "" if record.other_model else " To begin a phase after it, pass initial_epoch."
        raise CheckpointError(
            f"{record.path} is of a different model: {layout}. It is left as it is. Use another "
            f"model_dir, or the model that wrote it.{hint} {restore_hint(record.path)}"
        )
    has_ended = progress.why_finished(progress.epochs or 0)
    if old is None or (call.is_ahead and call.digest == old.digest and epochs <= progress.epoch):
        return None
    setting = call.difference_from(old)
    if not setting and not call.has_other_data(old):
        return None
    if not setting and not progress.why_finished(epochs):
        assert call.data and old.data
        if call.data.has_grown_from(old.data):
            return "data that has grown"
        if has_ended:
            return "other data, so rows that are held out now may have been trained on"
    is_finished = has_ended or progress.why_finished(epochs)
    advice = "Give each run, such as each fold or trial, a model_dir of its own."
    if not setting and not is_finished:
        advice = f"Not every earlier row or file is shown to remain: seed a random split. {advice}"
    raise CheckpointError(
        f"{record.path} is {'a finished' if is_finished else 'an unfinished'} run "
        f"{f'with {setting}' if setting else 'on other data'}, so it is not this call's. It is "
        f"left as it is. {advice} {restore_hint(record.path)}"
    )
