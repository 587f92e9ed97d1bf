"""Runs a function on each of this task's replicas, with its group for collectives."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Nest
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.data import batches
from strategy_utils.runtime.collectives import Group, InstanceKeys, MergingGroup, TPUGroup
from strategy_utils.runtime.tpu import is_tpu

# A ring leaves the link idle while it copies and adds, so hosts run several collectives at once.
_HOST_LANES = 4

_groups: weakref.WeakKeyDictionary[tf.distribute.Strategy, list[Group]]
_groups = weakref.WeakKeyDictionary()


def local_groups(strategy: tf.distribute.Strategy) -> list[Group]:
    """Returns the group of each of this task's replicas. All tasks make the first call at once."""
    if is_tpu(strategy):
        return [TPUGroup(0, distribute.replica_count(strategy))]
    if distribute.replica_count(strategy) == 1:
        return [Group(0, 1, device=strategy.extended.worker_devices[0], order=(0,))]
    if strategy not in _groups:
        places = range(len(distribute.local_replicas(strategy)))
        _groups[strategy] = groups = [_group_of(strategy, place) for place in places]
        with tf.init_scope():
            learn = tf.function(
                lambda: on_replicas(strategy, Group.learn_order)[0], autograph=False
            )
            order = tuple(learn.get_concrete_function()().numpy().tolist())
        for group in groups:
            group.order = order
    return _groups[strategy]


def _group_of(strategy: tf.distribute.Strategy, place: int) -> Group:
    mine, device = distribute.local_replicas(strategy), strategy.extended.worker_devices[place]
    are_hosts = len(mine) == 1 and "CPU" in device
    with tf.init_scope(), outside_scope(), tf.device(device):
        lanes = [tf.Variable(0.0, trainable=False) for _ in range(_HOST_LANES if are_hosts else 1)]
    return Group(
        mine[place],
        distribute.replica_count(strategy),
        *distribute.collective_group(strategy, place),
        device=device,
        are_hosts=are_hosts,
        lanes=itertools.cycle(lanes),
    )


def on_replicas(
    strategy: tf.distribute.Strategy, function: Callable[..., Any], parts: Sequence[Nest] = ()
) -> Sequence[Any]:
    """Returns `function(group)`, or `function(group, part)`, of each of this task's replicas."""
    groups, first_key = local_groups(strategy), InstanceKeys.unused
    first = distribute.local_replicas(strategy)[0]

    def run(*tensors: Any) -> Any:
        context = tf.distribute.get_replica_context()
        if is_tpu(strategy):
            place, group = 0, dataclasses.replace(groups[0], index=context.replica_id_in_sync_group)
        else:
            place = distribute.place_of(context) if len(groups) > 1 else 0
            group = dataclasses.replace(groups[place], keys=InstanceKeys(first_key))
            if tf.executing_eagerly():  # Raw ops would block.
                group = MergingGroup(**vars(group))
        if not parts:
            return function(group)
        return function(group, batches.from_components(parts[place], list(tensors)))

    columns = zip(*map(batches.components, parts), strict=True)
    arguments = [
        strategy.experimental_distribute_values_from_function(
            lambda context, column=column: column[context.replica_id_in_sync_group - first]
        )
        for column in columns
    ]
    options = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)
    results = strategy.run(do_not_convert(run), arguments, options=options)
    return strategy.experimental_local_results(results)
