"""Provides the ranker's commands as the functions `train`, `evaluate` and `predict`.

Importing this package does not import TensorFlow.
"""

from strategy_utils.ranking.api import evaluate, predict, train

__all__ = ["evaluate", "predict", "train"]
