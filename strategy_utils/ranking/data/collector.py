"""Collects parsed blocks into `Lists`, with each query's documents together."""

import array
import itertools
import re

import numpy as np

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.data.lists import Lists
from strategy_utils.ranking.data.spool import RaggedSpool, Spool
from strategy_utils.ranking.formats import list_cells
from strategy_utils.ranking.formats.blocks import (
    DocumentBlock,
    QueryKey,
    checked_positions,
    checked_weights,
)
from strategy_utils.ranking.formats.column_layout import ColumnLayout, absent_rows
from strategy_utils.ranking.formats.letor_pairs import quote_token
from strategy_utils.ranking.limits import MAX_LIST_SIZE


class _Numbering:
    """Detects a file whose query ids count up from 0 or 1 again, repeating earlier files' ids."""

    def __init__(self) -> None:
        self.repeats = 0
        self._last = -1
        self._counts_up = True

    @property
    def starts_afresh(self) -> bool:
        return self._counts_up and self.repeats > 2

    def note(self, key: bytes, is_repeat: bool) -> None:
        if not self._counts_up:
            return
        digits = re.fullmatch(rb"\D*(\d{1,18})", key)
        number = int(digits[1]) if digits else -1
        self._counts_up = number in (0, 1) if self._last < 0 else number >= self._last
        if is_repeat and number > self._last:
            self.repeats += 1
        self._last = number


