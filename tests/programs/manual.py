"""A case for each page, which gives its Python snippets the names that they take for granted."""

import contextlib
import functools

import numpy as np
import tensorflow as tf

import strategy_utils as su
from tests.programs.common import Messages, X, Y, compiled, dense, keras, layers
from tests.snippets import blocks, sides_of


def in_its_folder(case):
    @functools.wraps(case)
    def run(c):
        with contextlib.chdir(c.folder), Messages() as lines:
            found = case(c)
        return {**found, "is split": any("Each step is split over 2" in line for line in lines)}

    return run


def execute(c, snippet, **names):
    """Returns the names that the snippet leaves. It is a file, for AutoGraph to read."""
    path = c.folder / f"snippet_{abs(hash(snippet))}_{c.rank}.py"
    path.write_text(snippet)
    names = {"keras": keras, "su": su, "tf": tf, "strategy": c.strategy, "x": X, "y": Y, **names}
    exec(compile(snippet, path, "exec"), names := {"__name__": __name__, **names})
    return names


def steps_of(model):
    return int(model.optimizer.iterations.numpy())


@in_its_folder
def readme(c):
    def build_and_compile():
        model = dense()
        model.compile("sgd", "mse")
        return model

    (diff,) = blocks("README.md", "diff")
    names = execute(c, sides_of(diff)[1], build_and_compile=build_and_compile)
    return {"steps": steps_of(names["model"])}


@in_its_folder
def clusters(c):
    script, _on_ray = blocks("docs/clusters.md", "python")
    execute(c, script)
    return {"steps": steps_of(keras.models.load_model("run/model.keras"))}


@in_its_folder
def embeddings(c):
    (snippet,) = blocks("docs/embeddings.md", "python")
    smaller = snippet.replace("10_000_000", "10_000")  # Or it takes 4 GB.
    return {"steps": steps_of(execute(c, smaller, x=np.arange(len(Y)))["model"])}


@in_its_folder
def fit(c):
    with su.output_path("backbone.keras", c.strategy) as path:
        dense().save(path)
    training, saving = blocks("docs/fit.md", "python")
    execute(c, training + saving)
    return {"steps": steps_of(keras.models.load_model("out/model.keras"))}


@in_its_folder
def loops(c):
    (diff,) = blocks("docs/loops.md", "diff")
    names = execute(
        c,
        sides_of(diff)[1],
        build_model=dense,
        loss_function=keras.losses.MeanSquaredError(),
        dataset=tf.data.Dataset.from_tensor_slices((X, Y)).batch(6),
    )
    return {"steps": int(names["optimizer"].iterations.numpy())}


@in_its_folder
def input_page(c):
    with su.output_path("images", c.strategy) as folder:
        for number in range(4):
            image = tf.io.encode_png(tf.fill([2, 2, 3], np.uint8(number)))
            tf.io.write_file(f"{folder}/{number % 2}/{number}.png", image)
    from_images, sharded, streamed = blocks("docs/input.md", "python")
    pooling = [keras.Input((256, 256, 3)), layers.GlobalAveragePooling2D(), layers.Dense(1)]
    of_images, model = compiled(c, lambda: keras.Sequential(pooling)), compiled(c)
    execute(c, from_images, model=of_images)
    examples = tf.data.Dataset.from_tensor_slices((X[:16], Y[:16]))
    names = execute(c, sharded, dataset=examples, global_batch_size=8)
    model.fit(names["input_function"], verbose=0)
    names = execute(c, streamed, model=model, dataset=examples.batch(4))
    return {
        "steps on images": steps_of(of_images),
        "steps on shards": steps_of(model),
        "has own rows": np.allclose(names["outputs"], model(X[names["rows"]]), atol=1e-5),
    }


@in_its_folder
def same_model(c):
    hardest, per_replica, per_example, gathering, loading = blocks("docs/same-model.md", "python")
    with c.scope():
        plain = dense()
        model = execute(c, hardest)["Hardest"](plain.input, plain.output)
        model.compile("sgd")
    logged = list(model.fit(X, Y, verbose=0).history)
    model = compiled(c)
    with su.output_path("best.weights.h5", c.strategy) as path:
        model.save_weights(path)
    best = model.get_weights()
    execute(c, per_example, model=model)
    model.fit(X, Y, verbose=0)
    execute(c, loading, model=model)
    return {
        "logged": logged,
        "application": execute(c, per_replica)["model"].name.partition("_")[0],
        "is centred": np.allclose(execute(c, gathering)["centred"], X - X.mean(0), atol=1e-6),
        "has the chief's weights": all(map(np.array_equal, model.get_weights(), best)),
    }
