"""What a checkpoint keeps of its data, to tell the same data from grown and from other data."""

import base64
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_MOST_NAMES = 1 << 17  # Their hashes add 1.4 MB to a checkpoint.
_STORED = ("kind", "scope", "total", "count", "files", "stages", "parts", "names", "contents")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Identifies a call's data. Shuffling its rows, or repeating them all, does not change it.

    Attributes:
        kind: "arrays" or "dataset".
        scope: Fingerprints of one kind can be compared only within one scope.
        total, count: The sum of a hash of each row in memory or file name, and their number.
        files: A hash of what some of the files hold.
        stages: A hash of what a pipeline does with its rows.
        parts: The total and count of each of a pipeline's arrays. Format 3 has none.
        names: For data in files, every hash, as text. No hash of a single example is stored.
        contents: For the files in the sample, a hash of what each holds, by a hash of its name.
        rows: Every hash, for each of the arrays. This and what follows is not stored.
        read_file: Returns what `contents` would have for any file of the data.
        as_format_3: Returns the fingerprint as format 3 computed it, where that differs.
    """

    kind: str
    scope: str
    total: int
    count: int
    files: str
    stages: str
    parts: list[list[int]] | None = None
    names: str | None = None
    contents: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    rows: Sequence[np.ndarray] = ()
    read_file: Callable[[str], list[int] | None] = lambda name: None
    as_format_3: Callable[[], "Fingerprint | None"] | None = None

    @classmethod
    def of(
        cls,
        kind: str,
        rows: np.ndarray | list[np.ndarray],
        scope: str = "",
        files: str = "",
        stages: str = "",
    ) -> "Fingerprint":
        """Returns the fingerprint of the 64-bit hashes of one array's rows, or of several."""
        rows = rows if isinstance(rows, list) else [rows]
        parts = [[int(np.sum(_terms(each), dtype=np.uint64)), len(each)] for each in rows]
        total, count = sum(part[0] for part in parts), sum(part[1] for part in parts)
        return cls(kind, scope, total, count, files, stages, parts, rows=rows)

    def of_files(
        self, contents: dict[str, list[int]], read_file: Callable[[str], list[int] | None]
    ) -> "Fingerprint":
        """Returns the fingerprint with what is known of the files that its rows name, if any."""
        names = None
        if contents and self.count <= _MOST_NAMES:
            names = base64.b64encode(np.sort(_joined(self.rows)).astype("<u8").tobytes()).decode()
        return dataclasses.replace(self, names=names, contents=contents, read_file=read_file)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Fingerprint":
        return cls(**{name: state[name] for name in _STORED if name in state})

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    def differs_from(self, then: "Fingerprint") -> bool:
        now = self._comparable_with(then)
        if now.kind != then.kind:
            return True
        has_same_rows = now.total * then.count == then.total * now.count
        is_same = has_same_rows and (now.files, now.stages) == (then.files, then.stages)
        return now.scope == then.scope and not is_same

    def has_grown_from(self, then: "Fingerprint") -> bool:
        """Tells whether there are more rows, and every earlier one is shown to remain.

        Files may have been added anywhere. Rows in memory must have stayed together.
        """
        now = self._comparable_with(then)
        if (now.kind, now.stages) != (then.kind, then.stages) or now.count <= then.count:
            return False
        if then.parts is None:
            return now.files == then.files and _has_run(_joined(now.rows), then.total, then.count)
        if any(now.read_file(name) != held for name, held in then.contents.items()):
            return False
        if then.names is not None:
            return _holds(_joined(now.rows), np.frombuffer(base64.b64decode(then.names), "<u8"))
        pairs = zip(now.rows, then.parts, strict=False)
        return len(now.rows) == len(then.parts) and all(_has_run(x, *part) for x, part in pairs)

    def _comparable_with(self, then: "Fingerprint") -> "Fingerprint":
        return (then.parts is None and self.as_format_3 and self.as_format_3()) or self


def _terms(rows: np.ndarray) -> np.ndarray:
    low, high = rows & np.uint64(0xFFFFFFFF), rows >> np.uint64(32)
    return (low * (high | np.uint64(1))) >> np.uint64(32)


def _joined(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint64), *rows])


def _has_run(rows: np.ndarray, total: int, count: int) -> bool:
    """Tells whether some `count` rows that follow each other have this total."""
    sums = _joined([np.zeros(1, np.uint64), np.cumsum(_terms(rows), dtype=np.uint64)])
    return count <= len(rows) and np.uint64(total) in sums[count:] - sums[: len(sums) - count]


def _holds(rows: np.ndarray, earlier: np.ndarray) -> bool:
    """Tells whether `rows` has each of `earlier`, at least as often."""
    values, counts = np.unique(earlier, return_counts=True)
    first, last = (np.searchsorted(np.sort(rows), values, side) for side in ("left", "right"))
    return bool((last - first >= counts).all())
