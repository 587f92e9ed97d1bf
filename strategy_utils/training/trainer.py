"""One `fit` from its first epoch to its last. Resuming is starting from a later `Progress`."""

import contextlib
import signal
import time
import warnings
from collections.abc import Callable
from typing import Any

from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils.errors import Preempted, StrategyUtilsError
from strategy_utils.logs import log
from strategy_utils.runtime import servers
from strategy_utils.training import consistency
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.checkpoint import resuming, state
from strategy_utils.training.checkpoint.files import Checkpoints
from strategy_utils.training.checkpoint.saver import Saver
from strategy_utils.training.data.sources import Source
from strategy_utils.training.loop import MAX_STEPS, BatchCallbacks, Loop
from strategy_utils.training.options import FitOptions
from strategy_utils.training.runners.base import LoopResult, Runner
from strategy_utils.training.runners.selection import built
from strategy_utils.training.signals import Interrupted

SAVE_SECONDS = 600.0  # Without `checkpoint_steps`, within an epoch.


class Trainer:
    """Opens the data and builds the model where the newest checkpoint left them."""

    def __init__(self, runner: Runner, source: Source, options: FitOptions) -> None:
        self.model, self.job, self.options = runner.step.model, runner.job, options
        self.store = Checkpoints(options.model_dir) if options.model_dir else None
        self._start = start = resuming.Start(runner, source, options, self.store)
        progress, source.seed = start.progress, start.progress.seed
        source.is_saved = bool(self.store)
        for _ in range(progress.pauses):
            source.pause()
        cursor = runner.cursor(source)
        if progress.why_finished(options.epochs):
            cursor.start(self.job)
        else:
            cursor.start(self.job, progress.passes, progress.position, start.data_state())
        self.loop = Loop(built(runner, cursor), cursor)
        self.step = self.loop.runner.step
        start.settle(self.step, cursor.batch_size())
        self.progress = start.progress
        self.saved = None if start.is_new_phase else start.saved
        good_step = self.progress.total if start.saved else None
        self._saver = self.store and Saver(self.store, self.job, good_step)
        self._saved_at, self._saved_total = time.monotonic(), self.progress.total

    def run(self, callbacks: Callbacks, validate: Callable[[int], dict[str, Any]]) -> Any:
        """Returns the `History`."""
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
            resuming.ended_in[self.model] = self.store.folder
        return self.model.history

    def _begin(self) -> None:
        saved, progress = self.saved, self.progress
        finished = progress.why_finished(self.options.epochs)
        compiled = optimizer_compat.learning_rate(self.model.optimizer)
        self._start.restore_model(self.step)
        rate = optimizer_compat.learning_rate(self.model.optimizer)
        if rate != compiled and not finished:
            log.info("The learning rate is the checkpoint's %g, not %g.", rate, compiled)
        with self.callbacks.continuing(progress.epoch) if saved else contextlib.nullcontext():
            self.callbacks.list.on_train_begin()
        if saved:
            self.callbacks.set_state(saved.get("callbacks"))
            vars(self.model.history).update(saved.get("history"))
            saved.restore(self.step, "optimizer", scalars_only=True)
            saved.restore_random_state()
        if self._saver and self.job.context.is_chief:
            groups = state.variable_groups(self.step)
            self._saver.watch(groups["weights"], groups["optimizer"])
        if finished and saved:
            log.warning(
                "Nothing is trained. Training in %s is finished: %s. The model is the one saved "
                "there. Give more epochs to go on, or another model_dir for another run.",
                self.options.model_dir,
                finished,
            )
        elif finished:
            log.warning("Nothing is trained: initial_epoch is not below epochs.")
        elif saved:
            progress.stopped_at = None
            place = (saved.path, progress.epoch + 1, progress.total)
            log.info("Resuming from %s: epoch %d, step %d.", *place)
        elif self._start.is_new_phase:
            log.info(
                "A new phase begins with epoch %d, as the model is now compiled.",
                progress.epoch + 1,
            )

    def _epoch(
        self, on_batch: BatchCallbacks, validate: Callable[[int], dict[str, Any]]
    ) -> dict[str, Any]:
        progress = self.progress
        self.model.reset_metrics()
        self.callbacks.list.on_epoch_begin(progress.epoch)
        if self.saved and progress.begun:
            # The hook above has run before: a schedule must not lower the rate a second time.
            self.saved.restore(self.step, "optimizer", scalars_only=True)
            self.saved.restore(
                self.step, *["metrics"] * bool(progress.step and not progress.trained)
            )
            self.saved.restore_random_state()
        progress.begun = True
        if not progress.trained:
            self._train(on_batch)
            progress.trained = True
        logs = {**progress.logs, **validate(progress.epoch)}
        self.callbacks.list.on_epoch_end(progress.epoch, logs)
        consistency.compare_weights(self.job, self.model)
        stops = self.job.communicator.all_gather_object(
            "the end of an epoch", on_batch.wants_stop()
        )
        self.model.stop_training = any(stops)
        progress.epoch, progress.step, progress.logs = progress.epoch + 1, 0, {}
        progress.begun = progress.trained = False
        progress.stopped_at = self.options.epochs if any(stops) else None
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
                    progress.step += event.steps
                    progress.total += event.steps
                    progress.logs = event.logs
                elif event.save or self._is_save_step():
                    self._save()
            if loop.ran_out or not limit:
                loop.cursor.end_pass()
            else:
                loop.cursor.source.pause()
                progress.pauses += 1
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
        every = self.options.checkpoint_steps
        return every - self.progress.total % every if every else MAX_STEPS

    def _is_save_step(self) -> bool:
        every, total = self.options.checkpoint_steps, self.progress.total
        return bool(every) and total % (every or 1) == 0 and total != self._saved_total

    def _is_save_overdue(self) -> bool:
        is_late = time.monotonic() - self._saved_at > SAVE_SECONDS
        return is_late and not self.options.checkpoint_steps

    def _save(self) -> None:
        """Training goes on if it fails."""
        if not self._saver:
            return
        progress, history, cursor = self.progress, self.model.history, self.loop.cursor
        progress.passes, progress.position = cursor.passes, cursor.position
        with self.job.health.guard("saving a checkpoint"):
            contents = {
                "progress": vars(progress),
                "history": {"history": history.history, "epoch": history.epoch},
                "callbacks": self.callbacks.get_state(),
                "data": cursor.get_state(self.job),
                **state.capture(self.step, self.job),
            }
            self._saver.save(progress.total, progress.epoch, contents, progress.earlier_phases)
        self._saved_at, self._saved_total = time.monotonic(), progress.total

    def _unsaved(self) -> str | None:
        """Waits for the last write. If it failed, says so, and what is on disk."""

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
        servers.exit_code = Preempted.exit_code if number == signal.SIGTERM else 1
        raise (Preempted() if number == signal.SIGTERM else KeyboardInterrupt()) from None
