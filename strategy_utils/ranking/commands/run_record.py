"""Records a run's settings in settings.json, so that it is not resumed with any others."""

import json
import os

import tensorflow as tf

from strategy_utils._compat.types import Logs, Strategy
from strategy_utils.checkpoint.files import Checkpoints
from strategy_utils.errors import CheckpointError, UsageError
from strategy_utils.logs import log
from strategy_utils.outputs import output_path
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.settings import (
    SETTINGS_BEFORE_FORMAT_3,
    SETTINGS_BEFORE_FORMAT_4,
    check_unchanged,
    check_version,
)
from strategy_utils.runtime.jobs import Job

_NAME = "settings.json"


def check_folders(model_dir: str) -> None:
    """Refuses a file, such as training data named `train`, where the run needs a folder."""
    for name in ("train", "validation", "checkpoints", "export"):
        path = os.path.join(model_dir, name)
        if tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path):
            raise UsageError(
                f"{path} is a file, and the run needs a folder of that name. Move the file, or "
                "use another --model_dir."
            )


class RunRecorder(tf.keras.callbacks.Callback):
    """Writes settings.json when training begins, unless it contradicts the run to be resumed."""

    def __init__(self, record: Json, model_dir: str, job: Job) -> None:
        super().__init__()
        self._record, self._model_dir, self._job = record, model_dir, job
        self._path = os.path.join(model_dir, _NAME)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._job.communicator.on_chief("checking settings", self._write)

    def check(self) -> None:
        """Refuses to resume another run, naming the flags that differ."""
        if stored := read_record(self._model_dir):
            check_unchanged(stored, self._record, self._path)

    def _write(self) -> None:
        self.check()
        if not self._record["settings"]["model_dir"]:
            log.info("No --model_dir was given, so the results go to %s.", self._model_dir)
        try:
            write_json(self._record, self._path, None)
        except tf.errors.OpError as error:
            raise _unusable(self._model_dir, error) from None


def write_json(contents: Json, target: str, strategy: Strategy) -> None:
    """Replaces `target` whole. Every task of `strategy` calls it."""
    with output_path(target, strategy) as path, tf.io.gfile.GFile(path, "w") as file:
        file.write(json.dumps(contents, indent=2) + "\n")


def read_record(model_dir: str) -> Json | None:
    """Returns the record of the run that would be resumed, if there is one."""
    path = os.path.join(model_dir, _NAME)
    try:
        if not Checkpoints(model_dir).paths():
            return None
        with tf.io.gfile.GFile(path) as file:
            stored = json.load(file)
    except (tf.errors.NotFoundError, json.JSONDecodeError):
        raise CheckpointError(
            f"{model_dir} has checkpoints but no readable settings.json, so `train` did not write "
            "them. Use another --model_dir."
        ) from None
    except tf.errors.OpError as error:
        raise _unusable(model_dir, error) from None
    check_version(stored, path)
    earlier = SETTINGS_BEFORE_FORMAT_3 | SETTINGS_BEFORE_FORMAT_4
    return stored | {"settings": earlier | stored["settings"]}


def _unusable(model_dir: str, error: tf.errors.OpError) -> UsageError:
    return UsageError(f"--model_dir={model_dir} cannot be written: {error.message}")
