"""Builds what a model's step needs, runs it, and reads its logs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute, graphs, keras_metrics
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.tensorflow import autograph, do_not_convert
from strategy_utils._compat.types import (
    Count,
    Gradient,
    Logs,
    Metric,
    Model,
    Nest,
    Optimizer,
    Spec,
    Variable,
)
from strategy_utils._patches import (
    model_calls,
    optimizer_updates,
    replica_count,
    tracing,
    variable_access,
    virtual_variable,
)
from strategy_utils._patches.attributes import patched
from strategy_utils.data import batches
from strategy_utils.embedding import row_updates
from strategy_utils.errors import unsupported
from strategy_utils.runtime import replica, stalls
from strategy_utils.runtime.collectives import Group


class Step:
    """Runs a model's `train_step`, `test_step` or `predict_step` when it is called.

    It returns the predictions, or those logs that are not metrics. Metrics are read once, after
    many steps, by `logs`.

    Attributes:
        spec: That of the batches that it was built for.
        graph, batch: Those of its last dry run.
        results: The gradients or predictions in that graph.
        variables, written: The variables that it uses, and those of them that it changes.
        optimizers: Those of the model's optimizers that it applies.
        uses_replica_count: Whether it computes with one that was read before it began.
    """

    def __init__(self, model: Model, method: str) -> None:
        self.model, self.method = model, method
        self.strategy = keras_compat.strategy_of(model)
        self.has_own_logs = method in ("train_step", "test_step") and bool(
            keras_compat.overridden_methods(model, method, "compute_metrics", "get_metrics_result")
        )
        self.own_logs: dict[str, tf.TensorShape] = {}
        self.graph = graphs.scratch_graph("unbuilt")
        self.spec: Spec = None
        self.batch: batches.Batch = None
        self.variables: list[Variable] = []
        self.written: list[Variable] = []
        self.optimizers: list[Optimizer] = []
        self.uses_replica_count = False
        self.output_spec: Spec = None
        self.results: list[tf.Tensor] = []
        self.seed_generator: Any = None  # Stands in for Keras's global one, on every replica.
        self._metric_logs: dict[str, tuple[Any, str]] = {}

    @property
    def is_eager(self) -> bool:
        """Tells whether the user has asked for the step to run without a graph."""
        return self.model.run_eagerly or tf.config.functions_run_eagerly()

    def build(self, spec: Spec) -> None:
        """Creates every variable that the step would, by tracing it without running it."""
        self._require_known_rows(spec)
        updated: dict[int, dict[int, Any]] = {}

        def note(
            optimizer: Optimizer, gradients: list[Gradient], weights: list[Variable], apply: Any
        ) -> None:
            updated.setdefault(id(optimizer), {}).update({id(v): v for v in weights})
            self.results += batches.components(gradients)

        self.spec, self.results = spec, []
        with self.dry_run(note) as graph, replica_count.uses() as counts:
            self.batch = batches.placeholders(spec)
            outputs = self.call(self.batch)
        self.uses_replica_count = bool(counts)
        if self.method == "predict_step":
            self.output_spec, self.results = batches.spec_of(outputs), batches.components(outputs)
        held = optimizer_compat.held_by(self.model)
        self.optimizers = [optimizer for optimizer in held if id(optimizer) in updated]
        for optimizer in self.optimizers:
            self._build_optimizer(optimizer, list(updated[id(optimizer)].values()))
        if self.has_own_logs:  # The first call may have created the metrics.
            self.results = []
            with self.dry_run(note) as graph:
                self.batch = batches.placeholders(spec)
                self.results += self.noting_logs(self.batch).values()
        self.graph, self.variables = graph, graphs.variables_in(graph)
        self.written = graphs.written_by(graph.get_operations(), self.variables)

    def _build_optimizer(self, optimizer: Optimizer, weights: list[Variable]) -> None:
        row_wise = set(map(id, row_updates.row_wise_tables(self.model)))
        if any(id(keras_compat.raw(weight)) in row_wise for weight in weights):
            optimizer_compat.require_row_updates(optimizer_compat.inner(optimizer))
        with (self.strategy or tf.distribute.get_strategy()).scope():
            virtual_variable.build_optimizer(optimizer, weights)

    def _require_known_rows(self, spec: Spec) -> None:
        """Refuses the one Keras layer that is silently wrong when the number of rows is unknown."""
        if self.method != "train_step" or all(map(batches.static_rows, batches.leaves(spec))):
            return
        for layer in keras_compat.layers(self.model):
            if type(layer).__name__ == "RandomElasticTransform":
                raise unsupported(
                    f"Where the number of rows may vary, RandomElasticTransform ({layer.name}) "
                    "gives every example the first one's image. Pass a dataset that is batched "
                    "with drop_remainder=True."
                )

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Makes all traces in the block update alike, and a table cost what a batch touches."""
        with (
            optimizer_updates.alike_in_every_trace(self.optimizers),
            row_updates.by_rows(self.model, self.optimizers),
        ):
            yield

    def build_untraced(self, sample: batches.Batch) -> None:
        """Creates the weights and the optimizer's slots, for a step that only runs eagerly."""
        with replica.alone(self.model):
            if not self.model.built:
                self.model(batches.unpack(sample)[0], training=False)
            if self.method == "train_step":
                virtual_variable.build_optimizer(self.model.optimizer, self.model.trainable_weights)
                self.optimizers = optimizer_compat.held_by(self.model, nested=False)

    @contextlib.contextmanager
    def dry_run(self, on_update: Callable[..., None]) -> Iterator[tf.Graph]:
        """Opens a trace in which the model's optimizers call `on_update` instead of updating."""
        with self.tracing() as graph, optimizer_updates.intercepted(self.model, on_update):
            yield graph

    @contextlib.contextmanager
    def tracing(self, group: Group | None = None) -> Iterator[tf.Graph]:
        """Opens a graph that is never run itself. Its variables are real, and the strategy's."""
        with contextlib.ExitStack() as stack:

            def create_eagerly(create: Callable[..., Any], **arguments: Any) -> Variable:
                with tf.init_scope():
                    made = create(**arguments)
                unwinding.enter_context(variable_access.written_locally([made]))
                return made

            stack.enter_context(stalls.explained_by(stalls.TRACING))
            unwinding = stack.enter_context(contextlib.ExitStack())
            graph = stack.enter_context(graphs.scratch_graph("step").as_default())
            stack.enter_context(replica.alone(self.model, group))
            stack.enter_context(
                variable_access.written_locally(keras_compat.all_variables(self.model))
            )
            stack.enter_context(tf.variable_creator_scope(create_eagerly))
            if distribute.replica_count(self.strategy) > 1:
                stack.enter_context(model_calls.own_global_seeds(self.model, self))
            yield graph

    def call(self, batch: batches.Batch) -> Nest:
        """Calls the model's method, and returns all that it returns."""
        # The loop's name would otherwise begin the tag of every summary that a layer writes.
        with tracing.private_traces(), graphs.current_graph().name_scope(None):
            return autograph(graphs.undecorated(self.model, self.method))(batch)

    def __call__(self, batch: batches.Batch) -> Nest:
        result = self.call(batch)
        if self.method == "predict_step":
            return result
        logs = keras_metrics.flat_logs(result or {}) if self.has_own_logs else {}
        return {name: tf.cast(logs[name], tf.float32) for name in self.own_logs}

    def noting_logs(self, batch: batches.Batch) -> Nest:
        """Calls the step, and notes which of its logs are metrics' results."""
        if not self.has_own_logs:
            return self(batch)
        results: dict[int, tuple[Any, Any, str]] = {}
        with contextlib.ExitStack() as stack:
            for metric in (*self.model.metrics, *keras_compat.metrics(self.model)):

                def result(metric: Metric = metric, read: Any = metric.result) -> Any:
                    value = read()
                    for key, part in keras_metrics.flat_logs({metric.name: value}).items():
                        results[id(part)] = (part, metric, key)
                    return value

                stack.enter_context(patched(metric, result=do_not_convert(result)))
            logs = keras_metrics.flat_logs(self.call(batch) or {})
        self._metric_logs = {n: results[id(v)][1:] for n, v in logs.items() if id(v) in results}
        own = {n: tf.cast(v, tf.float32) for n, v in logs.items() if id(v) not in results}
        self.own_logs = {
            n: tf.TensorShape([] if v.shape.rank == 0 else None) for n, v in own.items()
        }
        return own

    def zero_logs(self) -> dict[str, tf.Tensor]:
        """Returns what stands for the step's own logs before it has run."""
        return {name: tf.constant(0.0) for name in self.own_logs}

    def logs(self, own: dict[str, Any]) -> Logs:
        """Returns what Keras would log after a step that returned `own`. Call it as one replica."""
        results = keras_metrics.metric_results(self.model)
        if not self.has_own_logs:
            return results
        if {*own, *self._metric_logs} == set(results):
            is_scalar = "loss" in own and self.own_logs["loss"].rank == 0
            # Keras 3 logs its loss tracker even if the step never updates it, which gives 0.
            for metric in self.model.metrics:
                if is_scalar and metric.name == "loss" and hasattr(metric, "count"):
                    is_unused = tf.equal(tf.convert_to_tensor(metric.count), 0)
                    loss = tf.cast(own["loss"], results["loss"].dtype)
                    results = {**results, "loss": tf.where(is_unused, loss, results["loss"])}
            return results
        read = {
            name: keras_metrics.flat_logs({metric.name: metric.result()})[key]
            for name, (metric, key) in self._metric_logs.items()
        }
        return {**read, **own}


@contextlib.contextmanager
def outputs_weighted_by_rows(model: Model, count: Callable[[], Count]) -> Iterator[None]:
    """Makes each output's loss a mean over `count()` examples, whatever the static shape."""
    with contextlib.ExitStack() as stack:
        for metric in keras_metrics.output_loss_trackers(model):

            def update(
                value: tf.Tensor,
                sample_weight: Count = None,
                then: Callable[..., Any] = metric.update_state,
            ) -> Any:
                return then(value, sample_weight=count())

            stack.enter_context(patched(metric, update_state=do_not_convert(update)))
        yield
