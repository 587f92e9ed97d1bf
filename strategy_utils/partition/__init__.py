"""The partitioner: from a graph that was traced for one device to each replica's part of it.

`Partitioned` plans a graph once, and then builds any replica's part. It knows nothing of Keras,
models or tasks, and reaches the other replicas through `Collectives`. To read the folder, begin
with `placements.py`, `rules/` and `planner.py`. Other folders import only the names below.
"""

from strategy_utils.partition.collectives import (
    Collectives,
    all_reduce,
    in_own_slot,
    numbers_as_strings,
    strings_as_numbers,
)
from strategy_utils.partition.comparison import DIFFERENCE, difference
from strategy_utils.partition.effects import STATEFUL_DRAWS
from strategy_utils.partition.memory import UnknownMemory
from strategy_utils.partition.partitioned import Partitioned
from strategy_utils.partition.replay import compiles_with_xla
from strategy_utils.partition.row_range import RowRange, first_row
from strategy_utils.partition.row_wise import keeps_rows_apart
from strategy_utils.partition.rules import (
    STATELESS_DRAWS,
    moments,
    on_each_replica,
    on_local_rows,
    whole,
    whole_slices,
)

__all__ = [
    "DIFFERENCE",
    "STATEFUL_DRAWS",
    "STATELESS_DRAWS",
    "Collectives",
    "Partitioned",
    "RowRange",
    "UnknownMemory",
    "all_reduce",
    "compiles_with_xla",
    "difference",
    "first_row",
    "in_own_slot",
    "keeps_rows_apart",
    "moments",
    "numbers_as_strings",
    "on_each_replica",
    "on_local_rows",
    "strings_as_numbers",
    "whole",
    "whole_slices",
]
