"""A training job with dropout, shuffling and callbacks that remember, for the fault tests."""

import os
import pickle
import signal
import time

import numpy as np
from absl import app, flags

import strategy_utils as su

su.define_flags()
MODEL_DIR = flags.DEFINE_string("model_dir", None, "Checkpoints.")
RESULT = flags.DEFINE_string("result", None, "The chief's weights and history go here.")
EPOCHS = flags.DEFINE_integer("epochs", 4, "Of 6 steps each.")
PAUSE = flags.DEFINE_float("pause", 0, "Seconds after each step.")
PAUSE_WHILE = flags.DEFINE_string("pause_while", None, "Pause only while this file exists.")
SGD = flags.DEFINE_bool("sgd", False, "In place of Adam, which magnifies rounding.")
STEP_LOG = flags.DEFINE_string("step_log", None, "The chief adds a line for each step.")
FAULT = flags.DEFINE_list(
    "fault", None, "A signal or WAIT (until MODEL_DIR.go exists), rank and step. It happens once."
)
INTERVALS = flags.DEFINE_list("checkpoint_steps", ["4", "4", "4"], "For each rank.")
NAN = flags.DEFINE_bool("nan", False, "Whether a weight becomes NaN after a step.")
HOLD = flags.DEFINE_string("hold", None, "Where to wait for ever: evaluation or saving.")
HOLDER = flags.DEFINE_integer("holder", 1, "The rank that waits there.")
KILL_IN_SAVE = flags.DEFINE_integer("kill_in_save", None, "The step whose checkpoint is cut off.")
STALL = flags.DEFINE_float("stall", 0, "Seconds for which the second task stalls, once.")
UNTIL = flags.DEFINE_string("until", None, "Stop when this file exists.")


def main(_):
    strategy = su.get_strategy_from_flags()
    from strategy_utils.runtime import jobs, stalls
    from tests.programs.common import KERAS_3, X, Y, dense, keras, layers

    rank = jobs.job_of(strategy).context.rank
    if STALL.value:
        stalls.STALL_SECONDS = STALL.value / 3

    class Script(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs=None):
            step = self.epoch * 6 + batch + 1
            print(f"step {step} done")
            if STEP_LOG.value and rank == 0:
                with open(STEP_LOG.value, "a") as file:
                    print(step, file=file)
            if NAN.value:
                self.model.weights[0].assign(self.model.weights[0] * np.nan)
            if STALL.value and (rank, step) == (1, 2):
                time.sleep(STALL.value)
            elif not PAUSE_WHILE.value or os.path.exists(PAUSE_WHILE.value):
                time.sleep(PAUSE.value)
            self.model.stop_training = bool(UNTIL.value and os.path.exists(UNTIL.value))
            if FAULT.value and [str(rank), str(step)] == FAULT.value[1:]:
                marker = f"{MODEL_DIR.value}.fault"
                if not os.path.exists(marker):
                    open(marker, "w").close()
                    if FAULT.value[0] != "WAIT":
                        os.kill(os.getpid(), getattr(signal, FAULT.value[0]))
                    while FAULT.value[0] == "WAIT" and not os.path.exists(f"{MODEL_DIR.value}.go"):
                        time.sleep(0.1)

        def get_state(self):
            step = int(np.asarray(self.model.optimizer.iterations))

            def array():  # Called while the files are written.
                if step == KILL_IN_SAVE.value:
                    os.kill(os.getpid(), signal.SIGKILL)
                return np.zeros(1)

            return array

        def set_state(self, state):
            pass

        def on_test_begin(self, logs=None):
            hold("evaluation")

    def hold(place):
        if place == HOLD.value and rank == HOLDER.value:
            print(f"holding in {place}")
            time.sleep(600)

    keras.utils.set_random_seed(0)
    with su.strategy_scope(strategy):
        model = dense(layers.Dropout(0.3 * KERAS_3, seed=1), layers.BatchNormalization())
        optimizer = keras.optimizers.SGD(0.005, 0.5) if SGD.value else keras.optimizers.Adam(0.02)
        model.compile(optimizer, "mse", metrics=["mae"])
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        keras.callbacks.EarlyStopping(patience=10**6, restore_best_weights=True),
        Script(),
    ]
    history = su.fit(
        model,
        X,
        Y,
        batch_size=3,
        epochs=EPOCHS.value,
        validation_data=(X, Y),
        callbacks=callbacks,
        model_dir=MODEL_DIR.value,
        checkpoint_steps=MODEL_DIR.value and int(INTERVALS.value[rank]),
        verbose=0,
    )
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    if RESULT.value:
        with su.output_path(RESULT.value, strategy) as path, open(path, "wb") as file:
            hold("saving")
            pickle.dump({"weights": weights, **history.history}, file)
    print("the job is complete")


if __name__ == "__main__":
    app.run(main)
