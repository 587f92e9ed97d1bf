"""Decides whether a `fit` starts from nothing, from a checkpoint, or with a new phase."""

import contextlib
import dataclasses
import json
import random
import uuid
from typing import Any

import numpy as np

from strategy_utils import storage
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import Model
from strategy_utils.checkpoint import ownership, phases
from strategy_utils.checkpoint.files import Checkpoints
from strategy_utils.checkpoint.ownership import Call, Record
from strategy_utils.checkpoint.progress import Progress
from strategy_utils.checkpoint.saved import SavedCheckpoint
from strategy_utils.data.arguments import DataArguments, are_same_labels
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.places import Place
from strategy_utils.data.sources import Source
from strategy_utils.errors import CheckpointError
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.options import FitOptions
from strategy_utils.training.resuming import calls, undoing
from strategy_utils.training.resuming.model_state import describe, difference, model_difference
from strategy_utils.training.runners.base import Runner


class Start:
    """The starting point of a `fit`, which `Trainer` acts on. Every task must call each method.

    Attributes:
        saved: The checkpoint to go on from, if any.
        is_new_phase: `initial_epoch` follows a finished `fit`, and the model is trained anew from
            there: with its optimizer as it is now, and with fresh callbacks.
        passed_phase: If the call is a phase whose result is no longer kept, the note of it.
        progress, place: Where training and the data begin.
        call: The description of this call, on the chief, if it has a folder of checkpoints.
    """

    def __init__(
        self, runner: Runner, cursor: Cursor, options: FitOptions, store: Checkpoints | None
    ) -> None:
        """Decides the start. `runner` must be built, and `cursor` must have looked at the data."""
        self._job, self._options, self._step = runner.job, options, runner.step
        self._model, source = runner.step.model, cursor.source
        self._store = store
        context, first = runner.input_contexts()[0], options.initial_epoch
        self.saved: SavedCheckpoint | None = None
        self.call: Call | None = None
        self.is_new_phase = self._holds_state = False
        self._layouts: dict[int, dict[str, Any]] = {}
        passed = self._look_in(store, cursor) if store else None
        self._stored = stored = self.saved.progress() if self.saved else Progress()
        self._earlier_sizes = stored.sizes or {}
        self.passed_phase = None if passed is None else stored.ended_phases[passed]
        width = context.num_replicas_in_sync if source.per_replica else 0
        self._order = json.loads(json.dumps([source.order(), width]))
        sizes = {"batch size": cursor.batch_size(), "steps_per_epoch": options.steps_per_epoch}
        # With an input function each worker has its own order; the chief's decides.
        facts = [self._order == stored.order, source.may_repeat(), sizes]
        chiefs = self._job.communicator.all_gather_object("starting", facts)[0]
        self._is_same_order, self._may_repeat, self._sizes = chiefs
        rate = optimizer_compat.learning_rate(self._model.optimizer)
        self._fresh = Progress(
            first, total=stored.total, order=self._order, phase=first, compiled_rate=rate
        )
        progress, self.place = self._starting_point(source)
        self.progress = dataclasses.replace(
            progress,
            epochs=options.epochs,
            labels=None,
            sizes=self._sizes,
            run=stored.run if self.saved else uuid.uuid4().hex,
        )
        if progress.why_finished(options.epochs):
            self.place = Place(self.place.seed, pauses=self.place.pauses)

    def _look_in(self, store: Checkpoints, cursor: Cursor) -> int | None:
        """Opens the call's checkpoint. Returns its index among the ended phases, if it is one."""
        self._holds_state = calls.has_ended_in(self._model, store.folder)
        if self._job.context.is_chief:
            self.call = calls.call_of(self._step, cursor, self._options)
        path, self.is_new_phase, passed = self._job.communicator.on_chief(
            "looking for a checkpoint", lambda: self._choose(store)
        )
        if path:
            self.saved = SavedCheckpoint(store, path, self._job)
        else:
            _warn_of_other_disks(store, self._job)
        return passed

    def _choose(self, store: Checkpoints) -> tuple[str | None, bool, int | None]:
        """Returns the checkpoint and how it is used, on the chief. A refusal changes no file."""
        assert self.call
        call, epochs = self.call, self._options.epochs
        records = owned = candidates = [self._record(x.path, x.state) for x in store.readable()]
        if store.is_shared:
            owned = [record for record in records if not ownership.why_not_own(record, call)]
            candidates = owned or [record for record in records if ownership.precedes(record, call)]
        by_path = {x.path: x for x in ownership.by_preference(candidates, call, epochs)}
        path = store.newest_whole(list(by_path))
        is_new_phase = path is not None and self._begins_phase(by_path[path])
        passed = phases.find_ended(by_path[path], call, epochs) if path else None
        if path and not is_new_phase and passed is None:
            self._require_own(by_path[path], call)
        elif records and not candidates:
            log.warning(
                "%s is left alone: it is the backup of a call with %s. This call starts anew. %s",
                records[-1].path,
                ownership.why_not_own(records[-1], call),
                ownership.restore_hint(records[-1].path),
            )
        store.take_over([record.path for record in owned], has_found_one=path is not None)
        return path, is_new_phase, passed

    def _record(self, path: str, state: dict[str, Any]) -> Record:
        version, call = state["format_version"], state.get("call")
        if version not in self._layouts:
            self._layouts[version] = describe(self._step, version)
        stored, now = state["model"], self._layouts[version]
        return Record(
            path,
            Progress.from_state(state["progress"]),
            Call.from_state(call) if call else None,
            model_difference(stored, now),
            difference(stored, now, "trainable weights", "optimizer", "optimizer variables"),
        )

    def _require_own(self, record: Record, call: Call) -> None:
        news = ownership.require_same_run(record, call, self._options.epochs)
        self._check_labels(record)
        if news and record.call:
            log.warning("The run of %s goes on with %s.", record.path, news)
            if other_step := call.other_step(record.call):
                log.warning("With that data, the model has %s.", other_step)

    def _begins_phase(self, record: Record) -> bool:
        progress, first = record.progress, self._options.initial_epoch
        if first <= progress.phase or not progress.why_finished(progress.epochs or first):
            return False
        rate = optimizer_compat.learning_rate(self._model.optimizer)
        return not record.other_model and bool(
            self._holds_state
            or progress.compiled_rate not in (None, rate)
            or record.other_compilation
            or (self.call and record.call and self.call.difference_from(record.call))
        )

    def _starting_point(self, source: Source) -> tuple[Progress, Place]:
        stored, options = self._stored, self._options
        if not self.saved:
            seed = self._job.communicator.all_gather_object("choosing a seed", _seed(self._model))
            return self._fresh, Place(seed[0])
        place = self.saved.place()
        if self.passed_phase:
            return dataclasses.replace(self._fresh, epoch=options.epochs), Place(place.seed)
        if self.is_new_phase:
            # Arrays are shuffled by the number of the pass, which therefore goes on counting.
            passes = [0] * len(place.passes) if source.batch_size else []
            record = self._record(self.saved.path, self.saved.state)._replace(progress=stored)
            history, keep = self.saved.get("history"), options.keep_checkpoints
            ended = phases.end_phase(record, history, self.call, keep)
            kept = {name: getattr(ended, name) for name in ("earlier_phases", "ended_phases")}
            return dataclasses.replace(self._fresh, **kept), Place(place.seed, passes)
        if stored.epoch < options.initial_epoch:
            names = ("phase", "earlier_phases", "ended_phases", "compiled_rate")
            kept = {name: getattr(stored, name) for name in names}
            return dataclasses.replace(self._fresh, **kept), Place(place.seed)
        progress = dataclasses.replace(stored, order=self._order)
        if self._may_repeat:
            spans = source.batches_span_laps()
            steps, rows = undoing.start_of_epoch_in(self._sizes, self._order, spans, stored, place)
            place = dataclasses.replace(place, fallback=steps, fallback_rows=rows)
        return progress, place if self._is_same_order else place.in_other_order()

    def take_back_epoch(self) -> None:
        """Goes back to where the epoch began, once the cursor has lost the order of its pass."""
        assert self.saved and self._store
        lost, store = self.progress, self._store
        if undoing.steps_before_epoch(self._stored, self.saved.place()) and not self._may_repeat:
            undoing.refuse_unless_older(
                self.saved, "the pass over the data began in an earlier epoch"
            )
            return
        if not lost.is_within_steps:
            undoing.announce(lost)
            return
        earlier, is_ahead = self._job.communicator.on_chief(
            "looking for a checkpoint",
            lambda: (undoing.start_of_epoch(store, lost), self.call and self.call.is_ahead),
        )
        self._holds_state &= not is_ahead
        has_earlier_phases = bool(lost.earlier_phases or lost.ended_phases)
        is_at_hand = lost.epoch == lost.phase and (self._holds_state or not has_earlier_phases)
        if not earlier and not is_at_hand:
            undoing.refuse_unless_older(
                self.saved, "the checkpoint with which its epoch began is not kept"
            )
            return
        undoing.announce(lost)
        self.saved.close()
        self.saved = SavedCheckpoint(store, earlier, self._job) if earlier else None
        self._stored = self.saved.progress() if self.saved else Progress(phase=lost.phase)
        self.is_new_phase = self._stored.phase != lost.phase
        self.progress = dataclasses.replace(lost, step=0, logs={}, begun=self._stored.begun)

    def _check_labels(self, record: Record) -> None:
        """Compares the data's labels with a format 2 checkpoint's, which has no fingerprint."""
        stored, options = record.progress, self._options
        labels = stored.labels and DataArguments(options.x, options.y).labels_digest()
        if not stored.labels or not labels or are_same_labels(stored.labels, labels):
            return
        if stored.why_finished(self._options.epochs):
            raise CheckpointError(
                f"{record.path} is a finished run on other data: the labels differ. Its model "
                "is not returned for this data. Give each run, such as each fold, a model_dir of "
                "its own. " + ownership.restore_hint(record.path)
            )
        log.info("The labels are not those that %s was trained on.", record.path)

    def announce(self) -> None:
        """Says what the call does, unless it simply trains from the beginning."""
        progress, finished = self.progress, self.progress.why_finished(self._options.epochs)
        if self.passed_phase and self.saved:
            log.warning(
                "Nothing is trained: the run has gone past epoch %d, whose checkpoint is no longer "
                "kept. The model has the later weights of %s.",
                progress.epoch,
                self.saved.path,
            )
        elif finished and self.saved and not self.is_new_phase:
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
        else:
            if self.saved:  # There is none if the first epoch has been taken back.
                where = (self.saved.path, progress.epoch + 1, self._stored.total)
                log.info("Resuming from %s: epoch %d, step %d.", *where)
            for name, old in self._earlier_sizes.items():
                now = (progress.sizes or {})[name]
                if old != now and (name != "batch size" or (old and now)):
                    log.warning("Resuming with another %s: it was %s, and is %s.", name, old, now)

    def groups_to_restore(self) -> list[str]:
        """Returns the groups of `ModelState` to load, if there is a checkpoint."""
        if self.is_new_phase:
            return [] if self._holds_state else ["weights"]
        if self.passed_phase:
            return ["weights"]
        groups = ["weights", "optimizer", "others"]
        if self.progress.is_within_steps:
            groups.append("metrics")
        return groups


def _warn_of_other_disks(store: Checkpoints, job: Job) -> None:
    """Warns if only another task has checkpoints, as when the chief moves between machines."""
    if job.context.size == 1:
        return
    has_some = False
    with contextlib.suppress(*storage.ERRORS):
        has_some = bool(store.paths())
    by_rank = job.communicator.all_gather_object("starting", has_some)
    if any(by_rank) and not by_rank[0]:
        log.warning(
            "%s has checkpoints and the chief has none, so training starts from the beginning. "
            "Only the chief's model_dir is used: to resume, stop the job and copy them there, or "
            "put model_dir on storage that every machine sees.",
            job.context.name(by_rank.index(True)),
        )


def _seed(model: Model) -> int:
    """Returns the seed for shuffling: from any global seed, and new for each further `fit`."""
    seed = tf_compat.global_seed()
    if seed is None:
        return random.SystemRandom().getrandbits(31)
    steps = int(np.asarray(model.optimizer.iterations)) if model.optimizer else 0
    return random.Random(f"{seed} {steps}").getrandbits(31)
