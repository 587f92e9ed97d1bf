"""Holds a data set of ranking lists, with its features on disk."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from strategy_utils.errors import InputError, UsageError
from strategy_utils.ranking.data.column_statistics import ColumnStatistics
from strategy_utils.ranking.data.spool import RaggedSpool, Spool
from strategy_utils.ranking.formats.blocks import checked_labels
from strategy_utils.ranking.schema import Schema

CHUNK_CELLS = 1 << 20
_CELLS_OF_A_STRING = 32  # In a chunk's size, a string counts as this many numbers.


@dataclasses.dataclass(eq=False, repr=False)
class Lists:
    """Holds documents grouped by query, in order of first appearance. Threads may share it.

    Use `read_lists` or `from_arrays` to make one.

    Attributes:
      schema: What the columns are.
      spool: The numeric features, with NaN for a missing value.
      dtype: The spool's type: float64 as they were read, and float32 once scaled.
      stored: Which of the schema's columns the spool holds. The others are 0 throughout.
      sizes: int64 [queries], the number of documents in each list.
      labels: float32 [documents].
      weights: float32 [documents], if the data has weights.
      shown: int16 [documents], the position at which each was shown, if known.
      strings: The cells of each categorical and text column.
      tokens: Each document's rows of the embedding table, as int32, once `strings` are encoded.
      token_offsets: Where each column's rows start in that table, and where the last end.
      order: `positions`, unless the documents are in input order.
      query_names, names: What the input calls the queries and the documents.
      is_unnamed: Whether some of the input was text, whose features have only numbers.
      typed_as_numbers: The `strings` that the input stored as numbers.
    """

    schema: Schema
    spool: Spool
    _: dataclasses.KW_ONLY
    stored: np.ndarray
    sizes: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None
    shown: np.ndarray | None = None
    strings: dict[str, RaggedSpool] = dataclasses.field(default_factory=dict)
    tokens: RaggedSpool | None = None
    token_offsets: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1, int))
    order: np.ndarray | None = None
    query_names: RaggedSpool | None = None
    names: RaggedSpool | None = None
    is_unnamed: bool = False
    typed_as_numbers: frozenset[str] = frozenset()
    dtype: type[np.floating] = np.float64

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.sizes) - self.sizes
        self._width = self.schema.width
        self._row_bytes = len(self.stored) * np.dtype(self.dtype).itemsize

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """Returns each document's place in the input, from 0, as int64 [documents]."""
        return np.arange(len(self.labels)) if self.order is None else self.order

    @functools.cached_property
    def query_ids(self) -> list[str]:
        """Returns each list's id in the input, or its number from 1."""
        if self.query_names is None:
            return [str(number + 1) for number in range(len(self))]
        return [name.decode(errors="backslashreplace") for name in self.query_names]

    @classmethod
    def from_arrays(cls, features: ArrayLike, labels: ArrayLike, sizes: ArrayLike) -> "Lists":
        """Makes lists of the given `sizes` from features [documents, width] and labels."""
        features = np.asarray(features, np.float64) + 0.0
        labels, sizes = np.asarray(labels), np.array(sizes, np.int64)
        if (
            (features.ndim, sizes.ndim) != (2, 1)
            or not features.size
            or not features.shape[:1] == labels.shape == (sizes.sum(),)
            or sizes.min() < 1
        ):
            raise InputError(
                f"Features {features.shape} and labels {labels.shape} must be [documents, width] "
                f"and [documents], for positive list sizes that add up to {sizes.sum()} documents."
            )
        if np.isinf(features).any():
            raise InputError("A feature is infinite. Use finite numbers, or NaN for missing ones.")
        spool = Spool()
        spool.write(np.ascontiguousarray(features))
        return cls(
            Schema(count=features.shape[1]),
            spool,
            stored=np.arange(features.shape[1]),
            sizes=sizes,
            labels=checked_labels(labels, "Document {}".format),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def batch(
        self,
        queries: Sequence[int] | np.ndarray,
        *,
        list_size: int | None = None,
        rng: np.random.Generator | None = None,
        pad_to: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns float32 features [B, L, width] padded with 0, and labels [B, L] padded with -1.

        A missing value is 0 here.

        Args:
          queries: The numbers of the B lists.
          list_size: Longer lists are sampled down to this, without replacement and in order.
          rng: The source of those samples.
          pad_to: L. By default, the length of the longest list after sampling.
        """
        documents = self.documents(queries, list_size, rng, pad_to)
        return _as_float32(self.features(documents)), gather_padded(self.labels, documents, -1)

    def documents(
        self,
        queries: Sequence[int] | np.ndarray,
        list_size: int | None = None,
        rng: np.random.Generator | None = None,
        pad_to: int | None = None,
    ) -> np.ndarray:
        """Returns the numbers of a batch's documents, [B, L], padded with -1. See `batch`."""
        chosen = np.asarray(queries, np.int64)
        sizes, starts = self.sizes[chosen], self.starts[chosen]
        kept = sizes if list_size is None else np.minimum(sizes, list_size)
        longest = int(kept.max(initial=0))
        if pad_to is not None and pad_to < longest:
            raise UsageError(f"A list of {longest} documents cannot be padded to {pad_to}.")
        places = np.arange(longest if pad_to is None else pad_to)
        documents = np.where(places < kept[:, None], starts[:, None] + places, -1)
        for row in np.flatnonzero(kept < sizes):
            size, count = sizes[row], kept[row]
            if rng is None:
                raise UsageError(f"Sampling {count} of a list's {size} documents needs an rng.")
            documents[row, :count] = starts[row] + np.sort(rng.permutation(size)[:count])
        return documents

    def features(
        self, documents: np.ndarray, packed_to: Callable[[int], int] | None = None
    ) -> np.ndarray:
        """Returns the features of a batch's `documents`, [B, L, width] or [packed_to(n), width]."""
        counts, starts = (documents >= 0).sum(1).tolist(), documents[:, :1].ravel().tolist()
        lasts = documents.max(1, initial=0).tolist()
        rows = packed_to(sum(counts)) if packed_to else documents.size
        features = np.empty((rows, self._width), self.dtype)
        end, is_whole = 0, len(self.stored) == self._width
        for row, (start, last, count) in enumerate(zip(starts, lasts, counts, strict=True)):
            block = features[end : end + (count if packed_to else documents.shape[1])]
            end += len(block)
            if is_whole and last - start < count:
                self.spool.read_into(block[:count], start * self._row_bytes)
            else:
                block[:count] = self.rows(start, last - start + 1)[documents[row, :count] - start]
            block[count:] = 0
        features[end:] = 0
        return features if packed_to else features.reshape(*documents.shape, self._width)

    def rows(self, start: int, count: int, columns: np.ndarray | None = None) -> np.ndarray:
        """Returns consecutive documents' numeric features: all, or the ascending `columns`."""
        rows = np.empty((count, len(self.stored)), self.dtype)
        self.spool.read_into(rows, start * self._row_bytes)
        columns = np.arange(self._width) if columns is None else columns
        if np.array_equal(columns, self.stored):
            return rows
        _, wanted, held = np.intersect1d(columns, self.stored, True, return_indices=True)
        chosen = np.zeros((count, len(columns)), self.dtype)
        chosen[:, wanted] = rows[:, held]
        return chosen

    def cells(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Returns consecutive documents' categorical and text features, as arrays of bytes."""
        return {n: np.array(s.strings(start, count), object) for n, s in self.strings.items()}

    def ranges(self, width: int | None = None) -> Iterator[tuple[int, int]]:
        """Yields the start and count of each chunk of documents, for reading `width` columns."""
        cells = (self._width if width is None else width) + _CELLS_OF_A_STRING * len(self.strings)
        step, total = max(CHUNK_CELLS // max(cells, 1), 1), len(self.labels)
        return ((start, min(step, total - start)) for start in range(0, total, step))

    def chunks(self, columns: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Yields every document's `rows`, in pieces whose size depends on the schema alone."""
        ranges = self.ranges(None if columns is None else max(len(columns), len(self.stored)))
        return (self.rows(start, count, columns) for start, count in ranges)

    @functools.cached_property
    def statistics(self) -> ColumnStatistics:
        """Returns the statistics of the `stored` columns."""
        return ColumnStatistics(self.chunks(self.stored), len(self.stored))

    def map_features(self, function: Callable[[np.ndarray], ArrayLike]) -> "Lists":
        """Returns a copy with `function` applied, once, to each chunk of features, in float32."""
        spool = Spool()
        for chunk in self.chunks():
            spool.write(result := np.ascontiguousarray(function(chunk), np.float32))
        schema, stored = Schema(count=result.shape[1]), np.arange(result.shape[1])
        return dataclasses.replace(
            self, schema=schema, spool=spool, stored=stored, dtype=np.float32
        )

    def select(self, queries: np.ndarray) -> "Lists":
        """Returns a copy of the lists for which `queries` is true. They must not be encoded."""
        kept, spool = np.repeat(queries, self.sizes), Spool()
        for start, count in self.ranges(len(self.stored)):
            spool.write(self.rows(start, count, self.stored)[kept[start : start + count]])
        return dataclasses.replace(
            self,
            spool=spool,
            sizes=self.sizes[queries],
            labels=self.labels[kept],
            weights=None if self.weights is None else self.weights[kept],
            shown=None if self.shown is None else self.shown[kept],
            strings={name: cells.select(kept) for name, cells in self.strings.items()},
            order=self.positions[kept],
            query_names=self.query_names and self.query_names.select(queries),
            names=self.names and self.names.select(kept),
        )

    def document_ids(self) -> Iterator[str]:
        """Yields each document's id, or else "doc-N", where N is its place in the input, from 1."""
        for name, position in zip(
            self.names or itertools.repeat(b""), self.positions, strict=False
        ):
            yield name.decode(errors="backslashreplace") or f"doc-{position + 1}"

    @functools.cached_property
    def digest(self) -> str:
        """Returns a hash of the data as `batch` gives it, whatever its format and spelling."""
        digest = hashlib.sha256(f"{len(self)} {len(self.labels)} {self._width} ".encode())
        for array in itertools.chain([self.sizes, self.labels], map(_as_float32, self.chunks())):
            digest.update(array.reshape(-1).data)
        for extra in (self.weights, self.shown):
            digest.update(b"" if extra is None else extra.data)
        for cells in self.strings.values():
            for start, count in self.ranges():
                digest.update(b"\0".join([*cells.strings(start, count), b""]))
        return digest.hexdigest()


def _as_float32(features: np.ndarray) -> np.ndarray:
    return np.nan_to_num(features.astype(np.float32), copy=False) + np.float32(0)


def gather_padded(values: np.ndarray, documents: np.ndarray, padding: int) -> np.ndarray:
    """Returns the value of each of a batch's `documents`, and `padding` where that is -1."""
    return np.where(documents >= 0, values[documents], values.dtype.type(padding))
