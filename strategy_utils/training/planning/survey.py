"""What a dry run shows of a step. It reads shapes and the graph, and computes no value.

The step is traced for a number of rows that no other size in it is a multiple of, so an axis of
that size, or of a multiple of it, is the batch axis.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import AnyTensor, Loss, Model, Nest, Spec, Variable
from strategy_utils._patches import compiled_losses, model_calls, tracing
from strategy_utils._patches.attributes import patched
from strategy_utils.training import replica
from strategy_utils.training.data import batches
from strategy_utils.training.planning import terms
from strategy_utils.training.planning.terms import Reduction
from strategy_utils.training.step import Step


@dataclasses.dataclass
class ModelCall:
    """One call of the model, or of a model within it.

    Attributes:
        by_rows: For each of its tensor arguments, whether that leads with the batch axis.
        obstacle: Why it cannot be divided, if so.
        output_bytes: Those of its outputs, for one example.
        written: The variables that it changes.
        outer: The call that it is part of.
    """

    model: Model
    key: Any
    by_rows: tuple[bool, ...]
    outer: "ModelCall | None"
    obstacle: str | None = None
    mixes_rows: bool = False
    has_own_weight_gradients: bool = False
    output_bytes: float = 0
    written: list[Variable] = dataclasses.field(default_factory=list)
    draws: int = 0


def call_key(model: Model, arguments: Any) -> Any:
    """Tells a model's calls apart, in the same way in every trace."""
    return id(model), tuple((x.dtype, x.shape.rank) for x in batches.tensors_in(arguments))


