"""Keeps every variable that a step uses equal to the chief's, whatever object holds it."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Layer, Model, Variable
from strategy_utils._patches.virtual_variable import VirtualVariable
from strategy_utils.errors import ClusterError
from strategy_utils.logs import log
from strategy_utils.runtime import replicated
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.step import Step

_ROUNDING = 1e-3  # Relative to a variable's norm. A GPU adds repeated ids' rows in any order.


class _StepVariables(NamedTuple):
    """The variables of one traced step, by how it uses them.

    Attributes:
        outside: The variables that neither the model nor its optimizers hold.
        controls: The variables that steer the step: read-only, and either scalars or outside.
        read_only: The ids of all variables that the step only reads.
    """

    outside: list[Variable]
    controls: list[Variable]
    read_only: set[int]


_used: "weakref.WeakKeyDictionary[Model, dict[str, _StepVariables]]" = weakref.WeakKeyDictionary()


class FollowedState:
    """The variables of a step that is built, which are compared before each of its calls."""

    def __init__(self, job: Job, step: Step) -> None:
        self._job, self._model = job, step.model
        used = keras_compat.distinct(step.variables + _variables(job, step.model))
        shards = {id(shard) for variable in used for shard in _shards(variable)}
        self._variables = [v for v in used if _is_replicated(v) and id(v) not in shards]
        self._has_announced = False

    @functools.cached_property
    def digest(self) -> Callable[[], int]:
        """Returns a function that hashes this task's values."""
        return replicated.digest_of(self._variables)

    def take_chiefs(self, topic: str) -> None:
        """Copies the variables that differ, and logs that the first time. Every task calls it."""
        copied = _copy_differing(self._job, self._model, self._variables, topic)
        if copied and not self._has_announced:
            self._has_announced = True
            _announce(self._job, copied)


def outside_variables(step: Step, variables: list[Variable]) -> list[Variable]:
    """Returns those of `variables` that are not the model's, its optimizers' or its metrics'."""
    held = _held_variables(step.model) + keras_compat.metric_variables(step.model)
    shards = [shard for variable in (*held, *step.variables) for shard in _shards(variable)]
    covered = set(map(id, held + shards))
    return [variable for variable in variables if id(variable) not in covered]


def follow_variables(job: Job, step: Step) -> None:
    """Registers a traced step's variables, so that they are kept equal to the chief's too."""
    changing = set(map(id, step.written + keras_compat.trainable_variables(step.model)))
    read_only = [variable for variable in step.variables if id(variable) not in changing]
    scalars = [v for v in keras_compat.model_variables(step.model) if v.shape.rank == 0]
    outside = outside_variables(step, step.variables)
    steering = set(map(id, scalars + outside))
    controls = [variable for variable in read_only if id(variable) in steering]
    used = _StepVariables(outside, controls, set(map(id, read_only)))
    _used.setdefault(step.model, {})[step.method] = used
    if any(job.communicator.all_gather_object("tracing", bool(outside))):
        _announce(job, _copy_differing(job, step.model, outside, "tracing"))


def has_controls(model: Model, method: str) -> bool:
    """Tells whether a step of several tasks reads a variable that a callback may steer it by."""
    used = _used.get(model, {}).get(method)
    return bool(used and used.controls)


def take_chiefs_controls(job: Job, model: Model, method: str) -> None:
    """Copies the variables that steer a step from the chief, after the batch hooks."""
    _copy_differing(job, model, _used[model][method].controls, "a batch's callbacks")


def take_chiefs_state(job: Job, model: Model, topic: str) -> None:
    """Copies the chief's variables to tasks that differ. `topic` says where the tasks are."""
    _announce(job, _copy_differing(job, model, _variables(job, model), topic))


