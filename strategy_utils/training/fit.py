"""Sets up a call of `fit` from its arguments, and runs its `Trainer`."""

import contextlib
from collections.abc import Iterator

from strategy_utils._compat.types import History, Logs, Model
from strategy_utils._patches import model_calls
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.checkpoint.saved import setting_damage_aside
from strategy_utils.data.arguments import DataArguments, source_of
from strategy_utils.data.cursor import require_end
from strategy_utils.data.sources import Source
from strategy_utils.runtime.jobs import Job
from strategy_utils.training import checks, consistency, sidecar_evaluator
from strategy_utils.training.backup import Backup
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.evaluate import Evaluation, OwnValidation, validates_itself
from strategy_utils.training.options import FitOptions
from strategy_utils.training.runners.base import Runner
from strategy_utils.training.runners.selection import runner_for
from strategy_utils.training.signals import signals_deferred
from strategy_utils.training.trainer import Trainer


def run_fit(model: Model, options: FitOptions) -> History:
    checks.check_model(model, "fit")
    backup = Backup(model, options)
    options, runner = backup.options, runner_for(model, "train_step")
    (data, held_out), job = options.data(), runner.job
    with contextlib.ExitStack() as stack:
        stack.enter_context(training_context(model, job, options))
        evaluation = own_validation = None
        if held_out and options.like_keras and validates_itself(model):
            own_validation = OwnValidation(model, held_out, options.validation_steps)
        elif held_out:
            steps, device = options.validation_steps, options.validation_device
            evaluation = Evaluation(model, held_out, steps, device, in_fit=True)
        if job.context.is_evaluator:
            sidecar_evaluator.follow(model, job, evaluation, options.model_dir, options.epochs)
        source = open_data(runner, data, options)

        if store := backup.store:
            job.communicator.on_chief(
                "locking model_dir", lambda: stack.enter_context(store.locked())
            )
            stack.enter_context(setting_damage_aside(store))
        stack.enter_context(signals_deferred(job.health.stalls))
        trainer = Trainer(runner, source, backup.load_stock_backup(job), store)
        length = options.steps_per_epoch or source.length
        callbacks = Callbacks(
            model,
            options.callbacks,
            job,
            options.verbose,
            True,
            options.like_keras,
            epochs=options.epochs,
            steps=length,
        )
        stack.callback(callbacks.close)
        if evaluation:
            evaluation.prepare()  # Bad validation data is refused now, not after an epoch.

        def validate(epoch: int) -> Logs:
            validation = evaluation or own_validation
            if not validation or not options.validates_after(epoch):
                return {}
            return {f"val_{name}": value for name, value in validation.run(callbacks).items()}

        history = trainer.run(callbacks, validate)
    with outside_scope(), job.health.guard("training"):
        job.communicator.on_chief("the end of fit", backup.finish)  # Every task now sees the files.
    return history


@contextlib.contextmanager
def training_context(model: Model, job: Job, options: FitOptions) -> Iterator[None]:
    """Encloses training: the tasks compare their calls first, and take the chief's state last."""
    with outside_scope(), job.health.guard("training"), model_calls.as_compiled(model):
        consistency.compare_calls(job, "fit", model, options.comparable())
        yield
        consistency.end_fit(job, model)


def open_data(runner: Runner, data: DataArguments, options: FitOptions) -> Source:
    """Returns the training data as a source, and refuses data whose epoch would never end."""
    steps = options.steps_per_epoch
    source = source_of(runner.step.model, data, steps, runner.input_contexts())
    source.is_for_training = True
    require_end(source, runner.job, steps, "steps_per_epoch", options.like_keras)
    return source
