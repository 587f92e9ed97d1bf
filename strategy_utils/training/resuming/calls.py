"""Describes a `fit` call for its checkpoints, from the description that tasks compare."""

import dataclasses
import re
import weakref

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.graph_slices import Site
from strategy_utils._compat.optimizers import is_built
from strategy_utils._compat.types import Layer, Model
from strategy_utils.checkpoint.ownership import Call
from strategy_utils.checkpoint.traced_step import Summary, TracedStep, summary_of
from strategy_utils.data.cursor import Cursor
from strategy_utils.runtime import micro_batch_size, variable_io
from strategy_utils.training.consistency import settings, state, traces
from strategy_utils.training.options import FitOptions
from strategy_utils.training.resuming import format3
from strategy_utils.training.step import Step

# Keras or this package traces these otherwise on another device, or on several.
_VARYING_LAYERS = re.compile(r".*Normalization|LSTM|GRU|Bidirectional|.*Attention|ShardedEmbedding")
# How many of these a step has depends on which sizes are known when it is traced.
_VARYING_OPS = re.compile(
    r"Add.*|Sub|Mul|Neg|RealDiv|DivNoNan|Identity.*|Const|Cast|Squeeze|(Un)?[pP]ack|.*Gradient|"
    r"Placeholder.*|.*PartitionedCall|EnsureShape"
)


@dataclasses.dataclass
class _CallHistory:
    """A model's calls in this process: the last that has ended, and one that has not."""

    ended: Call | None = None
    begun: Call | None = None
    folder: str | None = None
    is_ahead: bool = False


_pasts: "weakref.WeakKeyDictionary[Model, _CallHistory]" = weakref.WeakKeyDictionary()
_traces: "weakref.WeakKeyDictionary[Step, TracedStep]" = weakref.WeakKeyDictionary()


def call_of(step: Step, cursor: Cursor, options: FitOptions) -> Call:
    """Describes the call that begins now, with its step built."""
    model, past = step.model, _pasts.setdefault(step.model, _CallHistory())
    described = settings.settings_of(model, "fit", is_traced=bool(step.variables))
    described["class_weight"] = str(sorted(options.comparable()["class_weight"].items()))
    values, built = _variables(step), filter(is_built, settings.optimizers_of(model))
    call = Call(
        initial_epoch=int(options.initial_epoch),
        settings={name: value for name, value in described.items() if name not in values},
        variables={name: [value] for name, value in values.items()},
        replicas=distribute.replica_count(step.strategy),
        data=cursor.source.fingerprint(),
        step=_traced_step(step, cursor) if step.variables else None,
        earlier_fits=past.ended.earlier_fits + 1 if past.ended else 0,
        before=past.ended and dataclasses.replace(past.ended, before=None),
        is_under_way=any(np.asarray(x.iterations) for x in built),
        is_ahead=past.is_ahead,
        as_format_3={name: [value] for name, value in format3.settings_of(model)},
    )
    first = past.begun or past.ended
    if first and call.is_under_way and first.initial_epoch == call.initial_epoch:
        # The call is made again, as by a notebook's cell, and finds what callbacks have changed.
        again = {k: [*first.variables.get(k, [])[:1], *v] for k, v in call.variables.items()}
        older = {k: [*first.as_format_3.get(k, [])[:1], *v] for k, v in call.as_format_3.items()}
        call = dataclasses.replace(call, variables=again, as_format_3=older)
    past.begun = _without_rows(call)
    return call


def note_end(model: Model, folder: str, is_ahead: bool) -> None:
    """Notes that a `fit` has ended, so that the model holds the state that is in `folder`."""
    _pasts[model] = _CallHistory(_pasts.get(model, _CallHistory()).begun, None, folder, is_ahead)


def has_ended_in(model: Model, folder: str) -> bool:
    """Tells whether the model's last `fit` that ended in this process had that folder."""
    return model in _pasts and _pasts[model].folder == folder


def with_present_values(call: Call, step: Step) -> Call:
    """Adds the variables' current values, which a model saved now has when it resumes."""
    now = _variables(step)
    variables = {name: [*old, now.get(name, old[0])] for name, old in call.variables.items()}
    return dataclasses.replace(call, variables=variables)


