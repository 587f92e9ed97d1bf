"""Records the ended phases of a run, and decides which of their last checkpoints are kept.

A script that runs again makes each phase's call again. A phase after which the model was compiled
anew gets its own result back. Of the others, such as a loop's one-epoch calls, only the last few
do, and a note of each earlier one lets its call pass without training.
"""

import dataclasses
import json
import os
import zlib
from typing import Any

from strategy_utils.checkpoint.ownership import Call, Record
from strategy_utils.checkpoint.progress import Progress


def end_phase(ended: Record, history: Any, call: Call | None, keep: int | None) -> Progress:
    """Returns the checkpoint's progress, with its phase among those that have ended."""
    progress, last, name = ended.progress, ended.call, os.path.basename(ended.path)
    note = {"name": name, "span": [progress.phase, progress.epochs], "history": history}
    if last and last.settings:
        note |= {"digests": _digests(last), "is_like_the_next": call and call.digest == last.digest}
    notes, names = [*progress.ended_phases, note], [*progress.earlier_phases, name]
    recent = names[::-1][: None if keep is None else keep - 1]
    spare = {entry["name"] for entry in notes if entry.get("is_like_the_next")}.difference(recent)
    pinned = [entry for entry in names if entry not in spare]
    return dataclasses.replace(progress, ended_phases=notes, earlier_phases=pinned)


def find_ended(later: Record, call: Call, epochs: int) -> int | None:
    """Returns the call's place among the ended phases of a later checkpoint, if it is one."""
    if later.other_model or later.progress.phase <= call.initial_epoch:
        return None
    is_rescaled = later.call and later.call.replicas != call.replicas
    compared = 1 if call.is_ahead else 2 if is_rescaled else 3
    for place, note in enumerate(later.progress.ended_phases):
        if note["span"] != [call.initial_epoch, epochs] or "digests" not in note:
            continue
        is_alike = all(x.get("is_like_the_next") for x in later.progress.ended_phases[place:])
        is_on_same_data = later.call and not call.has_other_data(later.call)
        if later.call and is_alike and is_on_same_data and call.other_step(later.call):
            return None
        if note["digests"][:compared] == _digests(call)[:compared]:
            return place
    return None


def _digests(call: Call) -> list[int]:
    """Returns hashes of the settings, of the data, and of the learning rates."""
    first_values = {name: values[0] for name, values in call.variables.items()}
    parts = (call.data and call.data.get_state(), first_values)
    return [call.digest, *(zlib.crc32(json.dumps(x, sort_keys=True).encode()) for x in parts)]
