"""Taking back an interrupted epoch whose data is no longer in the order that it had.

Nothing then says which examples were left. Reading them all again would train on some twice, so
the job goes on from the weights with which the epoch began.
"""

from typing import Any

from strategy_utils.checkpoint import ownership
from strategy_utils.checkpoint.files import Checkpoints
from strategy_utils.checkpoint.progress import Progress
from strategy_utils.data.places import Place
from strategy_utils.errors import CheckpointError
from strategy_utils.logs import log

_CAUSES = (
    "The data is not in the order that it had: its rows, batch size, buffers or number of shares "
    "have changed, or Python code shuffles it without a seed."
)


def steps_before_epoch(stored: Progress, place: Place) -> int:
    """Returns the steps of an unfinished pass that cannot be taken back with the epoch."""
    if stored.epochs and stored.why_finished(stored.epochs):
        return 0  # More epochs on other data begin a new pass, as another call would.
    steps = max(0, place.position - stored.step * stored.is_within_steps)
    # A pass of unknown length may have given its last batch without having ended.
    return 0 if steps in place.passes[-1:] else steps


def same_place_with(sizes: dict[str, Any], order: Any, stored: Progress, place: Place) -> int:
    """Returns `steps_before_epoch` in the steps of a call with these `sizes` and this `order`.

    If `steps_per_epoch` has changed they make as many epochs, and otherwise as many rows.
    """
    steps, before = steps_before_epoch(stored, place), stored.sizes or sizes
    then, now = before["steps_per_epoch"], sizes["steps_per_epoch"]
    if then and now and then != now:
        return steps * now // then
    then, now = _rows_per_step(before, stored.order), _rows_per_step(sizes, order)
    return steps * then // now if then and now else steps


def _rows_per_step(sizes: dict[str, Any], order: Any) -> int:
    """With an input function the batch size is a replica's, and `order` ends with their number."""
    return (sizes["batch size"] or 0) * (order[-1] or 1)


def start_of_epoch(store: Checkpoints, progress: Progress) -> str | None:
    """Returns the path of the checkpoint with which this run's epoch began, if it is kept."""
    paths = []
    for checkpoint in store.readable():
        other = Progress.from_state(checkpoint.state["progress"])
        is_same_run = other.run == progress.run if other.run else checkpoint.path in store.owned
        if is_same_run and (other.epoch, other.step) == (progress.epoch, 0):
            paths.append(checkpoint.path)
    return store.newest_whole(paths)


def announce(lost: Progress) -> None:
    """Warns that the order is lost, and says what follows."""
    if lost.is_within_steps:
        outcome = f"Epoch {lost.epoch + 1} begins again, and its {lost.step} steps are taken back"
    else:
        outcome = "The next epoch reads the data in its new order"
    log.warning("%s %s.", _CAUSES, outcome)


def refusal(path: str, reason: str) -> CheckpointError:
    """Returns the error for a checkpoint whose examples would be lost or repeated."""
    return CheckpointError(
        f"{path} cannot be resumed without losing or repeating examples. {_CAUSES} The steps so "
        f"far cannot be taken back, since {reason}. It is left as it is. Resume with the data and "
        f"the workers that it had. {ownership.restore_hint(path)}"
    )