def check_after_steps(job: Job, model: Model) -> None:
    """Copies the chief's variables, and raises if the weights had drifted beyond rounding."""
    distances = _copy_differing(job, model, _variables(job, model), "the end of an epoch's steps")
    changed = [(variable, gaps) for variable, gaps in distances if max(gaps) > _ROUNDING]
    deciding = set(map(id, keras_compat.trainable_variables(model))) if changed else set()
    if used := _used.get(model, {}).get("train_step"):
        deciding |= used.read_only.difference(map(id, used.controls))
    for variable, gaps in changed:
        if id(variable) in deciding:
            other, chief = job.context.name(gaps.index(max(gaps))), job.context.name(0)
            raise ClusterError(
                f"The weights of {other} have drifted from those of {chief} within an epoch "
                f"({_name(variable)}), so its steps did not train one model. A callback that "
                "changes weights or the learning rate between batches must run on every task."
            )
    _announce(job, changed)


def _copy_differing(
    job: Job, model: Model, variables: list[Variable], topic: str
) -> list[tuple[Variable, list[float]]]:
    """Copies the chief's value of each variable that differs, and returns each task's distance."""
    if job.context.size == 1:
        return []
    communicator, variables = job.communicator, list(filter(_is_replicated, variables))
    checksums = list(map(replicated.checksum, variables))
    if len(set(communicator.all_gather_object(topic, hash(tuple(checksums))))) == 1:
        return []
    layouts = {
        f"variable {number} of the model and its step": f"{v.dtype.name}{v.shape}"
        for number, v in enumerate(variables)
    }
    communicator.require_same(topic, layouts)
    by_variable = zip(*communicator.all_gather_object(topic, checksums), strict=True)
    differing = [v for v, sums in zip(variables, by_variable, strict=True) if len(set(sums)) > 1]
    gaps = [replicated.take_chiefs_value(communicator, topic, v) for v in differing]
    if not job.context.is_chief:
        refresh_constants(model, differing)
    distances = map(list, zip(*communicator.all_gather_object(topic, gaps), strict=True))
    return list(zip(differing, distances, strict=True))


def _variables(job: Job, model: Model) -> list[Variable]:
    if job.context.size == 1:
        return []
    outside = [variable for used in _used.get(model, {}).values() for variable in used.outside]
    return keras_compat.distinct(_held_variables(model) + outside)


def _held_variables(model: Model) -> list[Variable]:
    optimizers = optimizer_compat.in_use(model)
    slots = [v for optimizer in optimizers for v in optimizer_compat.variables_of(optimizer)]
    return keras_compat.model_variables(model) + slots


def _shards(variable: Variable) -> list[Variable]:
    """Returns the shards that hold a variable's values, or nothing for a plain variable."""
    if isinstance(variable, VirtualVariable):
        return variable.held_shards()
    return [part for part in distribute.partitions_of(variable) if part is not variable]


def _is_replicated(variable: Variable) -> bool:
    """Tells whether all tasks hold one value. Sharded tables and per-replica sums differ."""
    if isinstance(variable, VirtualVariable):
        return False
    if not distribute.is_summed_on_read(variable):
        return True
    return distribute.aggregation(variable) != tf.VariableAggregation.SUM


def adapted_layers(model: Model) -> list[Layer]:
    """Returns the layers that compute with constants which they make from their weights."""
    kind = keras_compat.keras_of(model).layers.Normalization
    return [layer for layer in keras_compat.layers(model) if isinstance(layer, kind)]


def refresh_constants(model: Model, changed: list[Variable]) -> None:
    """Has each of `adapted_layers` that holds a changed variable make its constants again."""
    identities = set(map(id, changed))
    for layer in adapted_layers(model):
        if identities.intersection(map(id, keras_compat.distinct(layer.weights))):
            layer.finalize_state()


def _announce(job: Job, copied: list[tuple[Variable, list[float]]]) -> None:
    if copied and job.context.is_chief:
        names = [_name(variable) for variable, _ in copied]
        shown = ", ".join(names[:3])
        if len(names) > 3:
            shown += f" and {len(names) - 3} more"
        log.info("The tasks differed in %s. All now have the chief's values.", shown)


def _name(variable: Variable) -> str:
    return variable.name.partition(":")[0]
