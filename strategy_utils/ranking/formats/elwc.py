"""Parses TF-Ranking's ExampleListWithContext (ELWC) records, many at a time."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import polars as pl
import tensorflow as tf
from google.protobuf.message import DecodeError

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.formats import list_cells, protos
from strategy_utils.ranking.formats.blocks import DocumentBlock, QueryKey
from strategy_utils.ranking.formats.column_layout import ColumnLayout
from strategy_utils.ranking.formats.input_files import InputFile
from strategy_utils.ranking.formats.tfrecords import read_records
from strategy_utils.ranking.limits import MAX_LIST_SIZE

BLOCK_BYTES = 4 << 20

_NOT_ELWC = "this is not an ExampleListWithContext. Write one of those for each query."
_FIRST_ROLE = np.iinfo(np.int64).min  # Slots from here on, which no feature has, are of roles.
_NOTHING = np.empty(0, np.int64), np.empty(0)
# An entry of one float is b"\n", the name's length, the name, these bytes and the float's four.
_ONE_FLOAT = b"\x12\x08\x12\x06\n\x04"


@dataclasses.dataclass
class _Entries:
    """Holds documents whose features are still serialised, as one entry (name and value) each."""

    places: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # Record, example.
    counts: list[int] = dataclasses.field(default_factory=list)
    entries: list[bytes] = dataclasses.field(default_factory=list)
    size: int = 0


def read_elwc(file: InputFile, columns: ColumnLayout) -> Iterator[DocumentBlock]:
    """Yields the documents of a TFRecord file, each with the features of its list's context."""
    decoder = _Decoder(file.path, columns)
    documents, empty = _Entries(), []
    for number, record in read_records(file):
        try:
            examples = protos.ExampleList.FromString(record)
            if len(examples.examples) > MAX_LIST_SIZE:
                raise InputError(
                    f"{file.path}, record {number}: its {len(examples.examples):,} examples are "
                    f"above the limit of {MAX_LIST_SIZE:,} in a list."
                )
            if not examples.examples:
                empty.append(number)
            context = examples.context
            for place, example in enumerate(examples.examples, 1):
                with_context = context + example  # Joining serialised messages merges them.
                entries = protos.Example.FromString(with_context).features.entries[:]
                documents.places.append((number, place))
                documents.counts.append(len(entries))
                documents.entries += entries
                documents.size += len(with_context) + 1
                if documents.size >= BLOCK_BYTES:
                    yield decoder.block(documents)
                    documents = _Entries()
        except DecodeError:
            raise InputError(f"{file.path}, record {number}: {_NOT_ELWC}") from None
    if documents.places:
        yield decoder.block(documents)
    if empty:
        message = "%s: %d lists have no examples and are left out, the first in record %d."
        log.warning(message, file.path, len(empty), empty[0])


