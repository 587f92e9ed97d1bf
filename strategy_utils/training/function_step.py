"""Builds a step from a user's function, which has no model to list what it uses."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute, graphs, keras_objects
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import (
    Gradient,
    Layer,
    Model,
    Nest,
    Optimizer,
    Spec,
    Strategy,
    Variable,
)
from strategy_utils._patches import (
    adoption,
    draw_seeds,
    loss_reductions,
    optimizer_updates,
    replica_context,
    replica_count,
    variable_access,
)
from strategy_utils.data import batches
from strategy_utils.errors import refusal_in_trace
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import declarations
from strategy_utils.training.step import Step


class FunctionStep(Step):
    """A step made from a function. A call returns flat tensors, which `packed` makes its result.

    Once it is built, its model holds the layers and optimizers that the function was seen to use.
    """

    def __init__(
        self, function: Callable[[batches.Batch], Nest], name: str, strategy: Strategy, xla: bool
    ) -> None:
        self._function, self._xla = function, xla
        self.method, self.strategy = name, strategy
        self._result: Nest = None
        self._generators: list[tf.random.Generator] = []
        super().__init__(self._holder([], []), name)

    def build(self, spec: Spec) -> None:
        """Traces the function twice, as `tf.function` does. Only the first may create variables."""
        self.spec = spec
        graph, updated = self._first_trace()
        self.optimizers = [optimizer for optimizer, _ in updated]
        live = keras_objects.live_objects(self.strategy)
        self._generators = live.generators
        self.model = self._holder(_layers_in(graph, live.layers), self.optimizers)
        with adoption.lent_to(self.strategy, self.optimizers):
            for optimizer, weights in updated:
                self._build_optimizer(optimizer, weights)
        slots = [v for outer in self.optimizers for v in optimizer_compat.variables_of(outer)]
        with (
            self._tracing_with(live.variables + slots, self._refuse_variable) as self.graph,
            self.updating(),
            replica_count.uses() as counts,
        ):
            self.batch = batches.placeholders(spec)
            self.results = batches.components(self(self.batch))
        self.uses_replica_count = bool(counts)
        self.variables = graphs.variables_in(self.graph)
        self.written = graphs.written_by(self.graph.get_operations(), self.variables)

    def build_untraced(self, sample: batches.Batch) -> None:
        """Does nothing: a function that runs eagerly makes its variables as it comes to them."""

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        with (
            adoption.lent_to(self.strategy, self.optimizers),
            draw_seeds.drawing_as_one_device(self._generators),
            super().updating(),
        ):
            yield

    def __call__(self, batch: batches.Batch) -> list[tf.Tensor | None]:
        with loss_reductions.means_allowed():
            self._result = tf.nest.map_structure(_as_output, self.call(batch))
        return tf.nest.flatten(self._result, expand_composites=True)

    def packed(self, outputs: list[tf.Tensor | None]) -> Nest:
        """Returns what the function would, from what a call of this step has returned."""
        return tf.nest.pack_sequence_as(self._result, outputs, expand_composites=True)

    def _holder(self, layers: list[Layer], optimizers: list[Optimizer]) -> Model:
        holder = keras_objects.holder_of(layers, optimizers, self.strategy)
        method = do_not_convert(lambda batch: self._function(batch))
        object.__setattr__(holder, self.method, tf.function(method, jit_compile=self._xla))
        return holder

    def _first_trace(self) -> tuple[tf.Graph, list[tuple[Optimizer, list[Variable]]]]:
        """Returns a graph without updates, and each optimizer with the weights that it updates."""
        live, thread = keras_objects.live_objects(self.strategy), threading.current_thread()
        updated: dict[Optimizer, dict[int, Variable]] = {}

        def note(
            optimizer: Optimizer, gradients: list[Gradient], weights: list[Variable], apply: Any
        ) -> Any:
            if threading.current_thread() is not thread:
                return apply(gradients)
            updated.setdefault(optimizer, {}).update({id(v): v for v in weights})
            return None

        def create(next_creator: Callable[..., Variable], **arguments: Any) -> Variable:
            value = arguments.get("initial_value")
            if not tf.executing_eagerly() and tf.is_tensor(value):
                weights = [v for by_id in updated.values() for v in by_id.values()]
                arguments["initial_value"] = self._first_value(value, weights)
            return next_creator(**arguments)

        with (
            self._tracing_with(live.variables, create) as graph,
            optimizer_updates.diverted(live.optimizers, note),
        ):
            self(batches.placeholders(self.spec))
        return graph, [(optimizer, list(by_id.values())) for optimizer, by_id in updated.items()]

    @contextlib.contextmanager
    def _tracing_with(
        self, variables: list[Variable], creator: Callable[..., Variable]
    ) -> Iterator[tf.Graph]:
        with (
            self.tracing() as graph,
            variable_access.written_locally(variables),
            contextlib.nullcontext() if is_tpu(self.strategy) else replica_context.merging_alone(),
            tf.variable_creator_scope(creator),
        ):
            yield graph

    def _first_value(self, value: Any, updated: list[Variable]) -> tf.Tensor:
        """Computes a new variable's value now, if that gives what the first call would."""
        tensor = tf.convert_to_tensor(value)
        if not tf.is_symbolic_tensor(tensor):
            return tensor
        used = graphs.variables_in(tensor.graph)
        written = graphs.written_by(tensor.graph.get_operations(), used)
        changed = keras_compat.distinct(written + updated)
        computed = tf_compat.compute_now(
            tensor, [h for v in changed for h in distribute.handles_of(v)]
        )
        if computed is None:
            raise refusal_in_trace(
                f"{self.method} makes a variable from its arguments, or from a variable that it "
                "has just changed. Make that variable before the first call, or make it of zeros "
                "and assign to it."
            )
        return computed

    def _refuse_variable(self, creator: Callable[..., Variable], **arguments: Any) -> Variable:
        raise refusal_in_trace(
            f"{self.method} makes a variable every time that it runs, which tf.function does not "
            "allow either. Make its layers, metrics, optimizers and variables only once."
        )


def _layers_in(graph: tf.Graph, layers: list[Layer]) -> list[Layer]:
    """Returns the layers whose variables the graph uses, in the same order on every task."""
    owners = collections.defaultdict(list)
    for layer in sorted(layers, key=lambda layer: type(layer).__name__):
        for variable in keras_objects.own_variables(layer):
            owners[id(variable)].append(layer)
    used = {id(layer): layer for v in graphs.variables_in(graph) for layer in owners[id(v)]}
    declared = [
        layer
        for layer in filter(declarations.is_per_replica, layers)
        if used.keys() & map(id, keras_compat.layers(layer))
    ]
    return [*used.values(), *declared]


def _as_output(value: Any) -> Any:
    """Returns what `tf.function` makes of one value in a result."""
    if value is None or isinstance(value, tf.Operation):
        return None
    is_kept = tf_compat.is_composite(value) and not isinstance(value, tf.Variable)
    return value if is_kept else tf.convert_to_tensor(value)
