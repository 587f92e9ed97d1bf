"""Reads Parquet files and DataFrames as chunks of typed cells."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
import polars as pl

from strategy_utils.errors import InputError, UsageError
from strategy_utils.ranking.formats.input_files import DataFrame, InputFile
from strategy_utils.ranking.formats.tabular import Chunk, InputTable

PARQUET_MAGIC = b"PAR1"
FRAME_NAME = "The DataFrame"
CHUNK_CELLS = 1 << 20
_ROWS_TO_DECODE = 1 << 18


@contextlib.contextmanager
def open_parquet(file: InputFile) -> Iterator[InputTable]:
    """Opens a Parquet file. A remote or gzipped one is copied first, as it is read from its end."""
    with contextlib.ExitStack() as stack:
        path = file.path
        if file.gzipped or not os.path.isfile(path):
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(file.stream, copy)
            copy.flush()
            path = copy.name
        try:
            scan = pl.scan_parquet(os.path.abspath(path), glob=False, hive_partitioning=False)
            starts = range(0, scan.select(pl.len()).collect().item(), _ROWS_TO_DECODE)
            frames = (scan.slice(start, _ROWS_TO_DECODE).collect() for start in starts)
            yield InputTable(file.path, scan.collect_schema().names(), _chunks(frames, first=1))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{file.path} cannot be read as Parquet: {cause}") from None


def read_frame(frame: DataFrame) -> InputTable:
    """Opens a DataFrame of polars or pandas. Rows count from 0; pandas's index is no column."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, pl.DataFrame):
        return InputTable(FRAME_NAME, frame.columns, _chunks(iter([frame]), first=0))
    if not hasattr(frame, "iloc") or frame.ndim != 2:
        raise UsageError(
            f"The input is a {type(frame).__name__}. Give a pattern, or a DataFrame of polars or "
            "pandas."
        )
    columns = {str(n): _from_pandas(frame.iloc[:, n]) for n in range(frame.shape[1])}
    header = list(map(str, frame.columns))
    return InputTable(FRAME_NAME, header, _chunks(iter([pl.DataFrame(columns)]), first=0))


def _from_pandas(column: DataFrame) -> pl.Series:
    """Converts one column from pandas, because polars's own conversion needs pyarrow."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    values = column.astype(object).where(column.notna(), None).tolist()
    return pl.Series([v.tolist() if hasattr(v, "tolist") else v for v in values], strict=False)


def _chunks(frames: Iterator[pl.DataFrame], first: int) -> Iterator[Chunk]:
    for frame in frames:
        nested = (column for column in frame if isinstance(column.dtype, (pl.List, pl.Array)))
        cells = frame.width + sum(len(c.head(64).explode()) for c in nested) // 64
        for part in frame.iter_slices(max(CHUNK_CELLS // cells, 1)):
            yield Chunk(part, first + np.arange(part.height))
            first += part.height
