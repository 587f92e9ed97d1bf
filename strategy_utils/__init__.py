"""Runs one Keras training script under every tf.distribute strategy.

Names are loaded on first use, so importing the package does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from strategy_utils.errors import (
    CheckpointError,
    ClusterError,
    InputError,
    Preempted,
    StrategyUtilsError,
    UsageError,
)
from strategy_utils.startup.names import MIRRORED_STRATEGY, MWMS_STRATEGY, PS_STRATEGY, TPU_STRATEGY
from strategy_utils.version import __version__ as __version__

if TYPE_CHECKING:
    from strategy_utils.api.functions import evaluate, fit, predict, restore
    from strategy_utils.api.own_loops import function
    from strategy_utils.api.streaming import predict_batches
    from strategy_utils.embedding.layer import ShardedEmbedding
    from strategy_utils.flags import define_flags, get_strategy_from_flags
    from strategy_utils.launcher.function import launch
    from strategy_utils.outputs import get_output_filepath, is_chief, output_path
    from strategy_utils.runtime.replica import all_gather, own_rows
    from strategy_utils.strategies import NullContextManager, get_strategy, strategy_scope
    from strategy_utils.tf_ranking import patch_tensorflow_ranking
    from strategy_utils.training.declarations import per_example, per_replica

_MODULES = {
    "api.functions": ["evaluate", "fit", "predict", "restore"],
    "api.own_loops": ["function"],
    "api.streaming": ["predict_batches"],
    "embedding.layer": ["ShardedEmbedding"],
    "flags": ["define_flags", "get_strategy_from_flags"],
    "launcher.function": ["launch"],
    "outputs": ["get_output_filepath", "is_chief", "output_path"],
    "strategies": ["NullContextManager", "get_strategy", "strategy_scope"],
    "tf_ranking": ["patch_tensorflow_ranking"],
    "training.declarations": ["per_example", "per_replica"],
    "runtime.replica": ["all_gather", "own_rows"],
}

__all__ = [
    "MIRRORED_STRATEGY",
    "MWMS_STRATEGY",
    "PS_STRATEGY",
    "TPU_STRATEGY",
    "CheckpointError",
    "ClusterError",
    "InputError",
    "NullContextManager",
    "Preempted",
    "ShardedEmbedding",
    "StrategyUtilsError",
    "UsageError",
    "all_gather",
    "define_flags",
    "evaluate",
    "fit",
    "function",
    "get_output_filepath",
    "get_strategy",
    "get_strategy_from_flags",
    "is_chief",
    "launch",
    "output_path",
    "own_rows",
    "patch_tensorflow_ranking",
    "per_example",
    "per_replica",
    "predict",
    "predict_batches",
    "restore",
    "strategy_scope",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
