"""Which `fit` call a checkpoint belongs to. No TensorFlow.

It belongs to a call that would have trained the same weights. Any other call leaves it alone in a
`BackupAndRestore` folder. In a `model_dir` it is refused, unless it takes the run further: to a
later phase, to data that has grown, or, once the run is finished, to more epochs on new data.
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
    """A call of `fit`. Only what both of two calls have recorded is compared.

    Attributes:
        settings: By name, those of the layers, the losses and the optimizers.
        variables: By name, the values of what a callback may change, such as a learning rate. The
            first is the one with which the call began.
        replicas: Their number, by which programs scale the learning rate.
        data: None for data that cannot be known without reading it, such as a generator's.
        step: None for a step that runs only eagerly.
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
        """A hash of the settings, which tells whether the model was compiled anew."""
        kept = [item for item in self.settings.items() if "learning_rate" not in item[0]]
        return zlib.crc32(repr([x for x in kept if not _FOUND_IN_DATA.fullmatch(x[0])]).encode())

    def difference_from(self, then: "Call") -> str | None:
        """Names something besides the data in which this call differs from an earlier one."""
        has_other_data = self.has_other_data(then)
        ours = {k: [v] for k, v in self.settings.items()} | self.variables | self.as_format_3
        for name, there in ({k: [v] for k, v in then.settings.items()} | then.variables).items():
            is_scaled = "learning_rate" in name and self.replicas != then.replicas
            if name not in ours or is_scaled or (has_other_data and _FOUND_IN_DATA.fullmatch(name)):
                continue
            if self.is_ahead and name in then.variables:
                continue
            if not {*ours[name]} & {*(there if self.is_under_way else there[:1])}:
                return (
                    f"another {name.removeprefix('the ')} ({there[0]} there, {ours[name][0]} here)"
                )
        # A program may compute a constant from its data.
        return None if has_other_data else self.other_step(then)

    def other_step(self, then: "Call") -> str | None:
        difference = self.step and then.step and self.step.difference_from(then.step)
        return f"another {difference}" if difference else None

    def has_other_data(self, then: "Call") -> bool:
        return bool(self.data and then.data and self.data.differs_from(then.data))


class Record(NamedTuple):
    """What a checkpoint says of itself, and how that differs from the model of a call.

    Attributes:
        call: None in formats 1 and 2.
        other_model: How its layers or weights differ, if they do.
        other_compilation: The same for its trainable weights and its optimizer.
    """

    path: str
    progress: Progress
    call: Call | None
    other_model: str | None = None
    other_compilation: str | None = None


def way_out(path: str) -> str:
    """Returns the advice with which each refusal ends."""
    return (
        "To start from its weights, load them with "
        f"strategy_utils.restore(model, {path!r}), and train in another folder."
    )


def why_not_own(record: Record, call: Call) -> str | None:
    """Returns how a call differs from that of a checkpoint in a `BackupAndRestore` folder."""
    then = record.call
    if then and then.initial_epoch != call.initial_epoch:
        return f"initial_epoch={then.initial_epoch}"
    if layout := record.other_model or record.other_compilation:
        return f"another model: {layout}"
    if then is None:
        return None
    if difference := _difference(call, then):
        return difference
    # The weights with which a call begins are those that the call before it has left.
    if then.before and call.before:
        if difference := _difference(call.before, then.before):
            return f"an earlier fit with {difference}"
    elif not then.before or _difference(call, then.before):
        return None
    if then.earlier_fits != call.earlier_fits:
        return f"a model that had been through fit {then.earlier_fits} time(s)"
    return None


def _difference(call: Call, then: Call) -> str | None:
    if call.initial_epoch != then.initial_epoch:
        return f"initial_epoch={then.initial_epoch}"
    return call.difference_from(then) or ("other data" if call.has_other_data(then) else None)


def precedes(record: Record, call: Call) -> bool:
    """Tells whether a backup that was kept is the end of an earlier phase of the call's run."""
    then, progress = record.call, record.progress
    if then is None or record.other_model or not progress.why_finished(progress.epochs or 0):
        return False
    if call.before:
        return then.initial_epoch < call.initial_epoch and not _difference(call.before, then)
    return then.initial_epoch < call.initial_epoch and not call.has_other_data(then)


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
    later = [record for record in records if record.progress.phase > call.initial_epoch]
    return [*later[::-1], *ends]


def require_same_run(record: Record, call: Call, epochs: int) -> str | None:
    """Refuses a call that neither is the checkpoint's nor takes its run further.

    Returns what is new about one that does.
    """
    then, progress = record.call, record.progress
    if progress.phase > call.initial_epoch:
        raise CheckpointError(
            f"{record.path} is of a later phase, which began with initial_epoch={progress.phase}. "
            f"It is left as it is. Pass that initial_epoch to go on. {way_out(record.path)}"
        )
    if layout := record.other_model or record.other_compilation:
        hint = "" if record.other_model else " To begin a phase after it, pass initial_epoch."
        raise CheckpointError(
            f"{record.path} is of a different model: {layout}. It is left as it is. Use another "
            f"model_dir, or the model that wrote it.{hint} {way_out(record.path)}"
        )
    has_ended = progress.why_finished(progress.epochs or 0)
    if then is None or (call.is_ahead and call.digest == then.digest and epochs <= progress.epoch):
        return None
    setting = call.difference_from(then)
    if not setting and not call.has_other_data(then):
        return None
    if not setting and not progress.why_finished(epochs):
        assert call.data and then.data
        if call.data.has_grown_from(then.data):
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
        f"left as it is. {advice} {way_out(record.path)}"
    )
