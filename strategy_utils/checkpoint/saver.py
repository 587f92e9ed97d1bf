"""Writes checkpoints: in the background if the state is small, and never of a diverged model."""

import concurrent.futures
import copy
import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils import storage
from strategy_utils._compat.types import Variable
from strategy_utils._patches.virtual_variable import VirtualVariable
from strategy_utils.checkpoint.bundles import HELD_BYTES, BundleWriter
from strategy_utils.checkpoint.files import Checkpoints
from strategy_utils.logs import log
from strategy_utils.runtime import variable_io
from strategy_utils.runtime.jobs import Job

BACKGROUND_BYTES = HELD_BYTES  # A larger state is not copied, so training waits for the write.
_SMALL_BYTES, _SMALL_SECONDS = 1 << 20, 0.25


class _NotFinite(Exception):
    pass


class _Unreadable(Exception):
    """A variable could not be read, as when its server is gone. That is no fault of the disk."""


class Saver:
    """Saves the state of a `fit`. Every task must call each method, and only the chief writes.

    Attributes:
        good_step: The step of the newest checkpoint on disk, if any.
        failure: Why the last save wrote nothing, if so.
    """

    def __init__(self, store: Checkpoints, job: Job, good_step: int | None) -> None:
        self._store, self._job = store, job
        self.good_step = good_step
        self.failure: str | None = None
        self._allowed: dict[int, np.ndarray] = {}
        self._finite_step, self._has_diverged = good_step or 0, False
        self._pool = ThreadPoolExecutor(1, "strategy_utils checkpoint")
        self._pending: Future[None] | None = None

    def watch(self, weights: list[Variable], slots: list[Variable]) -> None:
        """Makes later saves refuse any NaN or infinity that these variables do not already hold."""
        for variable in (v for v in weights if tf.as_dtype(v.dtype).is_floating):
            counts = np.zeros(3)
            is_local = not isinstance(variable, VirtualVariable)
            if is_local and not math.isfinite(variable_io.magnitude(variable)):
                counts += sum(map(_count_not_finite, variable_io.read_pieces(variable)))
            unchecked = [0, 0, 0] if variable.trainable else [0, 0, np.inf]
            self._allowed[id(variable)] = counts * [not variable.trainable, 1, 1] + unchecked
        self._allowed |= {id(variable): np.array([0, np.inf, np.inf]) for variable in slots}

    def save(self, step: int, epoch: int, contents: dict[str, Any], pinned: list[str]) -> None:
        """Saves `contents`, JSON that may hold variables, arrays and functions that give one."""
        self.wait()
        arrays: list[Any] = []

        def encode(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if isinstance(value, (_VariablePieces, np.ndarray)) or callable(value):
                arrays.append(value)
                return {"__array__": len(arrays) - 1}
            if hasattr(value, "numpy"):  # A tensor, as callbacks put in the logs.
                return np.asarray(value.numpy())[()]
            raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")

        groups = ("weights", "optimizer", "metrics", "others")
        contents = contents | {
            name: list(map(_VariablePieces, contents.get(name, ()))) for name in groups
        }
        state = json.loads(json.dumps(contents, default=encode))
        size = sum(getattr(array, "nbytes", 0) for array in arrays)
        variables = [array for array in arrays if isinstance(array, _VariablePieces)]
        if not self._job.context.rank and size < BACKGROUND_BYTES:
            copies = [
                x.snapshot() if isinstance(x, _VariablePieces) else copy.copy(x) for x in arrays
            ]
            self._pending = self._pool.submit(self._write, step, epoch, state, copies, list(pinned))
            if size < _SMALL_BYTES:  # It takes a moment, and then a kill cannot lose it.
                concurrent.futures.wait([self._pending], _SMALL_SECONDS)
            return
        if not self._job.context.rank:
            self._write(step, epoch, state, arrays, pinned)
        for array in variables:  # Rows that other tasks hold are sent even if nothing is written.
            if isinstance(array.variable, VirtualVariable):
                for _ in array.pieces:
                    pass

    @property
    def is_writing(self) -> bool:
        return bool(self._pending and not self._pending.done())

    def wait(self) -> None:
        """Waits until the last save is on disk, or has failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._pool.shutdown()

    def _write(
        self, step: int, epoch: int, state: dict[str, Any], arrays: list[Any], pinned: list[str]
    ) -> None:
        try:
            with self._store.writing(step, epoch, pinned) as folder:
                bundles = BundleWriter(folder, lambda write: self._store.making_room(write, pinned))
                for array in arrays:
                    if isinstance(array, _VariablePieces):
                        bundles.add(self._checked_pieces(array))
                    else:
                        bundles.add_numpy(np.asarray(array() if callable(array) else array))
                bundles.finish({**state, "writer": self._store.writer})
        except _Unreadable as error:
            raise error.args[0] from None
        except _NotFinite as error:
            self.failure = "the weights are not finite"
            if not self._has_diverged:
                log.warning(
                    "%s became NaN or infinite between steps %d and %d. No checkpoint is written "
                    "while that lasts, so a rerun starts from the last good state. Look at the "
                    "data of those steps, and at the learning rate. If you change either, load "
                    "that state with strategy_utils.restore, and train in another folder.",
                    error,
                    self._finite_step,
                    step,
                )
            self._has_diverged = True
        except storage.ERRORS as error:
            self.failure = storage.cause_of(error)
            log.warning(
                "The checkpoint of step %d could not be written: %s. Earlier ones are intact.",
                step,
                self.failure,
            )
        else:
            self.good_step, self._finite_step = step, step
            self.failure, self._has_diverged = None, False

    def _checked_pieces(self, array: "_VariablePieces") -> Iterator[tf.Tensor]:
        allowed, counts = self._allowed.get(id(array.variable)), np.zeros(3)
        try:
            for piece in array.pieces:
                self._job.health.progress()
                if allowed is not None and piece.dtype.is_floating:
                    counts += _count_not_finite(piece)
                    if (counts > allowed).any():
                        raise _NotFinite(f"The variable {array.variable.name!r}")
                yield piece
        except tf.errors.OpError as error:
            raise _Unreadable(error) from None


class _VariablePieces:
    def __init__(self, variable: Variable) -> None:
        self.variable, self.nbytes = variable, variable_io.size_in_bytes(variable)
        self.pieces: Iterable[tf.Tensor] = variable_io.read_pieces(variable)

    def snapshot(self) -> "_VariablePieces":
        self.pieces = list(self.pieces)
        return self


def _count_not_finite(piece: tf.Tensor) -> np.ndarray:
    """Returns the counts of NaN, of infinity and of minus infinity."""
    values = (
        np.asarray(memoryview(piece)) if piece.dtype in (tf.float32, tf.float64) else piece.numpy()
    )
    if np.isfinite(values).all():
        return np.zeros(3)
    return np.array([np.isnan(values).sum(), (values == np.inf).sum(), (values == -np.inf).sum()])
