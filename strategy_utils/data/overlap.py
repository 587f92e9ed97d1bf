"""Finding examples that an input function gives to several workers, where it has no `shard`."""

import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from strategy_utils._compat.datasets import Stage, data_arguments
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils.data import batches, hashes, pipelines
from strategy_utils.data.descriptions import Description
from strategy_utils.data.share_checks import SHARD, gather_shares
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job

# Of more rows, those with the lowest hashes are compared, which are the same rows in any share.
_MOST_ROWS = 1 << 20
_ANY_HASH = int(np.iinfo(np.uint64).max)
_COMPARED_FILES = 16
# Every element that enters these stages is used.
_KEEPING_ALL = pipelines.MAPS | pipelines.BATCHES | pipelines.INTERLEAVES | pipelines.PASSING
_KEEPING_ALL |= {"Shuffle", "Repeat", "Cache", "Zip", "FlatMap", "Unbatch", "Restructured"}


def compare_arrays(job: Job, shares: Sequence[Description]) -> bool:
    """Refuses pipelines that differ only in their arrays or lists of files, if those overlap.

    Nothing is read, so augmentation cannot hide an overlap. Every task calls it with its shares.

    Returns:
        Whether those arrays hold the examples themselves, so that no more need be compared.
    """
    stages = gather_shares(job, [list(share.stages().items()) for share in shares])
    if len({len(each) for each in stages}) > 1:
        return False
    places = [place for place, alike in enumerate(zip(*stages, strict=True)) if _differ(alike)]
    arrays = [_arrays_at(share.pipeline, places) for share in shares]
    if not all(gather_shares(job, list(map(bool, arrays)))):
        return False
    rows = [hashes.of_rows(columns)[: len(columns[0])] for columns in arrays]
    counts = gather_shares(job, list(map(len, rows)))
    everyones = _everyones_rows(job, rows, _ANY_HASH // (1 + max(counts) // _MOST_ROWS))
    if not shares[0].may_read_files:
        _require_apart(everyones, is_whole=True)
        return True
    shared, within = _repeats(everyones)
    if len(shared) > 2 * len(everyones) * within:
        chosen = shared[:_COMPARED_FILES]
        contents = [_file_contents(*share, chosen) for share in zip(arrays, rows, strict=True)]
        by_row = zip(*gather_shares(job, contents), strict=True)
        if all(map(_has_equal_files, by_row)):
            raise UsageError(_message(len(shared), sum(map(len, everyones)), "files"))
    return False


def _differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


def _arrays_at(pipeline: Stage, places: list[int]) -> list[tf.Tensor]:
    """Returns the arrays of the stages at these places, or none unless all their rows are used."""
    stages, arrays = list(pipelines.with_later_kinds(pipeline)), []
    for stage, later in (stages[place] for place in places):
        if stage.kind != "TensorSlice" or not {*later} <= _KEEPING_ALL:
            return []
        arrays += data_arguments(stage.dataset).get("tensors", [])
    are_dense = all(array.dtype != tf.variant for array in arrays)
    return arrays if are_dense and not _differ(list(map(len, arrays))) else []


def _file_contents(arrays: list[tf.Tensor], rows: np.ndarray, chosen: np.ndarray) -> list[list]:
    """Returns, for each chosen hash of a row, hashes of the files that this share's row names."""
    columns = [array.numpy() for array in arrays if array.dtype == tf.string]
    contents = []
    for row in chosen:
        place = np.flatnonzero(rows == row)[:1]
        paths = [path for column in columns for path in column[place].ravel()]
        contents.append([held for held in map(hashes.of_file, paths) if held and held[0]])
    return contents


def _has_equal_files(by_share: Sequence[list]) -> bool:
    """Tells whether two shares have the same under one name. Each machine may have its own."""
    return any(by_share.count(contents) > 1 for contents in by_share if contents)


class RowLog:
    """Keeps hashes of the rows that this task reads in its shares' first epoch.

    Every task makes each comparison.
    """

    def __init__(self, job: Job, numbers: Sequence[int], batches_per_epoch: int | None) -> None:
        self._job, self._limit = job, batches_per_epoch or tf.int64.max
        self._rows = {number: bytearray() for number in numbers}
        self._first_rows = dict.fromkeys(numbers, b"")
        self._tapped: dict[int, tf.data.Dataset] = {}  # Each keeps its Python function alive.
        self._highest = _ANY_HASH
        self._has_compared_first = False

    def tap(self, number: int, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns a share's dataset, whose batches are logged in place of any earlier ones."""
        self._rows[number] = rows = bytearray()

        def record(*parts: tf.Tensor) -> bool:
            if len({part.shape[:1] for part in parts}) == 1:
                rows.extend(_up_to(self._highest, hashes.of_rows(parts)).tobytes())
                self._first_rows[number] = self._first_rows[number] or bytes(rows)
            if len(rows) > 8 * _MOST_ROWS:
                self._highest //= 2
                rows[:] = _up_to(self._highest, np.frombuffer(bytes(rows), np.uint64)).tobytes()
            return True

        def logged(step: tf.Tensor, batch: batches.Batch) -> tf.Tensor:
            def log() -> tf.Tensor:
                return tf.ensure_shape(tf.py_function(record, batches.leaves(batch), tf.bool), [])

            return tf.cond(step < self._limit, log, lambda: tf.constant(True))

        numbered = dataset.enumerate().filter(do_not_convert(logged))
        self._tapped[number] = numbered.map(do_not_convert(lambda _, batch: batch))
        return self._tapped[number]

    def compare_first(self) -> None:
        """Refuses workers that begin with the same rows, as soon as any has read some."""
        if not self._has_compared_first:
            self._has_compared_first = self._compare(list(self._first_rows.values()), False)

    def compare_all(self) -> bool:
        """Refuses workers that have read the same rows. Tells whether any has read some."""
        return self._compare(list(map(bytes, self._rows.values())), is_whole=True)

    def _compare(self, logs: list[bytes], is_whole: bool) -> bool:
        highest = min(gather_shares(self._job, [self._highest]))
        everyones = _everyones_rows(self._job, [np.frombuffer(x, np.uint64) for x in logs], highest)
        _require_apart(everyones, is_whole)
        return any(map(len, everyones))


def _everyones_rows(job: Job, local: list[np.ndarray], highest: int) -> list[np.ndarray]:
    """Returns every share's hashes of rows, up to the highest."""
    with tf.device("/device:CPU:0"):
        sent = [tf.constant(_up_to(highest, rows).view(np.int64)) for rows in local]
    tasks = job.communicator.all_gather_tensors("comparing shares", sent)
    return [rows.numpy().view(np.uint64) for task in tasks for rows in task]


def _up_to(highest: int, rows: np.ndarray) -> np.ndarray:
    return rows[rows <= np.uint64(highest)]


def _repeats(shares: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """Returns each row that an earlier share has too, and the number of repeats within shares."""
    distinct = np.sort(np.concatenate([np.unique(rows) for rows in shares]))
    return distinct[1:][distinct[1:] == distinct[:-1]], sum(map(len, shares)) - len(distinct)


def _require_apart(shares: list[np.ndarray], is_whole: bool) -> None:
    """Refuses shares that have more rows in common than equal examples in the data explain.

    Equal examples are about as often in one share as in two. `is_whole` is False for a beginning.
    """
    (shared, within), workers, count = _repeats(shares), len(shares), sum(map(len, shares))
    are_alike = len(np.unique(shares[0])) > 1 and all(np.array_equal(x, shares[0]) for x in shares)
    by_chance = 2 * workers * within + np.clip(count // 16, 2 * workers, 16 * workers)
    message = _message(len(shared), count, "examples")
    if len(shared) > by_chance or (are_alike and (is_whole or not within)):
        raise UsageError(message)
    if len(shared) and not within and is_whole:
        warnings.warn(message, stacklevel=2)


def _message(shared: int, count: int, things: str) -> str:
    return (
        f"The input function's shares overlap: of {count} {things}, {shared} were given to more "
        f"than one worker. Give each its own share: {SHARD}."
    )
