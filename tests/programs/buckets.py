"""Cases in the mounted buckets that stand beside their folder."""

import collections
import os

import numpy as np
import tensorflow as tf

import strategy_utils as su
from tests.programs.common import KERAS_3, Messages, X, Y, compiled, error_of, keras


def everywhere(c):
    found = {name: run_in(c, c.folder.parent / name) for name in ("disk", "gcsfuse", "mountpoint")}
    model, folder = compiled(c), c.folder.parent / "no_delete"
    error = error_of(lambda: c.fit(model, X, Y, model_dir=folder))
    return {**found, "no_delete": (error, int(np.asarray(model.optimizer.iterations)))}


def run_in(c, bucket):
    folder, reads = bucket / "run", bucket.with_name(f"{bucket.name}.store.reads")
    with Messages() as lines:
        for epochs in (2, 5):
            reads.write_text("")
            model = compiled(c, optimizer=lambda: keras.optimizers.Adam(0.1))
            c.fit(model, X, Y, epochs=epochs, shuffle=False, model_dir=folder)
            opened = [path for path in reads.read_text().split() if "/ckpt-" in path]
            with su.output_path(folder / "model.keras", c.strategy) as path:
                model.save(path)
            with su.output_path(folder / "export", c.strategy) as path:
                model.export(path, **{"verbose": False} if KERAS_3 else {})
    exported = tf.saved_model.load(str(folder / "export"))
    return {
        "log": "\n".join(lines),
        "weights": np.concatenate([weight.ravel() for weight in model.get_weights()]),
        "names": sorted(os.listdir(folder)),
        "checkpoints": sorted(os.listdir(folder / "checkpoints")),
        "reads": collections.Counter(opened),
        "predicted": np.asarray(model(X)),
        "loaded": [
            np.asarray(keras.models.load_model(folder / "model.keras")(X)),
            np.asarray(exported.serve(X)),
        ],
    }