class Collector:
    """Spools documents as they come, and rearranges them at the end only if it must."""

    def __init__(self, columns: ColumnLayout) -> None:
        self._columns = columns
        self._features = Spool()
        self._pieces: list[tuple[int, np.ndarray]] = []  # The row count and layout of each write.
        self._names = RaggedSpool()
        self._strings = {name: RaggedSpool() for name in columns.schema.strings}
        self._labels = array.array("f")
        self._weights = array.array("f")
        self._shown = array.array("h")
        self._owners = array.array("i")  # Each document's query.
        self._queries: dict[QueryKey, int] = {}
        self._sizes: list[int] = []
        self._in_earlier_files = 0
        self._warned = columns.schema.query_scope is not None
        self._scope, self._file = columns.schema.query_scope, 1
        self._numbering = _Numbering()

    @property
    def documents(self) -> int:
        return len(self._labels)

    def owners(self, start: int) -> np.ndarray:
        """Returns the query of each document from `start` on."""
        return np.asarray(self._owners[start:])

    def start_file(self, number: int) -> None:
        """Marks the queries so far as those of earlier files."""
        self._in_earlier_files = len(self._sizes)
        self._file, self._numbering = number, _Numbering()

    def end_file(self, path: str) -> None:
        """Refuses what only some documents have, and query ids that may mean two things."""
        if self._numbering.starts_afresh and not self._scope:
            raise InputError(
                f"{path} numbers its queries from the start, and {self._numbering.repeats} of them "
                "are in an earlier file too. Add --query_scope=file if those are other queries, or "
                "--query_scope=all if rows with one id form one list."
            )
        for what, values in (("weights", self._weights), ("positions", self._shown)):
            if len(values) not in (0, self.documents):
                raise InputError(
                    f"Only some of the documents up to the end of {path} have {what}. Give them "
                    "for every file, or for none."
                )

    def add(self, block: DocumentBlock, labels: np.ndarray) -> None:
        """Adds the documents of `block`, with float32 `labels`."""
        self._group(block)
        for rows in self._columns.densify(block):
            layout = self._columns.layout()
            if self._pieces and np.array_equal(layout, self._pieces[-1][1]):
                layout = self._pieces[-1][1]
            self._pieces.append((len(rows), layout))
            self._features.write(rows)
        self._labels.frombytes(labels.tobytes())
        if block.weights is not None:
            self.add_weights(checked_weights(block.weights, block.where))
        if block.shown is not None:
            self.add_positions(checked_positions(block.shown, block.where))
        self._names.extend(block.names)
        for name, cells in block.strings.items():
            is_tags = name in self._columns.schema.tag_columns
            self._strings[name].extend(self._checked_tags(block, name) if is_tags else cells)

    def add_weights(self, weights: np.ndarray) -> None:
        """Adds float32 weights for the documents that have none yet."""
        self._weights.frombytes(weights.tobytes())

    def add_positions(self, shown: np.ndarray) -> None:
        """Adds int16 positions for the documents that have none yet."""
        self._shown.frombytes(shown.tobytes())

    def finish(self) -> Lists:
        """Returns the added documents, grouped by query."""
        owners = np.asarray(self._owners)
        order = np.argsort(owners, kind="stable") if (owners[1:] < owners[:-1]).any() else None
        if order is not None or self._pieces[0][1] is not self._pieces[-1][1]:
            self._rearrange(np.arange(len(owners)) if order is None else order)

        def reorder_values(values: array.array) -> np.ndarray:
            return np.asarray(values) if order is None else np.asarray(values)[order]

        def reorder_strings(strings: RaggedSpool) -> RaggedSpool:
            return strings if order is None else strings.reorder(order)

        stem = b"list-" if any(isinstance(key, bytes) for key in self._queries) else b""
        ids = RaggedSpool()
        ids.extend(
            [
                k if isinstance(k, bytes) else b"%b%d" % (stem, n)
                for n, k in enumerate(self._queries, 1)
            ]
        )
        return Lists(
            self._columns.schema,
            self._features,
            stored=self._columns.stored(),
            sizes=np.array(self._sizes, np.int64),
            labels=reorder_values(self._labels),
            weights=reorder_values(self._weights) if self._weights else None,
            shown=reorder_values(self._shown) if self._shown else None,
            strings={name: reorder_strings(cells) for name, cells in self._strings.items()},
            order=order,
            query_names=ids,
            names=reorder_strings(self._names),
            is_unnamed=self._columns.met_text,
            typed_as_numbers=frozenset(self._columns.typed_as_numbers),
        )

    def _checked_tags(self, block: DocumentBlock, name: str) -> list[bytes]:
        """Returns a tag column's cells, with empty lists made blank, and refuses a broken list."""
        cells = block.strings[name]
        kinds = list_cells.classify(cells)
        if self._columns.schema.is_verbatim:
            if kinds["is_list"].any():
                self._columns.warn_once(
                    f"<lists in {name}>",
                    f"The column {name!r} holds lists. This model goes back to an earlier release, "
                    "so it takes their brackets and quotes for parts of the tags. Train a new one, "
                    "without --init_from, to end that.",
                )
            return cells
        for cell, text in kinds.filter("is_broken").select("cell", "text").iter_rows():
            cause = f"in the column {name!r}, {text[:40]!r} {list_cells.UNREADABLE}"
            raise block.error(cells.index(cell), cause)
        empty = set(kinds.filter("is_empty")["cell"])
        return [b"" if cell in empty else cell for cell in cells] if empty else cells

    def _group(self, block: DocumentBlock) -> None:
        row = 0
        for key, run in itertools.groupby(block.queries):
            count = len(list(run))
            if self._scope == "file" and self._file > 1 and isinstance(key, bytes):
                key = b"%b@%d" % (key, self._file)
            query = self._queries.setdefault(key, len(self._sizes))
            if self._file > 1 and isinstance(key, bytes):
                self._numbering.note(key, is_repeat=query < self._in_earlier_files)
            if query == len(self._sizes):
                self._sizes.append(0)
            elif query < self._in_earlier_files and query != self._owners[-1] and not self._warned:
                self._warned = True
                log.warning(
                    "%s: the qid %s is in an earlier file too. Rows with one qid form one list; "
                    "if each file numbers its queries afresh, add --query_scope=file.",
                    block.where(row),
                    quote_token(key) if isinstance(key, bytes) else key,
                )
            if count > (room := MAX_LIST_SIZE - self._sizes[query]):
                raise block.error(
                    row + room,
                    f"this query has more documents than the limit of {MAX_LIST_SIZE:,}. "
                    "Does each query have its own qid?",
                )
            self._sizes[query] += count
            self._owners.extend(itertools.repeat(query, count))
            row += count

    def _rearrange(self, positions: np.ndarray) -> None:
        """Copies the features to a new spool, grouped by query and in the final columns."""
        places = np.empty(len(positions), np.int64)
        places[positions] = np.arange(len(positions))
        width = len(final := self._columns.layout())
        if not width:
            return
        step = max((1 << 20) // width, 1)
        arranged, offset, done = Spool(), 0, 0
        for total, layout in self._pieces:
            columns = self._columns.columns_of(layout)
            for start in range(0, total, step):
                old = np.empty((min(step, total - start), len(layout)))
                self._features.read_into(old, offset)
                targets = places[done : done + len(old)]
                order = np.argsort(targets)
                targets = targets[order]
                rows = absent_rows(len(old), final)
                rows[:, columns[columns >= 0]] = old[order][:, columns >= 0]
                breaks = (np.flatnonzero(np.diff(targets) != 1) + 1).tolist()
                for low, high in itertools.pairwise([0, *breaks, len(rows)]):
                    arranged.write(rows[low:high], rows[0].nbytes * int(targets[low]))
                offset, done = offset + old.nbytes, done + len(old)
        self._features.close()
        self._features = arranged
