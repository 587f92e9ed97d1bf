"""Runs a `fit` from its first epoch to its last. To resume, it starts from a later `Progress`."""

import contextlib
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import History, Logs
from strategy_utils.checkpoint import history, random_state
from strategy_utils.checkpoint.files import Checkpoints
from strategy_utils.checkpoint.saved import SavedCheckpoint, stored_progress
from strategy_utils.checkpoint.saver import Saver
from strategy_utils.checkpoint.schedule import SaveSchedule
from strategy_utils.data.sources import Source
from strategy_utils.errors import Preempted, StrategyUtilsError
from strategy_utils.logs import log
from strategy_utils.runtime import servers
from strategy_utils.training import consistency
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.loop import BatchCallbacks, Loop
from strategy_utils.training.options import FitOptions
from strategy_utils.training.resuming import calls
from strategy_utils.training.resuming.model_state import (
    ModelState,
    require_known_optimizers,
    take_adapted_weights,
    variable_groups,
)
from strategy_utils.training.resuming.start import Start
from strategy_utils.training.runners.base import LoopResult, Runner
from strategy_utils.training.runners.pace import MAX_STEPS
from strategy_utils.training.runners.selection import built, runner_for
from strategy_utils.training.signals import Interrupted


class Trainer:
    """Runs the epochs of one `fit`, starting where the call's checkpoint left off, if any."""

    def __init__(
        self, runner: Runner, source: Source, options: FitOptions, store: Checkpoints | None
    ) -> None:
        self.model, self.job, self.options = runner.step.model, runner.job, options
        self.store, cursor = store, runner.cursor(source)
        cursor.look(self.job, is_saved=bool(store))
        runner = built(runner, cursor)  # Its trace tells which checkpoint is this call's.
        if store:
            require_known_optimizers(runner.step)
        self._start = start = Start(runner, cursor, options, store)
        if store and not start.progress.why_finished(options.epochs):
            self.job.communicator.on_chief("checking model_dir", store.require_writable)
        takes_weights = "weights" in start.groups_to_restore()
        if start.saved and takes_weights and take_adapted_weights(self.model, start.saved):
            runner = built(runner_for(self.model, "train_step"), cursor)
        cursor.set_state(self.job, start.place, is_saved=bool(store))
        if cursor.has_lost_order:
            start.take_back_epoch()
        self.loop, self._model_state = Loop(runner, cursor), ModelState(runner.step)
        self.progress = start.progress
        good_step = self.progress.total if start.saved else None
        self._saver = self.store and Saver(self.store, self.job, good_step)
        self._schedule = SaveSchedule(options.checkpoint_steps, self.progress.total)

    def run(self, callbacks: Callbacks, validate: Callable[[int], Logs]) -> History:
        self.callbacks, on_batch = callbacks, callbacks.for_batches("train")
        with self.loop.runner.session(), contextlib.ExitStack() as stack:
            if self._saver:
                stack.callback(self._saver.close)  # Whatever happens, a write ends first.
            self._begin()
            logs = {name: values[-1] for name, values in self.model.history.history.items()}
            try:
                while not self.progress.why_finished(self.options.epochs):
                    logs = self._epoch(on_batch, validate)
            except Interrupted as interruption:
                self._stop(interruption.number)
            if unsaved := self._unsaved():
                log.warning("Training has ended, and %s.", unsaved)
            if self.options.epochs > 0:
                optimizer_compat.finalize_optimizer(self.model)
            callbacks.list.on_train_end(logs or None if self.options.like_keras else logs)
        if self.store:
            calls.note_end(self.model, self.store.folder, is_ahead=bool(self._start.passed_phase))
        return self.model.history

    def get_state(self) -> dict[str, Any]:
        """Returns the contents of a checkpoint. Every task calls it."""
        call = self._start.call
        return {
            "history": history.get_state(self.model.history),
            "call": call and calls.with_present_values(call, self.loop.runner.step).get_state(),
            "callbacks": self.callbacks.get_state(),
            **stored_progress(self.progress, self.loop.cursor.get_state(self.job)),
            "random": random_state.get_state(self.job),
            **self._model_state.get_state(),
        }

    def set_state(self, saved: SavedCheckpoint) -> None:
        """Restores a checkpoint, except the progress and the cursor, which were set earlier."""
        compiled = optimizer_compat.learning_rate(self.model.optimizer)
        self.model.reset_metrics()
        self._model_state.set_state(saved, self._start.groups_to_restore())
        rate = optimizer_compat.learning_rate(self.model.optimizer)
        is_finished = self.progress.why_finished(self.options.epochs)
        if rate != compiled and not is_finished:
            log.info("The learning rate is the checkpoint's %g, not %g.", rate, compiled)
        epoch, remembered = None if is_finished else self.progress.epoch, saved.get("callbacks")
        with self._repeating_hooks(), self.callbacks.continuing(epoch, remembered):
            self.callbacks.list.on_train_begin()
        self.callbacks.set_state(remembered)
        if passed := self._start.passed_phase:
            history.set_state(self.model.history, passed["history"])
        else:
            history.set_state(self.model.history, saved.get("history"))
            random_state.set_state(self.job, saved.state["random"])

    @contextlib.contextmanager
    def _repeating_hooks(self) -> Iterator[None]:
        """Undoes the effects of hooks that run again, so a schedule cannot lower a rate twice."""
        with self._model_state.counters_unchanged(), random_state.unchanged():
            yield

    def _begin(self) -> None:
        start = self._start
        if start.saved and not start.is_new_phase:
            self.set_state(start.saved)
        else:
            if start.saved:
                self._model_state.set_state(start.saved, start.groups_to_restore())
            self.callbacks.list.on_train_begin()
        if start.saved:
            start.saved.close()
        if self._saver and self.job.context.is_chief:
            groups = variable_groups(self.loop.runner.step)
            self._saver.watch(groups["weights"], groups["optimizer"])
        start.announce()

    def _epoch(self, on_batch: BatchCallbacks, validate: Callable[[int], Logs]) -> Logs:
        progress = self.progress
        if not progress.is_within_steps:
            self.model.reset_metrics()
        with self._repeating_hooks() if progress.begun else contextlib.nullcontext():
            self.callbacks.list.on_epoch_begin(progress.epoch)
        progress.begin_epoch()
        if not progress.trained:
            consistency.take_chiefs_state(self.job, self.model, "the start of an epoch")
            self._train(on_batch)
            consistency.check_after_steps(self.job, self.model)
            progress.end_steps()
        logs = {**progress.logs, **validate(progress.epoch)}
        self.callbacks.list.on_epoch_end(progress.epoch, logs)
        consistency.take_chiefs_state(self.job, self.model, "the end of an epoch's callbacks")
        stops = self.job.communicator.all_gather_object(
            "the end of an epoch", on_batch.wants_stop()
        )
        self.model.stop_training = any(stops)
        progress.end_epoch(is_stopped=any(stops))
        self._save()
        return logs

    def _train(self, on_batch: BatchCallbacks) -> None:
        progress, loop, limit = self.progress, self.loop, self.options.steps_per_epoch
        for _ in range(2):  # The data may turn out to have ended just where the last epoch did.
            is_new_pass = not loop.cursor.position
            for event in loop.steps(
                on_batch, progress.step, limit, self._room, self._is_save_overdue
            ):
                if isinstance(event, LoopResult):
                    progress.advance(event.steps, event.logs)
                elif event.save or self._schedule.is_due_at(progress.total):
                    self._save()
            if loop.ran_out or not limit:
                loop.cursor.end_pass()
            else:
                loop.cursor.pause()
            if progress.step or is_new_pass:
                break
        if loop.ran_out and progress.step < (limit or 1):
            warnings.warn(
                f"Your input ran out of data after {progress.step} steps; interrupting the epoch. "
                "It needs steps_per_epoch * epochs batches: add .repeat() to the dataset.",
                stacklevel=2,
            )
            if not progress.step:
                self.model.stop_training = True

    def _room(self) -> int:
        return self._schedule.steps_left(self.progress.total) or MAX_STEPS

    def _is_save_overdue(self) -> bool:
        """Tells whether a save is due by the clock. Only the chief, which writes, says yes."""
        if not self._saver or self._saver.is_writing or not self.job.context.is_chief:
            return False
        return self._schedule.is_overdue()

    def _save(self) -> None:
        """Saves a checkpoint. A failed write is survived, but another job in the folder raises."""
        if not self._saver or not self.store:
            return
        progress = self.progress
        with self.job.health.guard("saving a checkpoint"), self._schedule.saving(progress.total):
            self._saver.wait()
            self.job.communicator.on_chief("checking model_dir", self.store.keep_locked)
            contents = self.get_state()
            self._saver.save(progress.total, progress.epoch, contents, progress.earlier_phases)

    def _unsaved(self) -> str | None:
        """Waits for the last write. Returns why it failed and what is on disk, or None."""

        def outcome() -> str | None:
            if not self._saver:
                return None
            self._saver.wait()
            step, failure = self._saver.good_step, self._saver.failure
            held = "no checkpoint" if step is None else f"the checkpoint of step {step}"
            return failure and (
                f"step {self.progress.total} could not be saved: {failure}. "
                f"{self.options.model_dir} holds {held}"
            )

        return self.job.communicator.on_chief("saving", outcome)

    def _stop(self, number: int) -> None:
        name, step = signal.Signals(number).name, self.progress.total
        self._save()
        if unsaved := self._unsaved():
            raise StrategyUtilsError(f"Stopped by {name}, and {unsaved}.")
        if self.store:
            log.info("Stopped by %s. Step %d is saved; run the same command to resume.", name, step)
        else:
            log.warning("Stopped by %s at step %d. Without model_dir nothing is saved.", name, step)
        servers.dismiss_with(Preempted.exit_code if number == signal.SIGTERM else 1)
        raise (Preempted() if number == signal.SIGTERM else KeyboardInterrupt()) from None
