"""Reads tables, text and ELWC files into lists of documents, and gives padded batches of them.

Importing this package does not import TensorFlow.
"""

from strategy_utils.ranking.data.lists import Lists
from strategy_utils.ranking.data.loading import read_lists
from strategy_utils.ranking.schema import Schema

__all__ = ["Lists", "Schema", "read_lists"]
