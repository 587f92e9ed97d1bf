"""The chief's weights, random state and optimizer state are the job's."""

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model, Variable
from strategy_utils._patches.virtual_variable import VirtualVariable
from strategy_utils.errors import ClusterError
from strategy_utils.logs import log
from strategy_utils.runtime import replicated
from strategy_utils.runtime.jobs import Job

_ROUNDING = 1e-3  # Of a variable's norm. A GPU adds the rows of repeated ids in any order.


def take_chiefs_state(job: Job, model: Model, topic: str) -> None:
    """After code that one task may have run alone. `topic` says where the tasks are."""
    _announce(job, _copy_differing(job, model, topic))


def check_after_steps(job: Job, model: Model) -> None:
    """Steps keep the tasks equal but for rounding, unless a callback came between them."""
    distances = _copy_differing(job, model, "the end of an epoch's steps")
    changed = [(variable, each) for variable, each in distances if max(each) > _ROUNDING]
    trained = set(map(id, keras_compat.trainable_variables(model))) if changed else set()
    for variable, each in changed:
        if id(variable) in trained:
            other, chief = job.context.name(each.index(max(each))), job.context.name(0)
            raise ClusterError(
                f"The weights of {other} have drifted from those of {chief} within an epoch "
                f"({_name(variable)}), so its steps did not train one model. A callback that "
                "changes weights or the learning rate between batches must run on every task."
            )
    _announce(job, changed)


def _copy_differing(job: Job, model: Model, topic: str) -> list[tuple[Variable, list[float]]]:
    """Returns each variable that differed, and how far each task's was from the chief's."""
    if job.context.size == 1:
        return []
    communicator, variables = job.communicator, _replicated_variables(model)
    checksums = list(map(replicated.checksum, variables))
    if len(set(communicator.all_gather_object(topic, hash(tuple(checksums))))) == 1:
        return []
    layouts = {
        f"variable {number} of the model and its optimizer": f"{v.dtype.name}{list(v.shape)}"
        for number, v in enumerate(variables)
    }
    communicator.require_same(topic, layouts)
    everyones = zip(*communicator.all_gather_object(topic, checksums), strict=True)
    differing = [v for v, each in zip(variables, everyones, strict=True) if len(set(each)) > 1]
    own = [replicated.take_chiefs_value(communicator, topic, v) for v in differing]
    if not job.context.is_chief:
        _refresh_constants(model, differing)
    distances = map(list, zip(*communicator.all_gather_object(topic, own), strict=True))
    return list(zip(differing, distances, strict=True))


def _replicated_variables(model: Model) -> list[Variable]:
    """Shards and their slots, metrics, and sums that each replica keeps differ by design."""
    optimizers = optimizer_compat.in_use(model)
    slots = [v for optimizer in optimizers for v in optimizer_compat.variables_of(optimizer)]
    return [
        variable
        for variable in keras_compat.distinct([*keras_compat.model_variables(model), *slots])
        if not isinstance(variable, VirtualVariable) and not _is_partial_sum(variable)
    ]


def _is_partial_sum(variable: Variable) -> bool:
    if not distribute.is_summed_on_read(variable):
        return False
    return distribute.declared_aggregation(variable) == tf.VariableAggregation.SUM


def _refresh_constants(model: Model, changed: list[Variable]) -> None:
    """`Normalization` computes with constants that it makes from its weights when they load."""
    identities, kind = set(map(id, changed)), keras_compat.keras_of(model).layers.Normalization
    for layer in keras_compat.layers(model):
        weights = keras_compat.distinct(layer.weights) if isinstance(layer, kind) else []
        if identities.intersection(map(id, weights)):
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