class Survey:
    """Traces the step for batches of the given shapes.

    Attributes:
        losses: Each compiled loss, the rank of its outputs, and whether it gave a value a row.
        metrics: For the id of each metric that was updated, the rank of its last tensor argument.
        terms: For the id of a layer or metric, the reductions of the scalars that it is given.
        draws: The number of stateful random ops.
        bytes_per_example: Over every tensor in the step: more than it needs at any one time.
    """

    def __init__(self, step: Step, spec: Spec, shapes: list[list[int | None]]) -> None:
        self.calls: list[ModelCall] = []
        self.losses: list[tuple[Any, int | None, bool]] = []
        self.metrics: dict[int, int | None] = {}
        self.terms: dict[int, list[Reduction]] = {}
        self.draws = 0
        self._step, self._open = step, list[ModelCall]()
        self._kept: list[tuple[ModelCall, tf.Tensor, int]] = []
        sizes = {size for size in itertools.chain(*shapes) if size} | _sizes_in(step.graph)
        self._rows = next(n for n in _primes(211) if all(size % n for size in sizes))

        with self._traced(self._note_term), self._watched() as graph:
            step.call(batches.placeholders(batches.with_shapes(spec, shapes, self._rows)))
        for call, tensor, consumers in self._kept:
            if any("gradient_tape" not in op.name for op in tensor.consumers()[consumers:]):
                call.obstacle = "the step uses a tensor that it keeps in an attribute"
        outputs = [x for op in graph.get_operations() for x in op.outputs if self._leads(x)]
        self.bytes_per_example = sum(map(self._bytes, outputs))
        if self.terms and not step.needs_static_rows:
            self._classify_terms(batches.with_shapes(spec, shapes, None))

    @contextlib.contextmanager
    def _traced(self, on_term: Callable[[Any, tf.Tensor], None]) -> Iterator[None]:
        """Calls `on_term` for each `add_loss` term and metric scalar inside a model's call."""
        model = self._step.model

        def noting(owner: Any, method: Callable[..., Any], scalars_only: bool) -> Any:
            def note(*args: Any, **kwargs: Any) -> Any:
                tensors = batches.tensors_in((args, kwargs))
                if scalars_only:
                    self.metrics[id(owner)] = tensors[:2][-1].shape.rank if tensors else 0
                for tensor in tensors if replica.me().in_call else ():
                    if not scalars_only or tensor.shape.rank == 0:
                        on_term(owner, tensor)
                return method(*args, **kwargs)

            return do_not_convert(note)

        with self._step.dry_run(), contextlib.ExitStack() as stack:
            stack.enter_context(model_calls.calls_wrapped(model, replica.marking_call))
            for layer in keras_compat.layers(model):
                stack.enter_context(patched(layer, add_loss=noting(layer, layer.add_loss, False)))
            for metric in keras_compat.metrics(model):
                update = noting(metric, metric.update_state, True)
                stack.enter_context(patched(metric, update_state=update))
            yield

    @contextlib.contextmanager
    def _watched(self) -> Iterator[tf.Graph]:
        def watch_loss(loss: Loss, run: Any, y_pred: Any, sample_weight: Any) -> Any:
            value, values = run()
            rank = y_pred.shape.rank if isinstance(y_pred, tf.Tensor) else None
            self.losses.append((loss, rank, isinstance(values, tf.Tensor) and self._leads(values)))
            return value

        def watch_op(kind: str, inputs: Any, outputs: Any) -> None:
            is_draw = is_random(kind) and not kind.startswith("Stateless")
            self.draws += is_draw
            for call in self._open:
                call.draws += is_draw
                if kind == "IdentityN" and any(map(_is_variable_read, inputs)):
                    call.has_own_weight_gradients = True

        with (
            model_calls.calls_wrapped(self._step.model, self._watch_call),
            compiled_losses.losses_wrapped(self._step.model, watch_loss),
            tracing.watching_ops(watch_op),
        ):
            yield graphs.current_graph()

    def _watch_call(self, model: Model, run: Any, args: Any, kwargs: Any) -> Any:
        tensors, graph = batches.tensors_in((args, kwargs)), graphs.current_graph()
        by_rows = tuple(map(self._leads, tensors))
        outer = self._open[-1] if self._open else None
        call = ModelCall(model, call_key(model, (args, kwargs)), by_rows, outer)
        self.calls.append(call)
        first, given = len(graph.get_operations()), _kept_tensors(model)
        self._open.append(call)
        outputs = run(*args, **kwargs)
        self._open.pop()

        results = batches.tensors_in(outputs)
        counts = {x.shape[0] for x in (*results, *itertools.compress(tensors, by_rows)) if x.shape}
        others = [x for x, leads in zip(tensors, by_rows, strict=True) if not leads]
        call.mixes_rows = any(self._has_batch_axis(x.shape[1:]) for x in results)
        if not any(by_rows) or not all(x.shape.is_fully_defined() for x in others):
            call.obstacle = "its arguments are not known to lead with the batch axis"
        elif any(self._has_batch_axis(x.shape[1:]) for x in tensors) or call.mixes_rows:
            call.obstacle = "it pairs examples with each other"
        elif len(counts) > 1 or not all(map(self._is_gatherable, results)):
            call.obstacle = "its outputs are not known to lead with the batch axis"
        elif any(len(x.consumers()) > count for x, count in given):
            call.obstacle = "it uses a tensor that the step keeps in an attribute"
        self._kept += [(call, x, count) for x, count in _kept_tensors(model)]
        call.output_bytes = sum(map(self._bytes, results))
        call.written = graphs.written_by(graph.get_operations()[first:], self._step.written)
        return outputs

    def _note_term(self, owner: Any, term: tf.Tensor) -> None:
        self.terms.setdefault(id(owner), []).append(Reduction.NEITHER)

    def _classify_terms(self, spec: Spec) -> None:
        wholes: set[Any] = set()  # Ops after which every replica has the same value.
        partials: set[Any] = set()

        def mark(nest: Nest, is_whole: bool) -> Any:
            def marked(part: AnyTensor) -> Any:
                values = tf.identity(batches.values_of(part))
                (wholes if is_whole else partials).add(values.op)
                mask = keras_compat.mask_of(part)
                return keras_compat.with_mask(batches.with_values(part, values), mask)

            return batches.map_parts(marked, nest)

        def is_partial(tensor: tf.Tensor) -> bool:
            waiting, seen = [tensor.op], set(wholes)
            while waiting:
                if (op := waiting.pop()) not in seen:
                    seen.add(op)
                    waiting += [each.op for each in op.inputs]
                    is_input = op.type == "Placeholder" and op.outputs[0].shape[:1] == [None]
                    if is_input or op in partials:
                        return True
            return False

        def classify(owner: Any, term: tf.Tensor) -> None:
            self.terms.setdefault(id(owner), []).append(terms.reduction_of(term, is_partial))

        self.terms = {}
        with self._traced(classify), patched(replica.me(), on_gather=mark):
            self._step.call(batches.placeholders(spec))

    def _leads(self, x: Any) -> bool:
        return bool(x.shape.rank) and self._has_batch_axis(x.shape[:1])

    def _has_batch_axis(self, shape: tf.TensorShape) -> bool:
        return bool(shape.rank) and any(size and size % self._rows == 0 for size in shape)

    def _is_gatherable(self, x: Any) -> bool:
        """A width that depends on the data would depend on the replica."""
        return self._leads(x) and (isinstance(x, tf.RaggedTensor) or x.shape.is_fully_defined())

    def _bytes(self, x: Any) -> float:
        if not x.shape.is_fully_defined() or x.dtype in (tf.string, tf.variant, tf.resource):
            return 0
        return x.shape.num_elements() * x.dtype.size / self._rows


def is_random(op_type: str) -> bool:
    draws = any(word in op_type for word in ("Random", "TruncatedNormal", "Multinomial", "Shuffle"))
    return draws and not any(word in op_type for word in ("GetKeyCounter", "GetAlg", "Dataset"))


def _is_variable_read(tensor: Any) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.op.type == "ReadVariableOp"


def _kept_tensors(model: Model) -> list[tuple[tf.Tensor, int]]:
    """Tensors of this trace in the layers' attributes, each with its number of uses so far."""
    values = [
        value
        for layer in keras_compat.layers(model)
        for value in keras_compat.own_attributes(layer)
    ]
    return [
        (x, len(x.consumers()))
        for x in values
        if tf.is_symbolic_tensor(x) and x.graph is graphs.current_graph()
    ]


def _sizes_in(graph: tf.Graph) -> set[int]:
    shapes = (x.shape for op in graph.get_operations() for x in op.outputs if x.shape.rank)
    return {size for shape in shapes for size in shape if size}


def _primes(start: int) -> Iterator[int]:
    return (n for n in itertools.count(start) if all(n % d for d in range(2, n)))
