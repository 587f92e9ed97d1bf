"""Decides which column each feature goes to, while a schema is being inferred or applied."""

import collections
import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.formats.blocks import DocumentBlock
from strategy_utils.ranking.limits import LABEL_BOUND, MAX_FEATURES
from strategy_utils.ranking.schema import Schema, fold_name, join_first

_CELLS_AT_ONCE = 4 << 20
_TABLES_ONLY = ("query_column", "label_column")
_MOST_EMPTY_COLUMNS = 1000  # With more numbered features that are always 0, none of them is stored.


def natural_order(name: str) -> list[str | int]:
    """Returns a sort key that ignores letter case, and puts f2 before f10."""
    parts = re.split("([0-9]{1,18})", fold_name(name))
    key: list[str | int] = [int(part) if place % 2 else part for place, part in enumerate(parts)]
    return [*key, -1, fold_name(name), name]


def absent_rows(count: int, slots: np.ndarray) -> np.ndarray:
    """Returns rows that give no feature: a numbered one is then 0, and a named one is missing."""
    return np.tile(np.where(slots < 0, np.nan, 0.0), (count, 1))


class ColumnLayout:
    """Tracks the features that have been read so far, and the column of each.

    Columns are known only when the last file ends, so parsers name a feature by a *slot*, which
    never changes: its index if it is numbered, and a negative number for each value of a named one.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        fixed: bool,
        labelled: bool = True,
        label_bound: float = LABEL_BOUND,
    ) -> None:
        """With `fixed`, data must fit `schema`. Otherwise the schema grows to fit the data."""
        self._schema = schema
        self.fixed = fixed
        self.labelled, self.label_bound = labelled, label_bound
        self._met: set[str] = set()  # The features and the columns with a role that the data has.
        self._first_table: tuple[str, set[str]] | None = None
        self._is_nonzero = np.zeros(MAX_FEATURES + 2, bool)  # For each numbered feature.
        self._numbered = re.compile(re.escape(schema.prefix) + "(0|[1-9][0-9]{0,17})")
        self._named: dict[str, np.ndarray] = {}
        self._left_out: set[str] = set()
        self.typed_as_numbers: set[str] = set()  # Of the schema's `strings`.
        self._warned: set[str] = set()
        self.has_values = self.met_text = False
        for name, width in schema.named:
            self._add_named(name, width)

    @property
    def schema(self) -> Schema:
        """Returns the schema of the data so far."""
        if self.fixed:
            return self._schema
        named = tuple((name, len(self._named[name])) for name in self._names())
        left_out = tuple(sorted(self._left_out))
        return dataclasses.replace(self._schema, named=named, left_out=left_out)

    def layout(self) -> np.ndarray:
        """Returns the slot of each column that is stored."""
        return self._all_slots()[self.stored()]

    def stored(self) -> np.ndarray:
        """Returns which of the schema's columns are stored. The others are 0 throughout."""
        first, count = self._schema.first_index, self._schema.count
        is_stored = np.ones(count + sum(map(len, self._named.values())), bool)
        if count - (nonzero := self._is_nonzero[first : first + count]).sum() > _MOST_EMPTY_COLUMNS:
            is_stored[1:count] = nonzero[1:]
        return np.flatnonzero(is_stored)

    def _all_slots(self) -> np.ndarray:
        numbered = self._schema.first_index + np.arange(self._schema.count)
        return np.concatenate([numbered, *(self._named[name] for name in self._names())])

    def slots_of_name(self, name: str, kind: str, width: int) -> np.ndarray | None:
        """Returns an ELWC feature's slots, or None to leave it out. A misfit is a `ValueError`."""
        if numbered := self._numbered.fullmatch(name):
            index = int(numbered[1])
            if self._schema.selected and index > self._schema.count:
                return None
            slots = np.array([index])
        elif name in self._named:
            slots = self._named[name]
        elif kind == "bytes_list":
            advice = "To use it, name it in --categorical_columns or --text_columns"
            self._leave_out(name, f"it holds text. {advice}")
            return None
        elif self._schema.selected:
            self._leave_out(name, "num_features is set")
            return None
        elif self.fixed:
            raise ValueError(f"the model never saw the feature {name!r}. Remove it, or retrain.")
        else:
            slots = self._add_named(name, width)
        if kind == "bytes_list":
            raise ValueError(f"the feature {name!r} holds text. Store it as float or int64.")
        if width != len(slots):
            raise ValueError(
                f"the feature {name!r} has {width} values where {len(slots)} are expected. "
                "A numbered feature has one, and any other has as many in every document."
            )
        self._met.add(name)
        return slots

    def _leave_out(self, name: str, cause: str) -> None:
        self._left_out.add(name)
        self.warn_once(name, f"The feature {name!r} is left out: {cause}.")

    def note_header(self, header: list[str]) -> None:
        """Records the names that a table has in several letter cases, which must match exactly."""
        uses = collections.Counter(fold_name(name) for name in set(map(str.strip, header)))
        twins = {*self._schema.twins, *(name for name, count in uses.items() if count > 1)}
        self._schema = dataclasses.replace(self._schema, twins=tuple(sorted(twins)))

    def note_role(self, name: str) -> None:
        """Records that the data has this column, which a role names."""
        self._met.add(name)

    def has_met(self, name: str | None) -> bool:
        """Returns whether the data so far has had this column or feature."""
        return name in self._met

    def admit_table(self, table: str, names: list[str]) -> list[str]:
        """Returns which of a table's columns without a role are to be read as numeric features."""
        key = self._schema.key
        if self.fixed:
            model_keys = {key(name) for name, _ in self._schema.features}
            used = [name for name in names if key(name) in model_keys]
            if model_keys and not used:
                raise InputError(
                    f"{table} has none of the model's features, such as "
                    f"{self._schema.features[0][0]!r}. Name the columns as those."
                )
            present = set(map(key, used))
            if absent := [n for n, _ in self._schema.features if key(n) not in present]:
                examples = join_first(absent, 5)
                self.warn_once(examples, f"{table} lacks the model's {examples}: taken as 0.")
            if others := ", ".join(repr(name) for name in names if key(name) not in model_keys):
                self.warn_once(others, f"{table}: the model never saw {others}. Left out.")
            return used
        keys = set(map(key, names))
        first, expected = self._first_table = self._first_table or (table, keys)
        if keys != expected:
            raise InputError(
                f"Only one of {first} and {table} has the column {min(keys ^ expected)!r}. Add it "
                "to the other, or to --ignore_columns."
            )
        return names

    def slots_of_column(self, name: str, width: int) -> np.ndarray | None:
        """Returns the slots of a table's column, in any letter case, or None to leave it out."""
        key = self._schema.key
        if number := re.fullmatch(
            re.escape(fold_name(self._schema.prefix)) + "([0-9]+)", key(name)
        ):
            name = self._schema.prefix + number[1]
        elif name not in self._named:
            name = next((other for other in self._named if key(other) == key(name)), name)
        return self.slots_of_name(name, "float_list", width)

    def slots_of_indices(self, indices: np.ndarray) -> np.ndarray:
        """Returns the slots of a text file's indices, which count on through named columns."""
        self.met_text = True
        if not (self.fixed and self._named):
            return indices
        schema = self._schema
        end, last = schema.first_index + schema.count, schema.first_index + schema.width - 1
        self.warn_once(
            "<text>",
            f"Text has no feature names, so indices {end} to {last} are read as the model's "
            f"{', '.join(self._named)}, in that order.",
        )
        self._met.update(self._named)
        named = (indices >= end) & (indices <= last)
        slots = indices.copy()
        slots[named] = self._all_slots()[indices[named] - schema.first_index]
        return slots

    def densify(self, block: DocumentBlock) -> Iterator[np.ndarray]:
        """Yields the documents of `block` as float64 rows in `layout()`, some at a time."""
        self._admit(block)
        first = self._schema.first_index
        if not self._is_nonzero[first : first + self._schema.count].all():
            nonzero = block.slots[np.abs(block.values) > 0]
            self._is_nonzero[np.clip(nonzero, -1, MAX_FEATURES + 1)] = True
        layout = self.layout()
        width = len(layout)
        columns = self.columns_of(block.slots)
        with np.errstate(over="ignore"):
            is_infinite = np.isinf(block.values.astype(np.float32))
        if (bad := np.flatnonzero(is_infinite & (columns >= 0))).size:
            raise block.error(
                block.rows[bad[0]],
                f"{self._describe(block.slots[bad[0]])} is {block.values[bad[0]]:g}, which is "
                "infinite as a float32. Write a finite number, or NaN for a missing value.",
            )
        values = block.values.astype(np.float64) + 0.0  # Adding 0 turns -0 into 0.
        cells = block.rows * width + columns
        if not (kept := columns >= 0).all():
            cells, values = cells[kept], values[kept]
        self.has_values |= bool(cells.size)
        if not (cells[1:] > cells[:-1]).all():
            order = np.argsort(cells, kind="stable")
            cells, values = cells[order], values[order]
            if (repeats := np.flatnonzero(cells[1:] == cells[:-1])).size:
                row, column = divmod(int(cells[repeats[0]]), width)
                self._report_repeat(block, row, layout[column])
                cells, values = np.delete(cells, repeats), np.delete(values, repeats)
        step = _CELLS_AT_ONCE // max(width, 1)
        for start in range(0, len(block.labels), step):
            count = min(step, len(block.labels) - start)
            rows = np.zeros((count, width)) if block.is_letor else absent_rows(count, layout)
            low, high = np.searchsorted(cells, [start * width, start * width + rows.size])
            rows.reshape(-1)[cells[low:high] - start * width] = values[low:high]
            yield rows

    def columns_of(self, slots: np.ndarray) -> np.ndarray:
        """Returns the column of each slot, or -1 for one that is left out."""
        layout = self.layout()
        beyond = self._schema.first_index + self._schema.count
        table = np.full(beyond + 1 + len(layout), -1)  # Negative slots index it from the end.
        table[layout] = np.arange(len(layout))
        return table[np.minimum(slots, beyond)]

    def report(self, patterns: str) -> None:
        """Refuses a role whose column is absent, and logs what may surprise about the others."""
        for role, name in self._schema.roles:
            is_needed = name in self._schema.strings or not (self.fixed or role in _TABLES_ONLY)
            if is_needed and name not in self._met:
                raise InputError(
                    f"{patterns} has no column or feature {name!r}, which --{role} names. Set "
                    "that flag to a name in the data."
                )
        if self.fixed:
            if absent := [name for name in self._named if name not in self._met]:
                log.warning(
                    "%s lacks the model's %s: taken as missing.", patterns, ", ".join(absent)
                )
            return
        if self._named:
            log.info("Features used by name: %s.", ", ".join(self._names()))
        if self._schema.selected and self._schema.first_index == 0:
            log.info("Indices start at 0, so num_features selects 0 to %d.", self._schema.count - 1)

    def _admit(self, block: DocumentBlock) -> None:
        """Widens the schema to the numbered features of `block`, or refuses them."""
        schema, slots = self._schema, block.slots
        last = schema.first_index + schema.count - 1
        if schema.first_index == 1 and (zeros := np.flatnonzero(slots == 0)).size:
            if self.fixed:
                raise block.error(
                    block.rows[zeros[0]],
                    "the model never saw feature 0: the indices of its training data start at 1. "
                    "Number the features as there.",
                )
            count = schema.count if schema.selected else schema.count + 1
            schema = dataclasses.replace(schema, first_index=0, count=count)
        highest = int(slots.max(initial=-1))
        if highest > last and not schema.selected:
            if self.fixed:
                bad = np.argmax(slots > last)
                span = f"features {schema.first_index} to {last}" if schema.count else "only names"
                raise block.error(
                    block.rows[bad],
                    f"the model never saw feature {slots[bad]}: its training data has {span}. "
                    "Remove the feature, or train with num_features.",
                )
            if highest > MAX_FEATURES:
                bad = np.argmax(slots > MAX_FEATURES)
                raise block.error(
                    block.rows[bad],
                    f"the feature index {slots[bad]} is above the limit of {MAX_FEATURES:,}. "
                    "Number the features consecutively, or select some with num_features.",
                )
            schema = dataclasses.replace(schema, count=highest + 1 - schema.first_index)
        self._schema = schema

    def _names(self) -> list[str]:
        """Returns the named features, in the order of their columns."""
        if self.fixed:
            return list(self._named)
        return sorted(self._named, key=natural_order) if self._first_table else sorted(self._named)

    def _add_named(self, name: str, width: int) -> np.ndarray:
        used = sum(map(len, self._named.values()))
        if used + width > MAX_FEATURES:
            raise ValueError(
                f"with {name!r}, named features pass the limit of {MAX_FEATURES:,} columns."
            )
        self._named[name] = -1 - used - np.arange(width)
        return self._named[name]

    def _report_repeat(self, block: DocumentBlock, row: int, slot: int) -> None:
        cause = f"{self._describe(slot)} is given more than once"
        if block.is_elwc:
            raise block.error(row, f"{cause}. If the context has it too, rename one of them.")
        self.warn_once("<repeat>", f"{block.where(row)}: {cause}. The last value wins throughout.")

    def _describe(self, slot: int) -> str:
        names = (repr(name) for name, slots in self._named.items() if slot in slots)
        return f"feature {next(names, slot)}"

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)
