"""Reads files of any supported format, or a DataFrame, into `Lists`."""

import itertools
import os
import time
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from strategy_utils.errors import InputError, UsageError
from strategy_utils.logs import log
from strategy_utils.ranking.data.collector import Collector
from strategy_utils.ranking.data.lists import Lists
from strategy_utils.ranking.formats import delimited, frames, input_files
from strategy_utils.ranking.formats.blocks import DocumentBlock, checked_labels
from strategy_utils.ranking.formats.column_layout import ColumnLayout
from strategy_utils.ranking.formats.input_files import Input
from strategy_utils.ranking.formats.letor import read_letor
from strategy_utils.ranking.formats.lines import read_lines
from strategy_utils.ranking.formats.partitions import with_partitions
from strategy_utils.ranking.formats.side_files import read_positions, read_weights
from strategy_utils.ranking.formats.tabular import read_table
from strategy_utils.ranking.limits import LABEL_BOUND, MAX_FEATURES
from strategy_utils.ranking.schema import Schema

PROGRESS_SECONDS = 5.0


def read_lists(
    patterns: Input,
    *,
    schema: Schema | None = None,
    num_features: int | None = None,
    label_feature: str = "utility",
    feature_prefix: str = "custom_features_",
    require_labels: bool = True,
    allow_counts: bool = False,
    side_files: Collection[str] = (".weight", ".position"),
    **roles: Any,
) -> Lists:
    """Reads CSV, TSV, Parquet, LETOR or LightGBM text, or ELWC TFRecords, recognised by content.

    No TensorFlow operation runs, so this may come before a strategy is made.

    Args:
      patterns: Globs or folders, separated by commas, or a DataFrame. Files may be gzipped.
      schema: The columns to read into: those of a model's training data. It overrides the next
        three arguments and `roles`. Without it, the columns are inferred.
      num_features: Keeps features 1 to N (0 to N - 1 if there is a feature 0) and no others.
      label_feature: The name of the ELWC label.
      feature_prefix: ELWC's name for feature N is this followed by N.
      require_labels: If false, a missing label is 0, and a table's labels are not read.
      allow_counts: Whether labels may be too large for a gain, because they will be made binary.
      side_files: The suffixes of the files that are read if they lie beside a data file.
      **roles: `query_column`, `text_columns` and the other roles of a `Schema`, and `query_scope`.

    Raises:
      InputError: With the file, the line, row or record, and the cause.

    Example:
      >>> import polars as pl
      >>> frame = pl.DataFrame({"qid": [7, 8, 7], "label": [1, 0, 2], "price": [5.0, 3.0, 4.0]})
      >>> features, labels = read_lists(frame).batch([0, 1])
      >>> labels.tolist()
      [[1.0, 2.0], [0.0, -1.0]]
    """
    if num_features is not None and not 1 <= num_features <= MAX_FEATURES:
        raise UsageError(f"num_features is {num_features}. It must be 1 to {MAX_FEATURES:,}.")
    start = schema or Schema(
        count=num_features or 0,
        prefix=feature_prefix,
        label=label_feature,
        selected=num_features is not None,
        **roles,
    )
    if schema is None:
        start.check_roles()
    bound = np.inf if allow_counts else LABEL_BOUND
    columns = ColumnLayout(
        start, fixed=schema is not None, labelled=require_labels, label_bound=bound
    )
    collector = Collector(columns)
    if input_files.is_pattern(patterns):
        name = os.fspath(patterns)
        _collect_files(input_files.find_files(name), collector, columns, side_files)
    else:
        name = frames.FRAME_NAME
        for block in read_table(frames.read_frame(patterns), columns):
            collector.add(block, _labels(block, columns))
    if not collector.documents:
        raise InputError(f"{name} has no documents. Is it empty, or only a header or comments?")
    columns.report(name)
    if schema is None and not (columns.has_values or start.strings):
        among = f" numbered up to num_features={num_features}" if num_features else ""
        raise InputError(f"{name} has no numeric features{among}, so nothing can be learned.")
    return collector.finish()


def _collect_files(
    paths: list[str], collector: Collector, columns: ColumnLayout, side_files: Collection[str]
) -> None:
    reported = time.monotonic()
    for number, path in enumerate(paths, 1):
        before = collector.documents
        collector.start_file(number)
        for block in _blocks(path, columns):
            collector.add(block, _labels(block, columns))
            if time.monotonic() - reported >= PROGRESS_SECONDS:
                reported = time.monotonic()
                place = f"{path} (file {number} of {len(paths)})"
                log.info("Reading %s: %s documents so far.", place, f"{collector.documents:,}")
        schema = columns.schema
        if ".weight" in side_files and (
            file := _find_side_file(path, ".weight", schema.weight_column)
        ):
            collector.add_weights(read_weights(file, collector.owners(before)))
        if ".position" in side_files and (
            file := _find_side_file(path, ".position", schema.position_column)
        ):
            collector.add_positions(read_positions(file, collector.documents - before))
        collector.end_file(path)
        if collector.documents == before and len(paths) > 1:
            log.warning("%s has no documents.", path)


def _find_side_file(path: str, suffix: str, column: str | None) -> str | None:
    """Returns the side file with this suffix, if any. Refuses it if `column` gives the same."""
    side_file = input_files.side_file(path, suffix)
    if side_file and column:
        raise InputError(
            f"Both {side_file} and the column {column!r} give {suffix[1:]}s. Keep one."
        )
    return side_file


def _blocks(path: str, columns: ColumnLayout) -> Iterator[DocumentBlock]:
    with input_files.open_input(path) as source:
        if source.is_tfrecord:
            from strategy_utils.ranking.formats.elwc import read_elwc  # It imports TensorFlow.

            yield from read_elwc(source, columns)
        elif source.head.startswith(frames.PARQUET_MAGIC):
            with frames.open_parquet(source) as table:
                yield from read_table(with_partitions(table, columns), columns)
        elif packing := source.packing:
            raise InputError(
                f"{path} is {packing}, which cannot be read. Give its table as CSV or Parquet, "
                "unpacked or gzipped."
            )
        elif first := next(rest := read_lines(source), None):
            lines = itertools.chain([first], rest)
            delimited.refuse_spaces(path, first[1], columns.schema)
            if delimited.is_table(path, first[1]):
                table = delimited.read_delimited(path, lines, columns.schema)
                yield from read_table(with_partitions(table, columns), columns)
            else:
                yield from read_letor(path, lines, columns)


def _labels(block: DocumentBlock, columns: ColumnLayout) -> np.ndarray:
    missing = np.isnan(block.labels)
    if columns.labelled and missing.any():
        cause = "the label is missing. Start the line with the document's relevance grade."
        if block.is_elwc:
            name = columns.schema.label
            cause = f"the label {name!r} is missing. If it has another name, set label_feature."
        raise block.error(np.argmax(missing), cause)
    return checked_labels(np.where(missing, 0, block.labels), block.where, columns.label_bound)