def _without_rows(call: Call) -> Call:
    """Returns the call without the hash of each row, which would stay in memory."""
    data = call.data and call.data.from_state(call.data.get_state())
    return dataclasses.replace(call, data=data)


def _variables(step: Step) -> dict[str, str]:
    """Returns the learning rates, and the numbers outside the model that the step only reads."""
    values = settings.learning_rates(step.model)
    written = set(map(id, step.written))
    for number, variable in enumerate(state.outside_variables(step, step.variables)):
        if variable.shape.rank == 0 and variable.dtype.is_floating and id(variable) not in written:
            value = float(variable_io.value_of(variable))
            values[f"value of variable {number} outside the model"] = f"{value:.6g}"
    return values


def _traced_step(step: Step, cursor: Cursor) -> TracedStep:
    if step not in _traces:
        _traces[step] = _summarise_step(step)
    rows, replicas = cursor.batch_size() or 1, distribute.replica_count(step.strategy)
    sizes = (
        [rows * replicas, rows] if cursor.source.per_replica else [rows, max(rows // replicas, 1)]
    )
    return dataclasses.replace(_traces[step], batch_sizes=sizes)


def _summarise_step(step: Step) -> TracedStep:
    model, contents = step.model, traces.contents_of(step, with_reports=False)
    layers = keras_compat.layers(model)
    varying = _scopes([x for x in layers if _VARYING_LAYERS.fullmatch(type(x).__name__)])
    adapted = _scopes(state.adapted_layers(model))  # Their constants are weights, and are restored.
    constants = [x for x in contents.constants if not adapted.search(x.place)]
    summaries = [summary_of(x.value, tf.as_dtype(x.value.dtype).is_floating) for x in constants]
    backward = _backward_ops(step.graph)
    floats: list[Summary] = [
        summary
        for constant, summary in zip(constants, summaries, strict=True)
        if not isinstance(summary, str) and summary not in (0, 1)  # Also what fills a known shape.
        if not varying.search(constant.place) and _is_forward(constant.site, backward)
    ]
    functions = [
        site
        for site in contents.sites
        if all(x.dtype.is_floating for x in (*site.op.inputs, *site.op.outputs))
        if not _VARYING_OPS.fullmatch(site.op.type) and not varying.search(traces.name_of(site))
    ]
    has_gpus = bool(tf.config.list_logical_devices("GPU"))
    return TracedStep(
        versions=settings.versions_of(model),
        conditions=f"{step.spec} {type(step.strategy).__name__} {has_gpus} "
        f"{distribute.replica_count(step.strategy)} {bool(micro_batch_size.of(step.strategy))}",
        batch_sizes=[],
        ops=traces.count_ops(contents.sites),
        constants=summaries,
        functions=sorted(traces.count_ops(functions)),
        floats=floats,
        vocabularies=[summary_of(x.value, False) for x in constants if x.kind == "vocabulary"],
        places=[x.place for x in constants],
    )


def _scopes(layers: list[Layer]) -> re.Pattern[str]:
    """Returns a pattern that is found in the name of each op that one of the layers makes."""
    names = "|".join(re.escape(layer.name) for layer in layers) or "(?!)"
    return re.compile(rf"(^|/)({names})(_\d+)*/")


def _backward_ops(graph: tf.Graph) -> set[tf.Operation]:
    """Returns the ops of TensorFlow's gradient functions, and all that follow from them."""
    backward: set[tf.Operation] = set()
    for op in graph.get_operations():
        if "gradient_tape/" in op.name or any(x.op in backward for x in op.inputs):
            backward.add(op)
    return backward


def _is_forward(constant: Site, backward: set[tf.Operation]) -> bool:
    """Tells whether a constant is in the forward pass. Gradients' depend on the known shapes."""
    if constant.callers:
        return constant.callers[0] not in backward
    return constant.op not in backward and not backward.issuperset(
        constant.op.outputs[0].consumers()
    )
