"""Finds the Keras objects in this process, for a custom step, which has no model to list them."""

import gc
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.keras import distinct, keras_package
from strategy_utils._compat.types import Layer, Model, Optimizer, Strategy, Variable
from strategy_utils._compat.versions import private

_KINDS = {"Layer": "layers", "Optimizer": "optimizers", "OptimizerV2": "optimizers"}
_KINDS |= {"BaseOptimizer": "optimizers", "BaseLossScaleOptimizer": "optimizers"}
_OWN_VARIABLES = (
    *("_trainable_variables", "_non_trainable_variables"),  # Keras 3's.
    *("_trainable_weights", "_non_trainable_weights"),
)


class LiveObjects(NamedTuple):
    """The process's Keras layers and optimizers, and one strategy's variables and generators."""

    layers: list[Layer]
    optimizers: list[Optimizer]
    variables: list[Variable]
    generators: list[tf.random.Generator]


def live_objects(strategy: Strategy) -> LiveObjects:
    """Returns the objects that exist now, in no fixed order. Some may be half built, or garbage."""
    everything = gc.get_objects()
    kinds = {cls: kind for cls in set(map(type, everything)) if (kind := _kind_of(cls))}
    live = LiveObjects([], [], [], [])
    for thing in everything:
        if kind := kinds.get(type(thing)):
            getattr(live, kind).append(thing)
    variables = [v for v in live.variables if vars(v).get("_distribute_strategy", ...) is strategy]
    generators = [g for g in live.generators if vars(g).get("_distribution_strategy") is strategy]
    return live._replace(variables=variables, generators=generators)


def _kind_of(cls: type) -> str | None:
    bases = cls.__mro__
    if tf.distribute.DistributedValues in bases and tf.Variable in bases:
        return "variables"
    if tf.random.Generator in bases:
        return "generators"
    names = [x.__name__ for x in bases if x.__name__ in (*_KINDS, "Metric") and keras_package(x)]
    return None if "Metric" in names else next(filter(None, map(_KINDS.get, names)), None)


def own_variables(layer: Layer) -> list[Variable]:
    """Returns the layer's TensorFlow variables, without those of the layers in it."""
    listed = (v for name in _OWN_VARIABLES for v in vars(layer).get(name, ()))
    return distinct(v for v in listed if hasattr(v, "assign"))


def holder_of(layers: list[Layer], optimizers: list[Optimizer], strategy: Strategy) -> Model:
    """Returns a model of the strategy that only holds the layers and optimizers, and is not run."""

    def keras_of(thing: Any) -> Any:
        return next(filter(None, map(keras_package, type(thing).__mro__)))

    keras = next(map(keras_of, [*layers, *optimizers]), tf.keras)
    holder = keras.Model(name="step")
    holder.parts = [layer for layer in layers if isinstance(layer, keras.layers.Layer)]
    name = "_distribute_strategy" if hasattr(keras, "ops") else "_distribution_strategy"
    private(holder, name)
    vars(holder).update({name: strategy, "optimizers": optimizers})
    return holder
