"""A checkpoint goes to a call that would have trained the same weights, and to no other."""

import contextlib
import inspect
import shutil

import numpy as np
import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils.training.consistency.settings import settings_of
from tests.harness import cases_fixture, on
from tests.programs.common import X, Y, dense, keras, layers
from tests.programs.owners import crash_at
from tests.programs.resuming import Crash

pytestmark = pytest.mark.slow
cases = cases_fixture("owners", shared=True)

# For arguments whose default does not suggest another value: that of the first call, and of the
# second. An argument that a new Keras adds fails the sweep until a value here fits it.
VALUES = {
    "reduction": ("sum_over_batch_size", "sum"),
    "axis": (-1, 1),
    "mode": ("rows", "columns"),
    "gradient_accumulation_steps": (None, 2),
    "ema_overwrite_frequency": (None, 2),
    "ignore_class": (None, 1),
    "exclude_layers": (None, ["dense"]),
    "learning_rate_power": (-0.5, -0.25),
    "boundaries": ([5], [6]),
    "values": ([0.1, 0.2], [0.1, 0.3]),
    "dtype": (None, "float64"),
}
NOT_SETTINGS = ("self", "name", "jit_compile", "mesh", "inner_optimizer")
ABSTRACT = ("Loss", "Optimizer", "Regularizer", "Reduction", "LearningRateSchedule", "Constraint")
MODULES = {
    "loss": keras.losses,
    "kernel_regularizer": keras.regularizers,
    "kernel_constraint": keras.constraints,
    "optimizer": keras.optimizers,
    "schedule": keras.optimizers.schedules,
}
CLASSES = {
    kind: role
    for role, module in MODULES.items()
    for kind in vars(module).values()
    if inspect.isclass(kind) and kind.__name__ not in (*ABSTRACT, "MultiOptimizer", "OptimizerMap")
}


def pair_for(parameter):
    default = parameter.default
    if parameter.name in VALUES:
        return VALUES[parameter.name]
    if isinstance(default, bool):
        return default, not default
    if isinstance(default, int) and default:
        return default, default + 1
    if default is parameter.empty:
        return 2.0, 3.0
    return default, default / 2 if default else 0.25


@pytest.mark.stack
@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_constructor_argument_changes_the_description(kind):
    def described(**changes):
        wrapped = {"inner_optimizer": keras.optimizers.SGD()} if "Scale" in kind.__name__ else {}
        made, role = kind(**wrapped, **required | changes), CLASSES[kind]
        parts = {"loss": "mse", "optimizer": "sgd", role: made}
        if role == "schedule":
            parts["optimizer"] = keras.optimizers.SGD(made)
        model = keras.Sequential([layers.Dense(2, **{role: made} if "kernel" in role else {})])
        model.compile(parts["optimizer"], parts["loss"])
        return settings_of(model, "fit")

    parameters = inspect.signature(kind.__init__).parameters.values()
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    pairs = {p.name: pair_for(p) for p in named if p.name not in NOT_SETTINGS}
    required = {p.name: pairs[p.name][0] for p in named if p.name in pairs and p.default is p.empty}
    if CLASSES[kind] != "loss":
        pairs.pop("dtype", None)
    before = described()
    assert described() == before
    for name, (_, other) in pairs.items():
        after = described(**{name: other})
        assert any(after.get(key, value) != value for key, value in before.items()), name


class Warming(keras.optimizers.schedules.LearningRateSchedule):
    """It has no configuration."""

    def __init__(self, warmup):
        self.warmup = warmup

    def __call__(self, step):
        return 0.01 * tf.minimum(tf.cast(step + 1, "float32") / self.warmup, 1.0)


def mixed(first=0.25, second=0.75, power=tf.abs):
    return lambda y, p: first * power(y - p) + second * tf.nn.leaky_relu(y - p) ** 2


def rounds(count):
    def loss(y, p):
        return tf.while_loop(
            lambda i, _: i < count, lambda i, e: (i + 1, e / 2), (0, (y - p) ** 2)
        )[1]

    return loss


