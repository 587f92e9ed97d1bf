"""Lists the ops and constants of a step's trace, and compares them across tasks.

A trace shows what the configuration of a user's own code cannot. Tasks compare all of it, and a
checkpoint records the part that decides the weights.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute, graph_contents, graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.graph_slices import Site, Slice
from strategy_utils.data import hashes
from strategy_utils.errors import UsageError
from strategy_utils.runtime import replicated
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.step import Step

_CAUSES = {
    "vocabulary": "A set of strings has another order in each process: use sorted(words). And "
    "call adapt with the same data on every task, not with a shard or on the chief alone.",
    "constant": "Compute it from the same data and the same seed on every task, or make it a "
    "weight with trainable=False, which takes the chief's value.",
}
_PLUMBING = ("Const", "Identity", "Placeholder", "ReadVariableOp")
# Other attributes that are text hold names and messages.
_WORDS = ("padding", "equation", "mode", "method", "pattern", "rewrite", "separator", "data_format")
_NOT_A_SETTING = re.compile(r"_.*|seed2?|.*_key")


@dataclasses.dataclass
class Constant:
    """A "vocabulary" or a "constant", and the op that uses it, which is named after its layer."""

    kind: str
    place: str
    value: np.ndarray
    site: Site


@dataclasses.dataclass
class StepContents:
    """A step's ops and constants, in the order of its trace."""

    sites: list[Site]
    constants: list[Constant]


def contents_of(step: Step, with_reports: bool) -> StepContents:
    """Returns the ops and constants that decide the weights, and `with_reports` the logs too.

    It never holds what only prints or asserts, which one task may do alone, or a random op's seed.
    """
    part = Slice(step.graph, step.written, follows_shapes=with_reports)
    if with_reports:
        part.add(step.results, step.written)
    else:
        gradients = step.results[: len(step.results) - len(step.own_logs)]
        part.add(gradients, keras_compat.model_variables(step.model))
    sites = part.sites()
    return StepContents(sites, list(_constants(step, part, sites)))


def count_ops(sites: list[Site]) -> dict[str, int]:
    """Counts ops by their type and their settings, as in "LeakyRelu(alpha=0.2)"."""
    return Counter(_describe_op(site.op) for site in sites if site.op.type not in _PLUMBING)


def name_of(site: Site) -> str:
    """Returns an op's name, after those of the ops that call it."""
    return "/".join(op.name for op in (*site.callers, site.op))


def compare_traces(job: Job, step: Step) -> None:
    """Refuses tasks whose steps differ in an op or a constant."""
    contents = contents_of(step, with_reports=True)
    counts = count_ops(contents.sites)
    # Each task finds its own rows of a sharded table by their bounds.
    tables = keras_compat.model_variables(step.model)
    bounds = {bound for table in tables for bound in getattr(table, "bounds", ())}
    constants = [c for c in contents.constants if not _is_one_of(c.value, bounds)]
    settings = {f"the number of {op} ops in {step.method}": str(n) for op, n in counts.items()}
    settings[f"the number of constants in {step.method}"] = str(len(constants))
    settings["the metrics"] = " ".join(type(m).__name__ for m in keras_compat.metrics(step.model))
    job.communicator.require_same("tracing", settings)
    own_hashes = [replicated.hash_of(c.value) for c in constants]
    if len(set(job.communicator.all_gather_object("tracing", hash(tuple(own_hashes))))) > 1:
        by_constant = zip(*job.communicator.all_gather_object("tracing", own_hashes), strict=True)
        for constant, task_hashes in zip(constants, by_constant, strict=True):
            if len(set(task_hashes)) > 1:
                _require_close(job, step, constant, task_hashes[job.context.rank] == task_hashes[0])


def _require_close(job: Job, step: Step, constant: Constant, is_same: bool) -> None:
    """Refuses a constant that differs by more than another processor's rounding explains."""
    communicator, value = job.communicator, constant.value
    is_float = tf.as_dtype(value.dtype).is_floating
    floats = value.astype(np.float64) if is_float else np.zeros(0)
    chiefs = communicator.broadcast("tracing", floats)
    if is_float and floats.shape == chiefs.shape:
        scale = np.abs(chiefs[np.isfinite(chiefs)]).mean() if np.isfinite(chiefs).any() else 0
        is_same = bool(np.allclose(floats, chiefs, 1e-5, 1e-7 * min(scale, 1), equal_nan=True))
    shown = f" ({value!s:.60})" if constant.kind == "constant" and value.size <= 4 else ""
    verdicts = communicator.all_gather_object("tracing", [is_same, constant.place, shown])
    for rank, (agrees, _, other) in enumerate(verdicts):
        if not agrees:
            raise UsageError(
                f"The tasks differ in the {constant.kind} of {verdicts[0][1]!r}, among the "
                f"constants in {step.method}: that of {job.context.name(rank)}{other} is not that "
                f"of {job.context.name(0)}{verdicts[0][2]}, and it cannot be copied. "
                f"{_CAUSES[constant.kind]}"
            )


def _is_one_of(value: np.ndarray, integers: set[int]) -> bool:
    return value.dtype.kind == "i" and value.shape == () and int(value) in integers


def _describe_op(op: tf.Operation) -> str:
    if graphs.is_legacy_call(op):
        return "function"
    settings = []
    for name, attribute in sorted(op.node_def.attr.items()):
        kind = attribute.WhichOneof("value")
        if _NOT_A_SETTING.fullmatch(name):
            continue
        if kind in ("i", "b") or name in _WORDS:
            settings.append(f"{name}={getattr(attribute, kind)}")
        elif kind == "f":
            settings.append(f"{name}={attribute.f:.6g}")
        elif kind == "list" and (numbers := [*attribute.list.i, *attribute.list.f]):
            shown = numbers if len(numbers) < 9 else f"#{replicated.hash_of(np.array(numbers))}"
            settings.append(f"{name}={shown}")
    return f"{op.type}({', '.join(settings)})" if settings else op.type


def _constants(step: Step, part: Slice, sites: list[Site]) -> Iterator[Constant]:
    """Yields the constants, captured tensors and lookup tables that the ops use."""
    captured = {inner.op: outer for outer, inner in graph_contents.eager_captures(step.graph)}
    variables = {id(h) for variable in step.variables for h in distribute.handles_of(variable)}
    lookups = [site.op.node_def for site in sites if site.op.type == "LookupTableFindV2"]
    for site in sites:
        op, outer = site.op, captured.get(site.op)
        kind, values = "constant", []
        if op.type == "Const":
            values = [graph_contents.value_of(op.node_def)]
        elif outer is None:
            if not part.functions_of(op) and any(x.type == "func" for x in op.op_def.attr):
                nodes = graph_contents.nodes_called_by(op.graph, op.node_def)
                values = [graph_contents.value_of(node) for node in nodes]
                values = [x for x in values if x is not None and x.dtype != object]  # No messages.
        elif outer.dtype not in (tf.resource, tf.variant):
            values = [np.asarray(outer)]
        elif id(outer) not in variables and (rows := graph_contents.table_entries(outer, lookups)):
            kind, values = "vocabulary", [np.sort(hashes.of_rows(rows))]
        for value in values:
            if value is not None:
                yield Constant(kind, _user_of(site), value, site)


def _user_of(site: Site) -> str:
    op = site.op
    users = op.outputs[0].consumers() if op.type in ("Const", "Placeholder") else []
    return name_of(Site(users[0], site.callers) if users else site)
