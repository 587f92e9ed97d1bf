"""Parses LETOR/SVMlight text, `label qid:Q index:value ... # comment`, and LightGBM's form."""

import functools
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from strategy_utils.errors import InputError
from strategy_utils.ranking.formats.blocks import DocumentBlock, QueryKey
from strategy_utils.ranking.formats.column_layout import ColumnLayout
from strategy_utils.ranking.formats.letor_pairs import MISSING, NUMBER, parse_pairs, quote_token
from strategy_utils.ranking.formats.lines import LineBlocks
from strategy_utils.ranking.formats.side_files import SideFile

_DOCUMENT_ID = re.compile(rb"\bdocid\s*[=:]\s*(\S+)")
_UNLABELLED = re.compile(rb"(qid|\d+):")
_WINDOWS_NOT_FINITE = (b"INF", b"IND", b"QNAN", b"SNAN")  # As in 1.#INF, which is no comment.
_LINES_THAT_MAKE_A_PATTERN = 10


def read_letor(path: str, lines: LineBlocks, columns: ColumnLayout) -> Iterator[DocumentBlock]:
    if columns.schema.strings:
        raise InputError(
            f"{path} is LETOR text, which cannot hold the column {columns.schema.strings[0]!r}. "
            "Give a table with a header, or ELWC records."
        )
    return _LetorFile(path, columns).blocks(lines)


class _LetorFile:
    def __init__(self, path: str, columns: ColumnLayout) -> None:
        self._path = path
        self._columns = columns
        self._side_file = SideFile.beside(path)
        self._has_qids: bool | None = None
        self._documents = 0
        self._pair_counts: set[int] = set()
        self._previous: tuple[QueryKey, QueryKey] | None = None

    def blocks(self, blocks: LineBlocks) -> Iterator[DocumentBlock]:
        for first, lines in blocks:
            if block := self._parse(first, lines):
                yield block
        if self._side_file:
            self._side_file.check_total()

    def _parse(self, first: int, lines: list[bytes]) -> DocumentBlock | None:
        numbers, labels, qids, features, names = [], [], [], [], []
        for number, line in enumerate(lines, first):
            try:
                fields = _split(line)
                if fields and self._has_qids != bool(fields[1]):
                    self._choose_form(fields[1], line)
            except ValueError as cause:
                raise InputError(f"{self._path}, line {number}: {cause}") from None
            if fields:
                numbers.append(number)
                labels.append(fields[0])
                qids.append(fields[1])
                features.append(fields[2])
                names.append(fields[3])
        if not numbers:
            return None

        def where(row: int) -> str:
            return f"{self._path}, line {numbers[row]}"

        counts, indices, values = parse_pairs(features, where)
        unfinished = numbers[-1] == first + len(lines) - 1 and b"#" not in lines[-1]
        if self._looks_cut(counts, unfinished):
            raise InputError(
                f"{where(-1)}: the file seems cut short: its last line has no newline, and fewer "
                "features than every other. If the line is whole, end it with a newline."
            )
        queries: list[QueryKey] = list(qids)
        if self._side_file:
            listed = self._side_file.take(len(qids))
            if len(listed) < len(qids):
                return None  # Only the count matters now, for `check_total` to report.
            if not self._has_qids:
                queries = listed
            elif (row := self._first_disagreement(queries, listed)) is not None:
                raise InputError(
                    f"{where(row)}: the qid: values and {self._side_file.path} disagree about "
                    "where a list starts. Remove whichever is wrong."
                )
        rows = np.repeat(np.arange(len(counts)), counts)
        slots = self._columns.slots_of_indices(indices)
        return DocumentBlock(
            where, queries, names, np.array(labels), rows, slots, values, is_letor=True
        )

    def _choose_form(self, qid: bytes, line: bytes) -> None:
        """Records whether the first document has a qid, and refuses a later one that differs."""
        if self._has_qids is not None:
            has = "has a qid:, but those" if qid else "has no qid: after the label, but those"
            raise ValueError(f"the line {has} before it {'do not' if qid else 'do'}.")
        if not qid and not self._side_file:
            raise ValueError(
                f"{quote_token(line)} has no qid: after the label, and there is no "
                f"{self._path}.query or .group. Give each line a qid:, or list the sizes of the "
                "lists in such a file."
            )
        self._has_qids = bool(qid)

    def _looks_cut(self, counts: np.ndarray, unfinished: bool) -> bool:
        """Returns whether the last line seems cut short.

        A cut between two pairs leaves a valid line, so only the other lines can give it away.
        """
        self._documents += len(counts)
        self._pair_counts.update((counts[:-1] if unfinished else counts).tolist())
        if not unfinished or counts[-1] >= min(self._pair_counts, default=0):
            return False
        regular = len(self._pair_counts) == 1 or counts[-1] == 0
        return regular and self._documents > _LINES_THAT_MAKE_A_PATTERN

    def _first_disagreement(self, qids: list[QueryKey], listed: list[QueryKey]) -> int | None:
        both = list(zip(qids, listed, strict=True))
        for row, (before, now) in enumerate(itertools.pairwise([self._previous or both[0], *both])):
            if (before[0] == now[0]) != (before[1] == now[1]):
                return row
        self._previous = both[-1]
        return None


def _split(line: bytes) -> tuple[float, bytes, bytes, bytes] | None:
    """Returns a line's label (or NaN), qid (or b""), features and id, or None without any."""
    body, hash_sign, comment = line.partition(b"#")
    if not (fields := body.split(None, 1)):
        return None
    label = math.nan
    if b":" not in fields[0] or not _UNLABELLED.match(fields[0]):
        label = _label(fields[0])
        body = fields[1] if len(fields) > 1 else b""
    qid, body = b"", body.lstrip()
    if body.startswith(b"qid:"):
        fields = body.split(None, 1)
        if not (qid := fields[0][4:]):
            raise ValueError("qid: has no value. Write the id right after the colon.")
        if hash_sign and fields[0] == body and b":" in comment:
            raise ValueError("the qid runs into a #, which starts a comment. Remove it from ids.")
        body = fields[1] if len(fields) > 1 else b""
    if not hash_sign:
        return label, qid, body.rstrip(), b""
    if body.endswith(b".") and comment.startswith(_WINDOWS_NOT_FINITE):
        raise ValueError(
            f"{quote_token(body.split()[-1] + b'#' + comment)} is not a finite number."
        )
    name = _DOCUMENT_ID.search(comment)
    return label, qid, body.rstrip(), name[1] if name else b""


@functools.lru_cache(maxsize=256)
def _label(token: bytes) -> float:
    if re.fullmatch(NUMBER, token, re.IGNORECASE):
        return float(token)
    if re.fullmatch(MISSING, token, re.IGNORECASE):
        return math.nan
    if re.search(rb"[\x00-\x08\x0e-\x1f]", token):
        raise ValueError(
            "this is binary data, but neither a sound TFRecord file nor gzip. Unpack or convert it."
        )
    hint = "Write decimals with a point. " if re.fullmatch(rb"\d+,\d+", token) else ""
    raise ValueError(
        f"the label {quote_token(token)} is not a number. {hint}A line is "
        "'label qid:ID index:value ...', and a header or a comment starts with #."
    )
