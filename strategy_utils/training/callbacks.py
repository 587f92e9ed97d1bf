"""Runs Keras callbacks in a job of several tasks, and keeps their state across a restart."""

import contextlib
import copy
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_callbacks
from strategy_utils._compat.types import Callback, Logs, Model
from strategy_utils._patches.attributes import patched
from strategy_utils._patches.remote_monitor import without_posting
from strategy_utils._patches.virtual_variable import VirtualVariable
from strategy_utils.errors import UsageError, unsupported
from strategy_utils.runtime.jobs import Job
from strategy_utils.training import consistency, csv_log
from strategy_utils.training.loop import BatchCallbacks

_WRITERS = ("ModelCheckpoint", "CSVLogger", "TensorBoard", "RemoteMonitor", "ProgbarLogger")
_PATHS = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}
_REMEMBERING = ("EarlyStopping", "ReduceLROnPlateau", "SwapEMAWeights")
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


def as_list(given: Any) -> list[Callback]:
    """Returns the `callbacks` argument as a flat list."""
    return tf.nest.flatten(getattr(given, "callbacks", given) or [])


class Callbacks:
    """The callbacks of one call. Every task runs them, but only the chief's write to files."""

    def __init__(
        self,
        model: Model,
        given: Any,
        job: Job,
        verbose: Any,
        history: bool,
        like_keras: bool = False,
        **params: Any,
    ) -> None:
        self._job = job
        self._model, self._kinds = model, keras_compat.keras_of(model).callbacks
        self._like_keras, self._stack = like_keras, contextlib.ExitStack()
        if any(self._is(c, "OrbaxCheckpoint") for c in as_list(given)):
            raise unsupported(
                "OrbaxCheckpoint cannot restore a job's position or agree with other tasks. Use "
                "BackupAndRestore, or fit(..., model_dir=...)."
            )
        if verbose not in ("auto", 0, 1, 2) and not like_keras:
            raise UsageError(f"verbose must be 'auto', 0, 1 or 2, not {verbose!r}.")
        if verbose == "auto":  # A bar that redraws itself garbles a log file.
            verbose = 2 if job.context.cluster and job.context.cluster.peers else 1
        kept = [c for c in as_list(given) if not self._is(c, "BackupAndRestore")]
        if not job.context.is_chief:
            kept, verbose = [c for c in kept if not self._only_writes(c)], 0
            for callback in kept:
                self._divert_output(callback)
        if like_keras and isinstance(given, self._kinds.CallbackList):  # Keras adds nothing to it.
            self.list = keras_callbacks.in_order(copy.copy(given))
            self.list.callbacks = kept
        else:
            options = {"add_history": history, "add_progbar": verbose != 0, "verbose": verbose}
            stock = self._kinds.CallbackList(kept, model=model, **options, **params)
            self.list = keras_callbacks.in_order(stock)

    def close(self) -> None:
        self._stack.close()

    def _only_writes(self, callback: Callback) -> bool:
        """Tells whether only the chief needs the callback. A subclass may also add to the logs."""
        if not any(type(callback) is getattr(self._kinds, name) for name in _WRITERS):
            return False
        variables = keras_compat.model_variables(self._model)
        is_sharded = any(isinstance(variable, VirtualVariable) for variable in variables)
        return not (is_sharded and self._is(callback, "ModelCheckpoint"))  # All tasks save a table.

    def _divert_output(self, callback: Callback) -> None:
        """Points a writing callback at a scratch folder, on a task that is not the chief."""
        enter = self._stack.enter_context
        if self._is(callback, "RemoteMonitor"):
            enter(without_posting(callback, self._kinds.RemoteMonitor))
        for kind, attribute in _PATHS.items():
            if self._is(callback, kind) and hasattr(callback, attribute):
                name = os.path.basename(os.fspath(getattr(callback, attribute)))
                if type(callback) is self._kinds.ModelCheckpoint:  # Nothing will read its files.
                    name = "unused" + name.rpartition("}")[2]
                    enter(patched(callback, verbose=0))
                scratch = enter(tempfile.TemporaryDirectory())
                enter(patched(callback, **{attribute: os.path.join(scratch, name)}))

    def for_batches(self, mode: str) -> BatchCallbacks:
        """Returns the batch hooks for the mode "train", "test" or "predict"."""
        flag = _STOP_FLAGS[mode]
        setattr(self._model, flag, False)
        is_compiled = keras_compat.compilation(self._model)
        steps = keras_compat.steps_per_execution(self._model) if is_compiled else 1
        each_batch = any(self._acts_on_batches(c, mode) for c in self.list.callbacks)
        is_steered = consistency.has_controls(self._model, f"{mode}_step") and any(
            self._job.communicator.all_gather_object("batch callbacks", each_batch)
        )
        each_batch |= is_steered  # Every task then stops between the same steps.
        steps = 1 if each_batch and not self._like_keras else steps
        end = getattr(self.list, f"on_{mode}_batch_end")

        def begin(step: int) -> None:
            getattr(self.list, f"on_{mode}_batch_begin")(step)
            if is_steered:
                consistency.take_chiefs_controls(self._job, self._model, f"{mode}_step")

        def end_like_keras(step: int, logs: Logs) -> None:
            end(step - step % steps + steps - 1, logs)  # Even where the data ended sooner.

        return BatchCallbacks(
            begin=begin,
            end=end_like_keras if self._like_keras and each_batch else end,
            wants_stop=lambda: bool(getattr(self._model, flag)),
            steps_per_loop=steps if each_batch or steps > 1 else None,
        )

    def _acts_on_batches(self, callback: Callback, mode: str) -> bool:
        """Tells whether batch hooks do anything. Some of Keras's are defined but idle."""
        idle = [self._kinds.Callback, self._kinds.ProgbarLogger]
        if self._is(callback, "ModelCheckpoint") and callback.save_freq == "epoch":
            idle.append(self._kinds.ModelCheckpoint)
        is_board = self._is(callback, "TensorBoard")
        if is_board and callback.update_freq == "epoch" and not keras_callbacks.profiles(callback):
            idle.append(self._kinds.TensorBoard)
        names = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
        if mode == "train":
            names += ["on_batch_begin", "on_batch_end"]
        return any(
            getattr(getattr(callback, name), "__func__", None)
            not in [getattr(k, name) for k in idle]
            for name in names
        )

    def _is(self, callback: Callback, *names: str) -> bool:
        return any(isinstance(callback, getattr(self._kinds, name, ())) for name in names)

    def _named(self) -> Iterator[tuple[str, Callback]]:
        seen: Counter[str] = Counter()
        for callback in self.list.callbacks:
            seen[type(callback).__name__] += 1
            yield f"{type(callback).__name__} {seen[type(callback).__name__]}", callback

    def get_state(self) -> dict[str, Any]:
        """Returns what Keras's callbacks remember, and `get_state()` of any that has it."""
        remembered: dict[str, Any] = {}
        for name, callback in self._named():
            if self._is(callback, "CSVLogger"):
                remembered[f"{name} bytes"] = csv_log.size_of(callback.filename)
            if hasattr(callback, "get_state"):
                remembered[name] = {"state": callback.get_state()}
            elif self._is(callback, *_REMEMBERING, *_WRITERS):
                fields = vars(callback)
                remembered[name] = {
                    key: fields[key] for key in keras_callbacks.CALLBACK_MEMORY if key in fields
                }
        return remembered

    def set_state(self, remembered: dict[str, Any]) -> None:
        """Restores the callbacks' state. Call it after `on_train_begin`, which resets them."""
        for name, callback in self._named():
            if "state" in remembered.get(name, ()):
                callback.set_state(remembered[name]["state"])
            elif name in remembered:
                if self._is(callback, "EarlyStopping"):
                    keras_callbacks.start_monitoring(callback)
                for key, value in remembered[name].items():
                    setattr(callback, key, value)

    @contextlib.contextmanager
    def continuing(self, epoch: int | None, remembered: dict[str, Any]) -> Iterator[None]:
        """Makes a CSV log that is opened in the block append, from `epoch` if that is given."""
        with contextlib.ExitStack() as stack:
            for name, logger in self._named():
                if self._is(logger, "CSVLogger") and tf.io.gfile.exists(logger.filename):
                    if epoch is not None:
                        size = remembered.get(f"{name} bytes")
                        csv_log.drop_repeated_rows(logger.filename, logger.sep, epoch, size)
                    stack.enter_context(patched(logger, append=True))
            yield
