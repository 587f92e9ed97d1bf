"""Taking back an interrupted epoch whose data is no longer in the order that it had.

Nothing then says which examples were left. Reading them all again would train on some twice, so
the job goes on from the weights with which the epoch began.
"""

from typing import Any

from strategy_utils.checkpoint import ownership
from strategy_utils.checkpoint.files import Checkpoints
from strategy_utils.checkpoint.progress import Progress
from strategy_utils.checkpoint.saved import SavedCheckpoint
from strategy_utils.data.places import Place
from strategy_utils.errors import CheckpointError
from strategy_utils.logs import log

_LAST_FORMAT_WITHOUT_ORDER = 3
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


def start_of_epoch_in(
    sizes: dict[str, Any], order: Any, batches_span_laps: bool, stored: Progress, place: Place
) -> tuple[int, int]:
    """Returns `steps_before_epoch` for a call with these `sizes` and this `order`.

    The result has as many rows as those steps had. If `steps_per_epoch` has changed it has as many
    epochs instead, unless only the cuts in an endless run of rows have moved.

    Returns:
        The call's steps, and the rows beyond them.
    """
    steps, before = steps_before_epoch(stored, place), stored.sizes or sizes
    epoch_then, epoch_now = before["steps_per_epoch"], sizes["steps_per_epoch"]
    rows_then, rows_now = _rows_per_step(before, stored.order), _rows_per_step(sizes, order)
    is_cut_anew = batches_span_laps and rows_then != rows_now
    if epoch_then and epoch_now and epoch_then != epoch_now and not is_cut_anew:
        return steps * epoch_now // epoch_then, 0
    return divmod(steps * rows_then, rows_now) if rows_then and rows_now else (steps, 0)


def _rows_per_step(sizes: dict[str, Any], order: Any) -> int:
    """Returns the global batch size, or 0. An input function's `order` ends with its replicas."""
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


def refuse_unless_older(saved: SavedCheckpoint, reason: str) -> None:
    """Refuses a checkpoint whose steps cannot be taken back, so that examples would be repeated.

    Formats up to 3 did not keep what that needs. They go on as their release did, with a warning.
    """
    if saved.version > _LAST_FORMAT_WITHOUT_ORDER:
        raise CheckpointError(
            f"{saved.path} cannot be resumed without losing or repeating examples. {_CAUSES} The "
            f"steps so far cannot be taken back, since {reason}. It is left as it is. Resume with "
            f"the data and the workers that it had. {ownership.restore_hint(saved.path)}"
        )
    log.warning(
        "%s is from an earlier release, and the order of its data cannot be brought back. The "
        "interrupted epoch reads its data from the start, so some examples are used once more.",
        saved.path,
    )