def held_outside(value):
    beta = tf.Variable(value, trainable=False)
    return lambda y, p: (y - p) ** 2 + beta * p**2


def undecayed(*names):
    optimizer = keras.optimizers.AdamW(0.01)
    optimizer.exclude_from_weight_decay(var_names=list(names))
    return optimizer


def fit(folder, crash=None, loss=None, optimizer="sgd", last=None, batch_size=6, **options):
    model = dense(**last or {})
    model.compile(optimizer, loss or mixed(), metrics=options.pop("metrics", None))
    options = {"epochs": 2, "verbose": 0, "model_dir": folder, "shuffle": False, **options}
    with contextlib.suppress(Crash):
        su.fit(model, X, Y, batch_size, callbacks=[crash_at(crash)], **options)
    return model


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("crashed"), crash=1)
    return folder


@pytest.mark.stack
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"loss": mixed(0.5)}, r"constant in .* \(0.25 there, 0.5 here\)"),
        ({"loss": mixed(0.75, 0.25)}, r"constant in .* \(0.25 there, 0.75 here\)"),
        ({"loss": mixed(0.3), "batch_size": 4}, r"constant in .* \(0.25 there, 0.3 here\)"),
        ({"loss": mixed(power=tf.square), "batch_size": 4}, "Sign is used only there"),
        ({"loss": mixed(power=tf.square), "epochs": 9}, "of the op (Sign|Abs|Square)"),
        ({"loss": "mae"}, r"loss 0 \(a loss of your own there, mean_absolute_error here\)"),
        ({"last": {"kernel_regularizer": "l2"}}, r"kernel_regularizer \(None there, L2 here\)"),
        ({"last": {"bias_constraint": lambda w: w * 0.5}}, "constraint"),
    ],
)
def test_a_call_that_would_train_other_weights_is_refused_by_name(crashed, changes, named):
    with pytest.raises(su.CheckpointError, match=rf"{named}.*strategy_utils\.restore\(model"):
        fit(crashed, **changes)


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        (lambda n: {"loss": rounds(n)}, 2, 3),
        (lambda beta: {"loss": held_outside(beta)}, 0.1, 0.2),
        (lambda n: {"optimizer": keras.optimizers.SGD(Warming(n))}, 5, 6),
        (lambda name: {"optimizer": undecayed(name)}, "bias", "kernel"),
        (lambda k: {"last": {"kernel_regularizer": lambda w: k * tf.norm(w)}}, 0.1, 0.2),
    ],
    ids=["loop", "variable", "schedule", "decay", "regulariser"],
)
def test_a_users_own_numbers_count_wherever_they_are_held(tmp_path, caplog, options, first, second):
    fit(tmp_path, crash=1, **options(first))
    with pytest.raises(su.CheckpointError, match="an unfinished run with another"):
        fit(tmp_path, **options(second))
    fit(tmp_path, **options(first))
    assert "Resuming from" in caplog.text


def printing(y, p):
    tf.debugging.assert_less(p, 1e9)
    tf.print(tf.reduce_max(p) * 7, output_stream="file:///dev/null")
    return mixed()(y, p)


@pytest.mark.stack
@pytest.mark.parametrize(
    "changes",
    [
        {"metrics": ["mae", lambda y, p: tf.reduce_mean(y * 3.5)], "validation_data": (X, Y)},
        {"loss": printing, "last": {"name": "other", "kernel_initializer": "ones"}},
        {"batch_size": 17, "epochs": 3},
    ],
)
def test_a_change_that_only_reports_or_goes_further_resumes(crashed, tmp_path, caplog, changes):
    fit(shutil.copytree(crashed, tmp_path / "run"), **changes)
    assert "Resuming from" in caplog.text