class _Decoder:
    def __init__(self, path: str, columns: ColumnLayout) -> None:
        self._path = path
        self._columns = columns
        self._schema = schema = columns.schema
        roles: dict[str, str | None] = {"label": schema.label, "weight": schema.weight_column}
        roles["position"] = schema.position_column
        self._numbers = {name: role for role, name in roles.items() if name}
        names = dict.fromkeys([*self._numbers, *schema.strings, *filter(None, [schema.id_column])])
        self._roles = {name: _FIRST_ROLE + place for place, name in enumerate(names)}
        self._strings = [b""]  # Of one block. An entry with text has its place here as its value.

    def block(self, documents: _Entries) -> DocumentBlock:
        """Decodes each distinct entry once, counting entries of one float the same by name."""

        def where(row: int) -> str:
            return "{}, record {}, example {}".format(self._path, *documents.places[row])

        entries = _distinguish(documents.entries)
        rows = np.repeat(np.arange(len(documents.counts)), documents.counts)
        firsts, kinds = np.unique(entries["first"].to_numpy(), return_inverse=True)
        decoded, self._strings = [], [b""]
        for first in firsts.tolist():
            try:
                decoded.append(self._decode(documents.entries[first]))
            except DecodeError:
                raise InputError(f"{where(rows[first])}: {_NOT_ELWC}") from None
            except ValueError as cause:
                raise InputError(f"{where(rows[first])}: {cause}") from None

        # Give each entry a copy of the slots and values of its kind.
        all_slots, all_values = map(np.concatenate, zip(*decoded, _NOTHING, strict=True))
        kind_widths = np.array([len(slots) for slots, _ in decoded], np.int64)
        widths = kind_widths[kinds]
        owners = np.repeat(np.arange(len(widths)), widths)
        shifts = np.cumsum(kind_widths)[kinds] - np.cumsum(widths)
        picks = np.arange(len(owners)) + shifts[owners]
        rows, slots = rows[owners], all_slots[picks]
        one_float = entries["one_float"].to_numpy()[owners]
        values = np.where(one_float, entries["value"].to_numpy()[owners], all_values[picks])

        def numbers(name: str | None) -> np.ndarray:
            is_selected = slots == self._roles[name] if name else np.empty(0, np.int64)
            given_rows = rows[is_selected]
            if (twice := given_rows[1:][given_rows[1:] == given_rows[:-1]]).size:
                raise InputError(f"{where(twice[0])}: {name!r} is given twice.")
            column = np.full(len(documents.places), np.nan)
            column[given_rows] = values[is_selected]
            return column

        def strings(name: str | None) -> list[bytes]:
            return [self._strings[at] for at in np.nan_to_num(numbers(name)).astype(int).tolist()]

        schema, position = self._schema, self._schema.position_column
        queries: list[QueryKey] = [(self._path, number) for number, _ in documents.places]
        is_feature = slots >= _FIRST_ROLE + len(self._roles)
        return DocumentBlock(
            where,
            queries,
            strings(schema.id_column),
            numbers(schema.label),
            rows[is_feature],
            slots[is_feature],
            values[is_feature],
            is_elwc=True,
            weights=numbers(schema.weight_column) if schema.weight_column else None,
            shown=numbers(position) if self._columns.has_met(position) else None,
            strings={name: strings(name) for name in schema.strings},
        )

    def _decode(self, serialized: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots and values of one entry."""
        entry = protos.Entry.FromString(serialized)
        name, feature = entry.name, tf.train.Feature.FromString(entry.feature)
        kind = feature.WhichOneof("kind")
        if name in self._roles or name in self._schema.ignore_columns:
            self._columns.note_role(name)
        if not (values := getattr(feature, kind).value if kind else ()):
            return _NOTHING
        if name in self._numbers and (kind == "bytes_list" or len(values) != 1):
            raise ValueError(f"the {self._numbers[name]} {name!r} must be one float or int64.")
        slots: np.ndarray | None
        if name in self._roles:
            slots = np.array([self._roles[name]])
            if name not in self._numbers:
                return slots, np.array([self._keep_string(name, kind, values[:])], np.float64)
        elif name in self._schema.ignore_columns:
            return _NOTHING
        else:
            slots = self._columns.slots_of_name(name, kind, len(values))
        if slots is None:
            return _NOTHING
        return slots, np.array(values[:], np.float64)

    def _keep_string(self, name: str, kind: str, values: list[bytes] | list[int]) -> int:
        """Stores an entry's text, and returns its index. Values are joined as in a table's cell."""
        if kind == "float_list":
            raise ValueError(f"{name!r} holds floats. Store ids and words as bytes or int64.")
        if len(values) > 1 and name in (*self._schema.categorical_columns, self._schema.id_column):
            raise ValueError(
                f"{name!r} has {len(values)} values. Name it in --text_columns or --tag_columns."
            )
        if kind == "int64_list":
            self._columns.typed_as_numbers.add(name)
        items = [value if isinstance(value, bytes) else b"%d" % value for value in values]
        if len(items) > 1 and name in self._schema.tag_columns:
            self._strings.append(list_cells.join_tags(items, self._schema.is_verbatim))
        else:
            self._strings.append(b" ".join(items))
        return len(self._strings) - 1


def _distinguish(entries: list[bytes]) -> pl.DataFrame:
    """Returns, for each entry: if it is one float, that float, and the first entry of its kind."""
    entry = pl.col("entry")
    name_length = entry.bin.size().cast(pl.Int64) - 12
    one_float = (
        (entry.bin.head(2).bin.reinterpret(dtype=pl.UInt16) == name_length * 256 + ord("\n"))
        & (name_length < 128)
        & (entry.bin.slice(-10, 6) == _ONE_FLOAT)
    )
    table = pl.DataFrame({"entry": pl.Series(entries, dtype=pl.Binary)}).with_row_index()
    table = table.with_columns(one_float=one_float.fill_null(False))
    table = table.with_columns(kind=pl.when("one_float").then(entry.bin.head(-4)).otherwise(entry))
    return table.select(
        "one_float",
        value=entry.bin.tail(4).bin.reinterpret(dtype=pl.Float32),
        first=pl.col("index").min().over("kind", "one_float"),
    )
