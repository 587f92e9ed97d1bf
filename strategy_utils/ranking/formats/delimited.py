"""Reads CSV and TSV files as chunks of text cells."""

import csv
import itertools
import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.formats.lines import LineBlocks
from strategy_utils.ranking.formats.tabular import Chunk, InputTable
from strategy_utils.ranking.limits import MAX_LINE_BYTES
from strategy_utils.ranking.schema import Schema, fold_name

_SEPARATORS = ",\t;|"
_QUOTED = r'"(?:[^"]|"")*"'
_ESCAPED = r'"(?:[^"\\]|\\.)*"'  # As Spark and R's write.table quote a cell.
_LETOR = re.compile(rb"^(?:[-+.\d]+\s+)?\d+:\S|(?:^|\s)qid:")
_HEADER_WITHIN = 20  # The header is sought in this many lines.


def is_table(path: str, lines: list[bytes]) -> bool:
    """Returns whether a file that starts with `lines` has a header, rather than LETOR text."""
    content = (line.partition(b"#")[0].strip() for line in lines)
    if not (first := list(itertools.islice(filter(None, content), _HEADER_WITHIN))):
        return False
    if b"\0" in first[0] or _LETOR.search(first[0]):
        return False
    if path.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return True
    return not any(map(_LETOR.search, first[:2])) and any(
        mark.encode() in line for line in first for mark in _SEPARATORS
    )


def read_delimited(path: str, blocks: LineBlocks, schema: Schema) -> InputTable:
    """Opens a table, whose header is the first line that names the most of `schema`'s columns."""
    _, lines = next(blocks)
    candidates = [
        (place, mark, _cells(line.decode(errors="replace"), mark))
        for place, line in enumerate(lines[:_HEADER_WITHIN])
        for mark in _SEPARATORS
    ]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        place, _, cells = candidate
        return _count_known(cells, schema), len(cells) > 1, -place, len(cells)

    place, mark, header = max(candidates, key=merit)
    if any(line.strip(f" {mark}".encode()) for line in lines[:place]):
        log.warning("%s: the header is in row %d. What is above it is left out.", path, place + 1)
    _decode(lines[place : place + 1], path, place + 1)
    rest = itertools.chain([lines[place + 1 :]], (lines for _, lines in blocks))
    rows = _Rows(path, mark, len(header), place + 2, reads_escapes=not schema.is_verbatim)
    return InputTable(path, header, rows.chunks(rest))


def refuse_spaces(path: str, lines: list[bytes], schema: Schema) -> None:
    """Refuses a file that starts with `lines`, if it is a table with spaces between its cells."""
    top = [line.decode(errors="replace") for line in lines[:_HEADER_WITHIN]]
    if re.search(f"[#{_SEPARATORS}]", top[0]) or any(map(_LETOR.search, lines[:2])):
        return
    separated = max(
        _count_known(_cells(line, mark), schema) for line in top for mark in _SEPARATORS
    )
    is_quoted = re.fullmatch(r'"[^"]*"( "[^"]*")+', top[0])
    if _count_known(_cells(top[0], " "), schema) + bool(is_quoted) > separated:
        raise InputError(
            f"{path} has spaces between its cells, as R's write.table leaves them. Separate them "
            "with commas or tabs, as write.csv(row.names = FALSE) does."
        )


def _count_known(cells: list[str], schema: Schema) -> int:
    """Returns how many of the schema's columns are among `cells`."""
    names = (*dict(schema.named), *(name for _, name in schema.roles))
    return len(set(map(fold_name, names)) & set(map(fold_name, cells)))


