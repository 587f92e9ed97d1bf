"""Implements Keras's `BackupAndRestore` callback with this package's checkpoints."""

import dataclasses
import os

from strategy_utils import outputs, storage
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_callbacks
from strategy_utils._compat.types import Model
from strategy_utils.checkpoint.files import Checkpoints
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.callbacks import as_list
from strategy_utils.training.options import FitOptions

_KERAS_FILES = ("latest.weights.h5", "training_metadata.json")


class Backup:
    """Decides where a call of `fit` keeps checkpoints: in `model_dir` or a callback's folder.

    Attributes:
        options: The call's options, with a `BackupAndRestore`'s folder and frequency filled in.
        store: The checkpoints of the call, if it has either that callback or a `model_dir`.
    """

    def __init__(self, model: Model, options: FitOptions) -> None:
        kind = keras_compat.keras_of(model).callbacks.BackupAndRestore
        backups = [c for c in as_list(options.callbacks) if isinstance(c, kind)]
        if len(backups) > 1 or (backups and options.model_dir):
            raise UsageError(
                "A job has one folder of checkpoints. Pass fit(..., model_dir=...) or one "
                "BackupAndRestore callback."
            )
        self._model, self._callback, self.options = model, next(iter(backups), None), options
        if self._callback:
            steps = self._callback.save_freq if type(self._callback.save_freq) is int else None
            folder = os.fspath(self._callback.backup_dir)
            self.options = dataclasses.replace(options, model_dir=folder, checkpoint_steps=steps)
        model_dir = self.options.model_dir
        self.store = None
        if model_dir:
            outputs.require_lasting(model_dir)
            self.store = Checkpoints(model_dir, bool(backups), options.keep_checkpoints)
        self._has_loaded_keras_files = False

    def load_stock_backup(self, job: Job) -> FitOptions:
        """Loads any backup that stock Keras 3 has left, and returns options that go on from it."""
        folder, callback = self.options.model_dir, self._callback
        if not callback or not folder or not keras_compat.is_keras_3(self._model):
            return self.options

        def is_there() -> bool:
            return all(storage.size_of(os.path.join(folder, name)) for name in _KERAS_FILES)

        if not job.communicator.on_chief("looking for a backup", is_there):
            return self.options
        self._has_loaded_keras_files = True
        epoch = keras_callbacks.load_backup(self._model, callback)
        job.communicator.require_same("loading a backup", {"the epoch in backup_dir": str(epoch)})
        return dataclasses.replace(self.options, initial_epoch=epoch or self.options.initial_epoch)

    def finish(self) -> None:
        """Deletes this call's backup if the callback asks for that. Only the chief calls it."""
        folder = self.options.model_dir
        if folder and self.store and self._callback and self._callback.delete_checkpoint:
            self.store.remove_own()
            for name in _KERAS_FILES if self._has_loaded_keras_files else ():
                storage.remove(os.path.join(folder, name))
                storage.remove(os.path.join(folder, f"{name}.bkp"))
            storage.remove_if_empty(self.store.folder)
            storage.remove_if_empty(folder)