@pytest.mark.parametrize("swept", ["l2", "constant"])
def test_each_trial_of_a_sweep_resumes_only_its_own_backup(tmp_path, caplog, swept):
    def trial(value, crash=None):
        model = dense(kernel_regularizer=keras.regularizers.L2(value * (swept == "l2")))
        model.compile("sgd", mixed(value if swept == "constant" else 0.25))
        batches = ((X[i % 9 :][:8], Y[i % 9 :][:8]) for i in range(99))
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path)), crash_at(crash)]
        with contextlib.suppress(Crash):
            su.fit(model, batches, epochs=3, steps_per_epoch=2, verbose=0, callbacks=callbacks)
        return model.get_weights()

    whole = [trial(0.1), trial(0.9)]
    trial(0.9, crash=2)
    np.testing.assert_equal([trial(0.1), trial(0.9)], whole)
    assert (caplog.text.count("is left alone"), caplog.text.count("Resuming from")) == (1, 1)


def test_a_new_random_split_is_not_grown_data(tmp_path):
    def run(rows, crash=None):
        model = dense()
        model.compile("sgd", "mse")
        su.fit(model, X[rows], Y[rows], epochs=2, callbacks=[crash_at(crash)], model_dir=tmp_path)

    with pytest.raises(Crash):
        run(np.arange(16), crash=1)
    with pytest.raises(su.CheckpointError, match="seed a random split"):
        run(np.arange(1, 17))


@pytest.mark.stack
def test_what_adapt_has_found_comes_back_with_the_weights(tmp_path):
    def run(folder, sample, crash=None):
        scaling = layers.Normalization()
        scaling.adapt(sample)
        model = keras.Sequential([keras.Input((4,)), scaling, dense()])
        model.compile("sgd", "mse")
        options = {"model_dir": tmp_path / folder, "callbacks": [crash_at(crash)], "shuffle": False}
        with contextlib.suppress(Crash):
            su.fit(model, X, Y, epochs=2, verbose=0, **options)
        return np.asarray(model(X))

    run("parts", X[:8], crash=1)
    np.testing.assert_array_equal(run("parts", X[8:]), run("whole", X[:8]))


def test_a_loop_of_one_epoch_fits_keeps_three_checkpoints_and_resumes(tmp_path, caplog):
    def loop(folder, crash=None, loss="mse"):
        model, losses = dense(), []
        model.compile(keras.optimizers.Adam(0.05), loss)
        slower = keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) * 0.9)
        options = {"callbacks": [slower, crash_at(crash)], "model_dir": tmp_path / folder}
        for epoch in range(8):
            history = su.fit(
                model, X, Y, 6, epoch + 1, 0, initial_epoch=epoch, shuffle=False, **options
            )
            losses += history.history["loss"]
        return losses, model.get_weights()

    with pytest.raises(Crash):
        loop("parts", crash=6)
    with pytest.raises(su.CheckpointError, match="a later phase"):
        loop("parts", loss="mae")
    np.testing.assert_equal(loop("parts"), loop("whole"))
    assert caplog.text.count("is no longer kept") == 3
    assert len(list(tmp_path.glob("*/checkpoints/*"))) == 6


@on(["mirrored2"], "traced_otherwise", core=["mirrored2"])
def test_another_strategy_or_batch_size_hides_no_constant_and_refuses_no_run(cases, setting, case):
    (outcomes,) = cases(setting, case)
    assert "(0.3 there, 0.4 here)" in outcomes.pop()
    assert outcomes == ["nothing was raised"] * 3


def test_a_table_outside_the_model_is_compared_under_another_batch_size(tmp_path):
    def weighted(*weights):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], weights), 0.0)
        return lambda y, p: table.lookup(tf.cast(y > 0, tf.int32)) * (y - p) ** 2

    fit(tmp_path, crash=1, loss=weighted(1.0, 2.0))
    with pytest.raises(su.CheckpointError, match="with another vocabulary in its step"):
        fit(tmp_path, loss=weighted(2.0, 1.0), batch_size=4)
    assert fit(tmp_path, loss=weighted(1.0, 2.0), batch_size=4).history.epoch[-1] == 1