def _cells(line: str, mark: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    except csv.Error:
        return line.split(mark)


def _decode(lines: list[bytes], path: str, first_row: int) -> list[str]:
    data = b"\n".join(lines)
    try:
        return data.decode().split("\n")
    except UnicodeDecodeError as error:
        row = first_row + data.count(b"\n", 0, error.start)
        raise InputError(
            f"{path}, row {row}: the byte {data[error.start]:#x} is not UTF-8. Save the file as "
            "UTF-8."
        ) from None


class _Rows:
    """Parses rows with polars. It would misread an irregular row, so those are rewritten first."""

    def __init__(self, path: str, mark: str, width: int, row: int, reads_escapes: bool) -> None:
        self._path, self._mark, self._width = path, mark, width
        self._reads_escapes, self._first_row = reads_escapes, row
        self._row = row  # The number of the next one, as a spreadsheet counts them.
        self._warned = False
        cell = f'(?:{_QUOTED}|[^"{mark}]*)'
        self._well_quoted = f"^{cell}(?:[{mark}]{cell})*$"

    def chunks(self, blocks: Iterator[list[bytes]]) -> Iterator[Chunk]:
        unfinished: list[str] = []
        for block in blocks:
            if not (block := block[:-1] if block and not block[-1] else block):
                continue
            lines = unfinished + _decode(block, self._path, self._row)
            rows, unfinished = self._regular_rows(lines)
            if chunk := self._parse(rows):
                yield chunk
            if sum(map(len, unfinished)) > MAX_LINE_BYTES:
                break
        if unfinished:
            raise InputError(
                f"{self._path}, row {self._row}: a quote opens a cell and is never closed. Is the "
                'file cut short? Write a quote inside a quoted cell as "".'
            )

    def _regular_rows(self, lines: list[str]) -> tuple[list[str], list[str]]:
        """Returns rows with the header's number of cells, and the lines of an unfinished row."""
        text = pl.Series(lines, dtype=pl.String)
        marks = text.str.replace_all(_QUOTED, "").str.count_matches(self._mark, literal=True)
        regular = (marks == self._width - 1) & text.str.contains(self._well_quoted)
        rows: list[str] = []
        done = 0
        for place in (~regular).arg_true():
            if place < done:
                continue
            rows += lines[done:place]
            if cells := self._split_escaped(lines[place]):
                rows.append(self._rewrite_row(cells, self._row + len(rows)))
                done = place + 1
                continue
            following = (lines[at] + "\n" for at in range(place, len(lines)))
            reader = csv.reader(following, delimiter=self._mark, skipinitialspace=True, strict=True)
            try:
                cells, done = next(reader), place + reader.line_num
            except csv.Error as error:
                if "end of data" in str(error):
                    return rows, lines[place:]
                cells, done = self._split_loosely(lines[place]), place + 1
            if done > place + 1:
                self._warn_if_rows(lines[place:done], self._row + len(rows))
            rows.append(self._rewrite_row(cells, self._row + len(rows)))
        return rows + lines[done:], []

    def _split_escaped(self, line: str) -> list[str] | None:
        """Splits a row that has a backslash before each quote in a cell, or else returns None."""
        if not self._reads_escapes or '\\"' not in line:
            return None
        cell = f'({_ESCAPED}|[^"{self._mark}]*)[{self._mark}]'
        if not re.fullmatch(f"(?:{cell}){{{self._width}}}", line + self._mark):
            return None
        return [
            re.sub(r'\\(["\\])', r"\1", text[1:-1]) if text.startswith('"') else text
            for text in re.findall(cell, line + self._mark)
        ]

    def _warn_if_rows(self, lines: list[str], row: int) -> None:
        """Warns of a quoted cell whose lines look like rows, as after a stray opening quote."""
        if not self._warned and all(line.count(self._mark) == self._width - 1 for line in lines):
            self._warned = True
            log.warning(
                "%s, row %d: a quoted cell runs over %d lines that each look like a row. They are "
                'read as one. If they are rows, quote their cells, and write a quote inside as "".',
                *(self._path, row, len(lines)),
            )

    def _split_loosely(self, line: str) -> list[str]:
        """Splits a line that has spaces or text after a closing quote."""
        cell = f" *({_QUOTED}) *(?:[{self._mark}]|$)|([^{self._mark}]*)(?:[{self._mark}]|$)"
        cells = [q[1:-1].replace('""', '"') if q else bare for q, bare in re.findall(cell, line)]
        return cells if line.endswith(self._mark) else cells[:-1]

    def _rewrite_row(self, cells: list[str], row: int) -> str:
        if not "".join(cells).strip():
            return self._mark * (self._width - 1)
        if len(cells) < self._width or "".join(cells[self._width :]).strip():
            advice = "Is it cut short, or not a row of the table?"
            if len(cells) > self._width:
                advice = f"Quote a cell that holds {self._mark!r}, and write decimals with a point."
            if len(cells) == self._width + 1 and row == self._first_row:
                advice += " If the first is a row name, as R writes one, set row.names = FALSE."
            elif any('\\"' in cell for cell in cells):
                advice = 'Write a quote inside a quoted cell as "": in Spark, set escape to ".'
            raise InputError(
                f"{self._path}, row {row}: it has {len(cells)} cells, and the header has "
                f"{self._width}. {advice}"
            )
        return self._mark.join('"' + cell.replace('"', '""') + '"' for cell in cells[: self._width])

    def _parse(self, rows: list[str]) -> Chunk | None:
        numbers = self._row + np.arange(len(rows))
        self._row += len(rows)
        filled = pl.Series(rows, dtype=pl.String).str.contains(f'[^\\s"{self._mark}]').to_numpy()
        if not filled.any():
            return None
        header = self._mark.join(map(str, range(self._width)))
        data = "\n".join([header, *itertools.compress(rows, filled.tolist()), ""]).encode()
        return Chunk(pl.read_csv(data, separator=self._mark, infer_schema=False), numbers[filled])
