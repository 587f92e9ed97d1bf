"""Ranking data: tables, text and ELWC files in, padded batches of lists out.

Importing this package does not import TensorFlow.
"""

from strategy_utils.ranking.data.lists import Lists
from strategy_utils.ranking.data.loading import read_lists
from strategy_utils.ranking.schema import Schema

__all__ = ["Lists", "Schema", "read_lists"]
