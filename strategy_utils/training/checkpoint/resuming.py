"""Where a `fit` starts: from nothing, from a checkpoint, or at the beginning of a new phase."""

import dataclasses
import json
import os
import random
import weakref
from typing import Any

import numpy as np

from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import Model
from strategy_utils.errors import CheckpointError
from strategy_utils.logs import log
from strategy_utils.training.checkpoint.files import Checkpoints
from strategy_utils.training.checkpoint.state import Progress, Saved, describe
from strategy_utils.training.data.arguments import DataArguments, are_same_labels
from strategy_utils.training.data.sources import Source
from strategy_utils.training.options import FitOptions
from strategy_utils.training.runners.base import Runner
from strategy_utils.training.step import Step

# For each model, the folder in which its last `fit` in this process came to an end.
ended_in: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


class Start:
    """Every task makes each call.

    Attributes:
        saved: The checkpoint to go on from, if any.
        is_new_phase: `initial_epoch` follows a finished `fit`, and the model is trained anew from
            there: with its optimizer as it is now, and with fresh callbacks.
    """

    def __init__(
        self, runner: Runner, source: Source, options: FitOptions, store: Checkpoints | None
    ) -> None:
        self._job, self._options, self._model = runner.job, options, runner.step.model
        self.saved, self._stored = self._find(store) if store else (None, Progress())
        width = runner.input_contexts()[0].num_replicas_in_sync if source.per_replica else 0
        self._order = source.order() and json.loads(json.dumps([source.order(), width]))
        # With an input function each worker has its own order; the chief's decides.
        is_same = self._order is not None and self._order == self._stored.order
        self._is_same_order = self._job.communicator.all_gather_object("starting", is_same)[0]
        labels = DataArguments(options.x, options.y).labels_digest() if store else None
        labels = self._job.communicator.all_gather_object("starting", labels)[0]
        rate = optimizer_compat.learning_rate(self._model.optimizer)
        stored, first = self._stored, options.initial_epoch
        self._fresh = Progress(first, total=stored.total, seed=stored.seed, order=self._order)
        self._fresh.phase, self._fresh.compiled_rate = first, rate
        self._now = {"epochs": options.epochs, "labels": labels}
        self._holds_state = bool(store and ended_in.get(self._model) == store.folder)
        follows = first > stored.phase and stored.why_finished(stored.epochs or first)
        is_changed = self.saved and (self._holds_state or self._is_recompiled(runner.step))
        self.is_new_phase = bool(follows and is_changed)
        self.progress = dataclasses.replace(self._starting_point(source), **self._now)

    def _find(self, store: Checkpoints) -> tuple[Saved | None, Progress]:
        """The newest checkpoint, unless this call is a phase that has since been followed."""
        path = self._job.communicator.on_chief("looking for a checkpoint", store.newest)
        if not path:
            return None, Progress()
        newest = Saved(path, self._job)
        progress = Progress(**newest.get("progress"))
        if progress.phase > self._options.initial_epoch:
            kept = self._job.communicator.on_chief("looking for a checkpoint", store.paths)
            for path in (
                each for each in kept if os.path.basename(each) in progress.earlier_phases
            ):
                earlier = Saved(path, self._job)
                then = Progress(**earlier.get("progress"))
                if then.phase == self._options.initial_epoch and then.why_finished(
                    self._options.epochs
                ):
                    return earlier, then
        return newest, progress

    def _is_recompiled(self, step: Step) -> bool:
        assert self.saved
        then, now = self.saved.state["model"], describe(step)
        return (
            self._stored.compiled_rate not in (None, self._fresh.compiled_rate)
            or then["optimizer"][:1] != now["optimizer"][:1]
            or (self._model.built and then["trainable weights"] != now["trainable weights"])
        )

    def _starting_point(self, source: Source) -> Progress:
        stored, options = self._stored, self._options
        if not self.saved:
            seed = self._job.communicator.all_gather_object("choosing a seed", _seed(self._model))
            return dataclasses.replace(self._fresh, seed=seed[0])
        if self.is_new_phase:
            # Arrays are shuffled by the number of the pass, which therefore goes on counting.
            passes = [0] * len(stored.passes) if source.batch_size else []
            pinned = [*stored.earlier_phases, os.path.basename(self.saved.path)]
            return dataclasses.replace(self._fresh, passes=passes, earlier_phases=pinned)
        if stored.epoch < options.initial_epoch:
            kept = {
                name: getattr(stored, name) for name in ("phase", "earlier_phases", "compiled_rate")
            }
            return dataclasses.replace(self._fresh, **kept)
        self._check_labels()
        progress = dataclasses.replace(stored, order=self._order)
        if not self._is_same_order:
            if progress.position:
                log.warning(
                    "The data is not in the order that it had (another batch size, worker count, "
                    "file or unseeded shuffle), so epoch %d reads it from the start.",
                    progress.epoch + 1,
                )
                progress.step = progress.step if options.steps_per_epoch else 0
            progress.passes, progress.position = [0] * len(progress.passes), 0
        return progress

    def _check_labels(self) -> None:
        assert self.saved
        stored, labels = self._stored, self._now["labels"]
        if not stored.labels or not labels or are_same_labels(stored.labels, labels):
            return
        if stored.why_finished(self._options.epochs):
            raise CheckpointError(
                f"{self.saved.path} is a finished run on other data: the labels differ. Its model "
                "is not returned for this data. Give each run, such as each fold, a model_dir of "
                "its own; or to train that model further on this data, ask for more epochs."
            )
        log.info("The labels are not those that %s was trained on.", self.saved.path)

    def settle(self, step: Step, batch_size: int | None) -> None:
        """Once the model is built: checks it against the checkpoint."""
        saved = self.saved
        sizes = {"batch size": batch_size, "steps_per_epoch": self._options.steps_per_epoch}
        self.progress.sizes = sizes
        if saved:
            saved.check(step, "layers", "weights")
        if not saved or self.is_new_phase:
            return
        hint = " To begin another phase after it has finished, pass initial_epoch."
        saved.check(step, "trainable weights", "optimizer", "optimizer variables", hint=hint)
        for name, then in (self._stored.sizes or {}).items():
            if then != sizes[name] and (name != "batch size" or (then and sizes[name])):
                log.warning(
                    "Resuming with another %s: it was %s, and is %s.", name, then, sizes[name]
                )

    def data_state(self) -> Any:
        """What the cursor saved, if it still applies."""
        stored, progress = self._stored, self.progress
        is_there = (progress.passes, progress.position) == (stored.passes, stored.position)
        is_there = is_there and self._is_same_order and not self.is_new_phase
        state = self.saved.get("data") if self.saved and is_there else None
        return state if state and len(state) == self._job.context.size else None

    def restore_model(self, step: Step) -> None:
        if self.saved and not self.is_new_phase:
            self.saved.restore(step, "weights", "optimizer", "others")
        elif self.saved and not self._holds_state:
            self.saved.restore(step, "weights")


def _seed(model: Model) -> int:
    """For shuffling: from the global seed if there is one, and new for each further `fit`."""
    seed = tf_compat.global_seed()
    if seed in (None, tf_compat.default_seed()):
        return random.SystemRandom().getrandbits(31)
    steps = int(np.asarray(model.optimizer.iterations)) if model.optimizer else 0
    return random.Random(f"{seed} {steps}").getrandbits(31)
