"""Summarises a traced step for a checkpoint, and compares two summaries, without TensorFlow.

Two steps that were traced alike are compared whole. Another batch size or strategy changes the ops
that shape and share a batch, so then only the floats and the functions of the model are compared.
"""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

# One number, text, or for an array of floats its size and some of its sums.
Summary = float | str | list[float]
_TOLERANCE = 1e-5  # Another kind of processor may round a computed constant otherwise.


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """The part of a step that decides the weights.

    Attributes:
        versions: The versions of the packages that traced it, on which the ops depend.
        conditions: Text that is equal for the same shapes, replicas and kind of device.
        batch_sizes: The numbers of rows with which the program may have computed a constant.
        ops: The number of ops of each type.
        constants: The summary of each constant, in the order of the trace.
        functions, floats: The kinds of op, and the constants, that no condition changes.
        vocabularies: Those of `constants` that are lookup tables.
        places: For each of `constants`, the op that uses it. They are not stored.
    """

    versions: dict[str, str]
    conditions: str
    batch_sizes: list[int]
    ops: dict[str, int]
    constants: list[Summary]
    functions: list[str]
    floats: list[Summary]
    vocabularies: Sequence[Summary] = ()
    places: Sequence[str] = ()

    def get_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "places"}

    def difference_from(self, old: "TracedStep") -> str | None:
        """Names something in which this step differs from an earlier one, as far as that shows."""
        if len(self.vocabularies) == len(old.vocabularies) and _unmatched(
            [*old.vocabularies], [*self.vocabularies]
        ):
            return "vocabulary in its step"
        if self.versions != old.versions:
            return None
        if self.conditions == old.conditions and self.batch_sizes == old.batch_sizes:
            return self._other_op(old) or self._other_constant(old)
        for name in sorted({*self.functions} ^ {*old.functions}):
            return f"step ({name} is used only {'here' if name in self.functions else 'there'})"
        there, here = _unmatched(old.floats, self.floats), _unmatched(self.floats, old.floats)
        if self.batch_sizes != old.batch_sizes:
            there, here = (
                [x for x in there if not _scales_with(x, old.batch_sizes, here, self.batch_sizes)],
                [x for x in here if not _scales_with(x, self.batch_sizes, there, old.batch_sizes)],
            )
        if there or here:
            return f"constant in its step ({_text(*there[:1])} there, {_text(*here[:1])} here)"
        return None

    def _other_op(self, old: "TracedStep") -> str | None:
        for name in sorted(self.ops | old.ops, key=lambda op: op in self.ops and op in old.ops):
            there, here = old.ops.get(name, 0), self.ops.get(name, 0)
            if there != here:
                return f"step (of the op {name} it has {there} there, and {here} here)"
        return None

    def _other_constant(self, old: "TracedStep") -> str | None:
        pairs = itertools.zip_longest(old.constants, self.constants, self.places)
        for there, here, place in pairs:
            if not _are_close(there, here):
                where = repr(place) if place else "its step"
                return f"constant in {where} ({_text(there)} there, {_text(here)} here)"
        return None


def summary_of(value: np.ndarray, is_float: bool) -> Summary:
    """Returns a constant's summary. An array of equal floats is summarised as that float."""
    if not is_float:
        if value.size <= 8 and value.dtype != object:
            return str(value.tolist())
        contents = b"\0".join(value.flat) if value.dtype == object else value.tobytes()
        return f"{value.size} values with the checksum {zlib.crc32(contents):08x}"
    numbers = np.nan_to_num(value.astype(np.float64).ravel(), nan=3e38, posinf=2e38, neginf=-2e38)
    if not numbers.size or (numbers == numbers[0]).all():
        return float(numbers[0]) if numbers.size else 0.0
    # The weights make the order count, and the logarithm keeps a huge value from hiding the rest.
    weights, sizes = 2 + np.cos(np.arange(numbers.size)), np.log1p(np.abs(numbers))
    return [numbers.size, float(weights @ sizes), float(weights @ (sizes * (2 + np.sign(numbers))))]


def _are_close(first: Summary | None, second: Summary | None) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return first[0] == second[0] and all(map(_are_close, first[1:], second[1:]))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_TOLERANCE)
    return first == second


def _unmatched(values: list[Summary], others: list[Summary]) -> list[Summary]:
    """Returns those of `values` that are left when each of `others` has taken an equal one."""
    left = list(values)
    for other in others:
        if (at := next((i for i, x in enumerate(left) if _are_close(x, other)), None)) is not None:
            del left[at]
    return left


def _scales_with(
    value: Summary, sizes: list[int], others: list[Summary], theirs: list[int]
) -> bool:
    """Tells whether a constant differs from one of `others` only as the batch sizes do."""
    if not isinstance(value, float):
        return isinstance(value, list) and any(value[0] % size == 0 for size in sizes)
    for size, their_size in zip(sizes, theirs, strict=False):
        for form in (float, math.sqrt, lambda n: n - 1, lambda n: n * n):
            ratio = (
                form(their_size) / form(size) if min(size, their_size) > 1 else their_size / size
            )
            if any(_are_close(x, y) for x in others for y in (value * ratio, value / ratio)):
                return True
    return any(_are_close(value, x) for size in sizes for x in (float(size), 1 / size))


def _text(value: Summary | None = None) -> str:
    if isinstance(value, list):
        return f"{value[0]} floats with the checksum {value[2]:.6g}"
    return f"{value:.6g}" if isinstance(value, float) else value or "none"
