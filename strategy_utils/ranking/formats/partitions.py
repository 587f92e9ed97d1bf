"""Reads columns from Hive's partition folders, as in `country=fr/part-0.parquet`."""

import re
import urllib.parse

import polars as pl

from strategy_utils.ranking.formats.column_layout import ColumnLayout
from strategy_utils.ranking.formats.tabular import Chunk, InputTable

_NULL = "__HIVE_DEFAULT_PARTITION__"


def with_partitions(table: InputTable, columns: ColumnLayout) -> InputTable:
    """Adds to `table` those of its path's columns that a role names, or that the model takes."""
    schema, header = columns.schema, set(map(columns.schema.key, table.header))
    wanted = {schema.key(name) for _, name in schema.roles}
    if columns.fixed:
        wanted |= {schema.key(name) for name, _ in schema.named}
    added = {}
    for pair in re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)/", table.name):
        name, value = map(urllib.parse.unquote, pair)
        if schema.key(name) in wanted - header:
            added[name] = pl.lit(None if value == _NULL else value, pl.String).alias(f"{name}=")
        elif schema.key(name) not in header and not columns.fixed:
            columns.warn_once(
                f"<partition {name}>",
                f"The partition column {name!r} is left out. To use it, give it a role, such as "
                f"--categorical_columns={name}.",
            )
    chunks = (Chunk(part.frame.with_columns(*added.values()), part.rows) for part in table.chunks)
    return InputTable(table.name, [*table.header, *added], chunks)
