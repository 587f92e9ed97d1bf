"""Where a `fit` starts: from nothing, from a checkpoint, or at the beginning of a new phase."""

import dataclasses
import json
import os
import random
import weakref

import numpy as np

from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import Model
from strategy_utils.errors import CheckpointError
from strategy_utils.logs import log
from strategy_utils.training.checkpoint.files import Checkpoints
from strategy_utils.training.checkpoint.model_state import ModelState, describe
from strategy_utils.training.checkpoint.progress import Progress
from strategy_utils.training.checkpoint.saved import Saved
from strategy_utils.training.data.arguments import DataArguments, are_same_labels
from strategy_utils.training.data.cursor import Place
from strategy_utils.training.data.sources import Source
from strategy_utils.training.options import FitOptions
from strategy_utils.training.runners.base import Runner
from strategy_utils.training.step import Step

# For each model, the folder in which its last `fit` in this process came to an end.
_ended_in: "weakref.WeakKeyDictionary[Model, str]" = weakref.WeakKeyDictionary()


def note_end(model: Model, store: Checkpoints) -> None:
    """A `fit` has ended, so the model holds the state that is in `store`."""
    _ended_in[model] = store.folder


class Start:
    """A decision, which `Trainer` carries out. Every task makes each call.

    Attributes:
        saved: The checkpoint to go on from, if any.
        is_new_phase: `initial_epoch` follows a finished `fit`, and the model is trained anew from
            there: with its optimizer as it is now, and with fresh callbacks.
        progress, place: Where training and the data begin.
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
        self._fresh = Progress(
            first, total=stored.total, order=self._order, phase=first, compiled_rate=rate
        )
        self._now = {"epochs": options.epochs, "labels": labels}
        self._holds_state = bool(store and _ended_in.get(self._model) == store.folder)
        follows = first > stored.phase and stored.why_finished(stored.epochs or first)
        is_changed = self.saved and (self._holds_state or self._is_recompiled(runner.step))
        self.is_new_phase = bool(follows and is_changed)
        progress, self.place = self._starting_point(source)
        self.progress = dataclasses.replace(progress, **self._now)
        if progress.why_finished(options.epochs):
            self.place = Place(self.place.seed, pauses=self.place.pauses)

    def _find(self, store: Checkpoints) -> tuple[Saved | None, Progress]:
        """The newest checkpoint, unless this call is a phase that has since been followed."""
        path = self._job.communicator.on_chief("looking for a checkpoint", store.newest)
        if not path:
            return None, Progress()
        newest = Saved(path, self._job)
        progress = newest.progress()
        if progress.phase > self._options.initial_epoch:
            kept = self._job.communicator.on_chief("looking for a checkpoint", store.paths)
            for path in (
                each for each in kept if os.path.basename(each) in progress.earlier_phases
            ):
                earlier = Saved(path, self._job)
                then = earlier.progress()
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

    def _starting_point(self, source: Source) -> tuple[Progress, Place]:
        stored, options = self._stored, self._options
        if not self.saved:
            seed = self._job.communicator.all_gather_object("choosing a seed", _seed(self._model))
            return self._fresh, Place(seed[0])
        place = self.saved.place()
        if self.is_new_phase:
            # Arrays are shuffled by the number of the pass, which therefore goes on counting.
            passes = [0] * len(place.passes) if source.batch_size else []
            pinned = [*stored.earlier_phases, os.path.basename(self.saved.path)]
            return dataclasses.replace(self._fresh, earlier_phases=pinned), Place(
                place.seed, passes
            )
        if stored.epoch < options.initial_epoch:
            kept = {
                name: getattr(stored, name) for name in ("phase", "earlier_phases", "compiled_rate")
            }
            return dataclasses.replace(self._fresh, **kept), Place(place.seed)
        self._check_labels()
        progress = dataclasses.replace(stored, order=self._order)
        if not self._is_same_order:
            if place.position:
                log.warning(
                    "The data is not in the order that it had (another batch size, worker count, "
                    "file or unseeded shuffle), so epoch %d reads it from the start.",
                    progress.epoch + 1,
                )
                if not options.steps_per_epoch:
                    progress = dataclasses.replace(progress, step=0)
            place = Place(place.seed, [0] * len(place.passes), pauses=place.pauses)
        return progress, place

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

    def settle(self, state: ModelState, batch_size: int | None) -> None:
        """Once the model is built: checks it against the checkpoint."""
        saved = self.saved
        sizes = {"batch size": batch_size, "steps_per_epoch": self._options.steps_per_epoch}
        self.progress = dataclasses.replace(self.progress, sizes=sizes)
        if saved:
            state.check(saved, "layers", "weights")
        if not saved or self.is_new_phase:
            return
        hint = " To begin another phase after it has finished, pass initial_epoch."
        state.check(saved, "trainable weights", "optimizer", "optimizer variables", hint=hint)
        for name, then in (self._stored.sizes or {}).items():
            if then != sizes[name] and (name != "batch size" or (then and sizes[name])):
                log.warning(
                    "Resuming with another %s: it was %s, and is %s.", name, then, sizes[name]
                )

    def announce(self) -> None:
        """Says what the call does, unless it simply trains from the beginning."""
        progress, finished = self.progress, self.progress.why_finished(self._options.epochs)
        if finished and self.saved and not self.is_new_phase:
            log.warning(
                "Nothing is trained. Training in %s is finished: %s. The model is the one saved "
                "there. Give more epochs to go on, or another model_dir for another run.",
                self._options.model_dir,
                finished,
            )
        elif finished:
            log.warning("Nothing is trained: initial_epoch is not below epochs.")
        elif self.is_new_phase:
            epoch = progress.epoch + 1
            log.info("A new phase begins with epoch %d, as the model is now compiled.", epoch)
        elif self.saved:
            where = (self.saved.path, progress.epoch + 1, progress.total)
            log.info("Resuming from %s: epoch %d, step %d.", *where)

    def groups_to_restore(self) -> list[str]:
        """Of `ModelState`, if there is a checkpoint."""
        if self.is_new_phase:
            return [] if self._holds_state else ["weights"]
        groups = ["weights", "optimizer", "others"]
        if self.progress.is_within_steps:
            groups.append("metrics")
        return groups


def _seed(model: Model) -> int:
    """For shuffling: from the global seed if there is one, and new for each further `fit`."""
    seed = tf_compat.global_seed()
    if seed in (None, tf_compat.default_seed()):
        return random.SystemRandom().getrandbits(31)
    steps = int(np.asarray(model.optimizer.iterations)) if model.optimizer else 0
    return random.Random(f"{seed} {steps}").getrandbits(31)
