"""Parses a table with a header and a document a row, giving each column its role by name."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.formats.blocks import DocumentBlock, QueryKey
from strategy_utils.ranking.formats.column_layout import ColumnLayout, natural_order
from strategy_utils.ranking.formats.list_cells import OPENING
from strategy_utils.ranking.schema import TAG_SEPARATORS, join_first

_WORDS = {"true": "1", "false": "0"} | dict.fromkeys(
    ("", "null", "none", "na", "n/a", "#n/a", "<na>", "\\n"), "nan"
)
_INDEX_OF_PANDAS = re.compile(r"Unnamed: [\d.]+|__index_level_\d+__")
_TOTALS = ("total", "totals", "grand total", "sum")
_MISSING_QUERIES = ["NULL", "\\N", "None", "NaN", "nan", "NA", "N/A", "#N/A", "<NA>"]
_LIST_WITHOUT_QUERY = 1000  # Rows, when they are only to be scored.


class Chunk(NamedTuple):
    """Holds consecutive rows, with the columns in the header's order, and each row's number."""

    frame: pl.DataFrame
    rows: np.ndarray


@dataclasses.dataclass(frozen=True)
class InputTable:
    name: str
    header: list[str]
    chunks: Iterator[Chunk]


def read_table(table: InputTable, columns: ColumnLayout) -> Iterator[DocumentBlock]:
    reader = _TableParser(table, columns)
    return map(reader.block, table.chunks)


class _TableParser:
    def __init__(self, table: InputTable, columns: ColumnLayout) -> None:
        columns.note_header(table.header)
        self._table, self._columns, self._schema = table, columns, columns.schema
        self._key = self._schema.key
        if not columns.fixed:
            self._schema.check_roles(self._key)
        self._places: dict[str, int] = {}
        for place, name in enumerate(table.header):
            if name.strip() and self._places.setdefault(self._key(name), place) != place:
                raise InputError(
                    f"{table.name}: the header has the column {name.strip()!r} twice. Rename one."
                )
        optional = {"ignore_columns", "position_column"}
        if not columns.labelled:
            optional.add("label_column")
        for role, name in self._schema.roles:
            if self._key(name) in self._places:
                columns.note_role(name)
            elif role not in optional:
                raise self._absent(name, f"--{role} names")
        for name, _ in self._schema.named:
            if columns.fixed and self._key(name) not in self._places:
                raise self._absent(name, "the training data has")
        taken = {self._key(name) for _, name in self._schema.roles}
        taken -= {self._key(name) for name, _ in self._schema.named if columns.fixed}
        others = [table.header[p].strip() for name, p in self._places.items() if name not in taken]
        for name in list(filter(_INDEX_OF_PANDAS.fullmatch, others)):
            columns.warn_once(name, f"{table.name}: {name!r} is pandas's index, and is left out.")
            others.remove(name)
        self._numeric = sorted(columns.admit_table(table.name, others), key=natural_order)

    def block(self, chunk: Chunk) -> DocumentBlock:
        schema, count = self._schema, chunk.frame.height

        def where(row: int) -> str:
            return f"{self._table.name}, row {chunk.rows[row]}"

        def cells(name: str) -> _Cells:
            place = self._places[self._key(name)]
            return _Cells(chunk.frame[:, place], self._table.header[place].strip(), where)

        def numbers(name: str | None) -> np.ndarray | None:
            return cells(name).required() if name and self._key(name) in self._places else None

        def strings(name: str) -> list[bytes]:
            if (column := cells(name)).holds_numbers:
                self._columns.typed_as_numbers.add(name)
            return (
                column.tags(schema.is_verbatim) if name in schema.tag_columns else column.strings()
            )

        self._warn_of_unnamed(chunk.frame)
        queries: list[QueryKey]
        if schema.query_column:
            queries = list(cells(schema.query_column).keys(self._columns.warn_once))
        else:
            queries = [(self._table.name, n) for n in (chunk.rows // _LIST_WITHOUT_QUERY).tolist()]
        labels = numbers(schema.label_column) if self._columns.labelled else None
        slots, values = [np.empty(0, np.int64)], [np.empty((count, 0))]
        for name in self._numeric:
            matrix = cells(name).features(is_known=self._columns.fixed)
            try:
                places = (
                    self._columns.slots_of_column(name, matrix.shape[1]) if matrix.size else None
                )
            except ValueError as cause:
                raise InputError(f"{where(0)}: {cause}") from None
            if places is not None:
                slots.append(places)
                values.append(matrix)
        row_slots = np.concatenate(slots)
        return DocumentBlock(
            where,
            queries,
            cells(schema.id_column).strings() if schema.id_column else [b""] * count,
            np.full(count, np.nan) if labels is None else labels,
            np.repeat(np.arange(count), len(row_slots)),
            np.tile(row_slots, count),
            np.concatenate(values, axis=1).reshape(-1),
            weights=numbers(schema.weight_column),
            shown=numbers(schema.position_column),
            strings={name: strings(name) for name in schema.strings},
        )

    def _warn_of_unnamed(self, frame: pl.DataFrame) -> None:
        for place, name in enumerate(self._table.header):
            if not name.strip() and (frame[:, place].cast(pl.String) != "").any():
                message = f"{self._table.name}: column {place + 1} has no name, and is left out."
                self._columns.warn_once(f"<column {place}>", message)

    def _absent(self, name: str, source: str) -> InputError:
        header = [name.strip() for name in self._table.header]
        nearest = difflib.get_close_matches(name, header, n=1)
        examples = join_first([repr(name[:40]) for name in header], 12)
        return InputError(
            f"{self._table.name} has no column {name!r}, which {source}. "
            + (f"Did you mean {nearest[0]!r}? " if nearest else "")
            + f"Its header has {examples}. Add or rename the column, or name another."
        )


class _Cells:
    """Converts one column of a chunk to text or numbers, with errors that name the row."""

    def __init__(self, cells: pl.Series, name: str, where: Callable[[int], str]) -> None:
        self._cells, self._name, self._where = cells, name, where

    def strings(self) -> list[bytes]:
        """Returns the cells as text.

        A list's items are joined by spaces; a missing one is empty.
        """
        return self._text().cast(pl.Binary).to_list()

    def tags(self, is_verbatim: bool) -> list[bytes]:
        """Returns the cells as text, with bars between a list's items and no separator in one."""
        cells = self._cells
        if isinstance(cells.dtype, (pl.List, pl.Array)) and not cells.dtype.inner.is_nested():
            whole = pl.element().str.replace_all(TAG_SEPARATORS, " ")
            cells = cells.cast(pl.List(pl.String)).list.eval(whole).list.join("|")
            if not is_verbatim:  # A first tag such as "[new]" must not open a list.
                cells = cells.str.replace(OPENING, "|$0")
        return _Cells(cells, self._name, self._where).strings()

    @property
    def holds_numbers(self) -> bool:
        """Returns whether the column's type is numeric, and it is not all missing."""
        return self._cells.dtype.is_numeric() and (self._text() != "").any()

    def keys(self, warn_once: Callable[[str, str], None]) -> list[bytes]:
        """Returns the cells as query ids, and refuses an empty one."""
        text = self._text()
        if (text == "").any():
            raise self._error((text == "").arg_max(), "the cell is empty. Each row needs a query.")
        if (unsure := text.is_in(_MISSING_QUERIES)).any():
            row = unsure.arg_max() or 0
            message = f"the rows with the query {text[row]!r} form one list. If that means none,"
            warn_once("<no query>", f"{self._where(row)}: {message} remove them.")
        if text[-1].lower() in _TOTALS and (text == text[-1]).sum() == 1:
            where, name = self._where(len(text) - 1), text[-1]
            log.warning(
                "%s is read as the query %r. If it is a row of sums, remove it.", where, name
            )
        return text.cast(pl.Binary).to_list()

    def required(self) -> np.ndarray:
        """Returns the cells as numbers, and refuses a missing one."""
        values = self._numbers(self._cells, "Every row needs a number here.")
        if (missing := np.isnan(values)).any():
            raise self._error(missing.argmax(), "the value is missing. Every row needs one here.")
        return values

    def features(self, is_known: bool) -> np.ndarray:
        """Returns the cells as [rows, width], NaN where missing. Lists all missing have width 0."""
        advice = (
            "The training data has numbers in this column."
            if is_known
            else f"Unless that is a mistake, add --categorical_columns={self._name} for ids and "
            f"categories, --text_columns={self._name} for words, "
            f"--tag_columns={self._name} for several tags, or --ignore_columns={self._name}."
        )
        cells = self._cells
        if isinstance(cells.dtype, pl.Array):
            cells = cells.arr.to_list()
        if not (isinstance(cells.dtype, pl.List) and cells.dtype.inner.is_numeric()):
            return self._numbers(cells, advice)[:, None]
        lengths = cells.list.len().fill_null(0).to_numpy()
        width = lengths[np.argmax(lengths > 0)]
        if (other := (lengths > 0) & (lengths != width)).any():
            raise self._error(
                other.argmax(),
                f"the list has {lengths[other][0]} numbers, and an earlier one has {width}. Give "
                f"them one length, or add --tag_columns={self._name} if they are ids.",
            )
        matrix = np.full((len(cells), width), np.nan)
        if width:
            flat = cells.filter(lengths > 0).explode().cast(pl.Float64).to_numpy()
            matrix[lengths > 0] = flat.reshape(-1, width)
        return matrix

    def _numbers(self, cells: pl.Series, advice: str) -> np.ndarray:
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            return cells.cast(pl.Float64).to_numpy()
        if cells.dtype.is_temporal():
            advice = f"Give a time as a number, such as Unix seconds. {advice}"
        if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
            raise self._error(0, f"it holds {cells.dtype}, not numbers. {advice}")
        cells = cells.cast(pl.String)
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() > cells.null_count():
            tidy = cells.str.strip_chars().str.to_lowercase().replace(_WORDS).fill_null("nan")
            values = tidy.cast(pl.Float64, strict=False)
            if values.has_nulls():
                row = values.is_null().arg_max() or 0
                if re.fullmatch(r"\s*[+-]?[\d.]*[,' \xa0\u202f][\d.,' \xa0\u202f]+\s*", cells[row]):
                    advice = "Write decimals with a point, and no mark between thousands."
                elif re.match(r"\d{4}-\d\d-\d\d", cells[row]):
                    advice = f"Give a time as a number, such as Unix seconds. {advice}"
                raise self._error(row, f"{cells[row][:40]!r} is not a number. {advice}")
        return values.to_numpy()

    def _text(self) -> pl.Series:
        cells = self._cells
        try:
            if isinstance(cells.dtype, (pl.List, pl.Array)):
                cells = cells.cast(pl.List(pl.String)).list.join(" ")
            cells = (cells.fill_nan(None) if cells.dtype.is_float() else cells).cast(pl.String)
        except pl.exceptions.PolarsError:
            raise self._error(0, f"it holds {cells.dtype}. Store it as text or numbers.") from None
        return cells.fill_null("").str.strip_chars().str.replace(r"^(-?[0-9]+)\.0$", "$1")

    def _error(self, row: int | np.integer | None, cause: str) -> InputError:
        return InputError(f"{self._where(int(row or 0))}, column {self._name!r}: {cause}")
