"""Implements `restore`, which loads a checkpoint's weights without the call that trained them."""

import contextlib
import os

from strategy_utils import storage
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_settings
from strategy_utils._compat.types import Model, Variable
from strategy_utils.checkpoint import files
from strategy_utils.checkpoint.files import Checkpoints, Reader
from strategy_utils.checkpoint.saved import DamagedCheckpoint, SavedCheckpoint
from strategy_utils.errors import CheckpointError, ClusterError, UsageError
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.consistency import settings, state
from strategy_utils.training.resuming import model_state

_ATTEMPTS = 5  # A job that is running may remove a checkpoint while it is read.
_SEEDS = ("int64[2]", "uint32[2]")  # A layer has such random state only while its rate is not 0.


def restore_weights(job: Job, model: Model, model_dir: str, epoch: int | None) -> None:
    """Loads a checkpoint that the chief chooses and reads. Every task calls it."""
    if not model.built:
        raise UsageError(
            "restore needs a model that has its weights. Give it an Input, or call it on a batch."
        )
    job.communicator.require_same("restore", {"epoch": str(epoch)})
    for attempts_left in reversed(range(_ATTEMPTS)):
        folder = _Folder(model_dir, model)
        path = job.communicator.on_chief("restore", lambda: folder.choose(epoch))  # noqa: B023
        try:
            with job.communicator.failing_together():
                _load(model, SavedCheckpoint(folder.store, path, job))
            break
        except (DamagedCheckpoint, ClusterError):
            is_there = job.communicator.on_chief("restore", lambda: path in folder.store.paths())  # noqa: B023
            if is_there or not attempts_left:
                raise
    if state.adapted_layers(model):
        state.refresh_constants(model, keras_compat.model_variables(model))
        keras_settings.forget_traces(model)
    if job.context.is_chief:
        log.info("Restored the weights of %s.", path)


def _load(model: Model, saved: SavedCheckpoint) -> None:
    variables: list[Variable] = keras_compat.model_variables(model)
    stored, layouts = saved.state["weights"], saved.state["model"]["weights"]
    if layouts != list(map(model_state.layout_of, variables)):
        stored = [x for x, layout in zip(stored, layouts, strict=True) if layout not in _SEEDS]
        variables = [v for v in variables if model_state.layout_of(v) not in _SEEDS]
    with contextlib.closing(saved):
        for variable, array in zip(variables, stored, strict=True):
            model_state.write(variable, saved.pieces(array))


class _Folder:
    """The chief's read-only view of a `model_dir`, its `checkpoints`, or one checkpoint."""

    def __init__(self, given: str, model: Model) -> None:
        self._model, self._given, self._only = model, given, None
        path = given.removeprefix("file://").rstrip("/")
        if files.is_checkpoint_name(os.path.basename(path)):
            path, self._only = os.path.split(path)
        self.store = Checkpoints(path)
        if self._only or (os.path.basename(path) == "checkpoints" and not self.store.paths()):
            self.store.folder = path or "."

    def choose(self, epoch: int | None) -> str:
        """Returns the path of a checkpoint whose arrays are whole, and fit the model."""
        storage.require_file_system(self._given)
        for _ in range(_ATTEMPTS):
            listed = self.store.paths()
            try:
                return self._choose(epoch)
            except CheckpointError as error:
                refusal = error
                if listed == self.store.paths():
                    break
        raise refusal

    def _choose(self, epoch: int | None) -> str:
        everything = self.store.readable()
        named = [x for x in everything if self._only in (None, os.path.basename(x.path))]
        differences = {x.path: self._difference(x) for x in named}
        fitting = [x for x in named if not differences[x.path]]
        wanted = [x for x in self._best_runs(fitting) if epoch in (None, _finished_epochs(x))]
        if not named:
            cause = "holds no checkpoint" if not everything else "is not there"
        elif not fitting:
            cause = f"is of a different model: {differences[named[-1].path]}"
        elif not wanted:
            cause = f"has no checkpoint after epoch {epoch}. To keep every epoch's, train with "
            cause += "keep_checkpoints=None"
        elif len(set(map(_run_of, wanted))) > 1:
            cause = "holds several runs of this model, so give the path of one checkpoint"
        elif path := self.store.newest_whole([x.path for x in wanted]):
            for newer in set(self.store.paths()).intersection(self.store.damage):
                log.warning("Skipping the damaged checkpoint %s.", newer)
            return path
        else:
            cause = "has no such checkpoint that is whole"
        lines = [f"  {x.path}: {_place_of(x)}" for x in everything]
        lines += [f"  {path}: damaged: {damage}" for path, damage in self.store.damage.items()]
        lines = lines if len(lines) <= 40 else [*lines[:20], "  ...", *lines[-20:]]
        listing = "\n".join(lines) or "  nothing that fit(..., model_dir=...) has written"
        raise CheckpointError(f"{self._given} {cause}. {self.store.folder} has:\n{listing}")

    def _difference(self, stored: Reader) -> str | None:
        def without_seeds(layout: dict[str, list[str]]) -> dict[str, list[str]]:
            return layout | {"weights": [x for x in layout["weights"] if x not in _SEEDS]}

        current = model_state.describe_model(self._model, stored.state["format_version"])
        saved = stored.state["model"]
        return model_state.model_difference(without_seeds(saved), without_seeds(current))

    def _best_runs(self, fitting: list[Reader]) -> list[Reader]:
        """Returns the runs of a sweep that have the model's settings, or else all of them."""
        is_compiled = keras_compat.compilation(self._model) is not None
        current = settings.settings_of(self._model, "fit" if is_compiled else "predict")
        runs = set()
        for stored in fitting:
            call = stored.state.get("call") or {}
            first_values = {name: values[0] for name, values in call.get("variables", {}).items()}
            if all(
                current.get(k, v) == v for k, v in (call.get("settings", {}) | first_values).items()
            ):
                runs.add(_run_of(stored))
        return [stored for stored in fitting if _run_of(stored) in runs] or fitting


def _run_of(stored: Reader) -> str | None:
    return stored.state["progress"].get("run")


def _finished_epochs(stored: Reader) -> int | None:
    """Returns the number of finished epochs, or None for a checkpoint from within an epoch."""
    progress = stored.state["progress"]
    return None if progress["step"] else progress["epoch"]


def _place_of(stored: Reader) -> str:
    progress = stored.state["progress"]
    within = f" and {progress['step']} more steps" if progress["step"] else ""
    return f"after epoch {progress['epoch']}{within}"
