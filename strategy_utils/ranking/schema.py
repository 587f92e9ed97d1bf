"""Describes a model's columns, for the readers, the model and the export alike."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from strategy_utils.errors import UsageError

Json = dict[str, Any]  # Plain values, as in a stored file or a report.

# The fields that flags of the same names set.
ROLES = (
    "query_column",
    "label_column",
    "id_column",
    "weight_column",
    "position_column",
    "categorical_columns",
    "text_columns",
    "tag_columns",
    "ignore_columns",
)
QUERY_SCOPES = ("all", "file")
TAG_SEPARATORS = "[,;|]"  # A regular expression.
_KEYS = ("query_column", "id_column")
_ALSO_FOR_KEYS = ("categorical_columns", "text_columns", "tag_columns", "ignore_columns")


def fold_name(name: str) -> str:
    """Strips a column's name and folds its case, so that two spellings of it are equal."""
    return name.strip().casefold()


@dataclasses.dataclass(frozen=True)
class Schema:
    """Describes a data set's columns. Numeric features are the numbered, then the named ones.

    Attributes:
      count: How many numbered features there are. In ELWC, feature N is called `prefix` + N.
      first_index: The number of the first, 0 or 1.
      named: The name and width of each other numeric feature of a table or of ELWC records.
      prefix: What the names of numbered ELWC features start with.
      label: The name of the ELWC label.
      selected: Whether `num_features` chose the columns, so that others are left out on purpose.
      query_column: In a table, rows with one value here form a list.
      label_column: A table's label.
      id_column: Names the document.
      weight_column: Each document's weight in training.
      position_column: Where the document was shown.
      categorical_columns: Features that hold one id or category.
      text_columns: Features that hold words.
      tag_columns: Features that hold several categories.
      ignore_columns: The columns that are left out on purpose.
      query_scope: Whether a query's id holds across "all" files or within its "file", if known.
      left_out: What else the training data had, which a request may therefore have too.
      twins: The folded names that the training data had in several letter cases.
      is_verbatim: Whether cells are read as the weights of a model of format 3 or earlier need
        them: no cell is a list, no backslash escapes a quote, and Unicode forms are told apart.
    """

    count: int
    first_index: int = 1
    named: tuple[tuple[str, int], ...] = ()
    prefix: str = "custom_features_"
    label: str = "utility"
    selected: bool = False
    query_column: str | None = "qid"
    label_column: str | None = "label"
    id_column: str | None = None
    weight_column: str | None = None
    position_column: str | None = None
    categorical_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    tag_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    query_scope: str | None = None
    left_out: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    twins: tuple[str, ...] = ()
    is_verbatim: bool = False

    @property
    def width(self) -> int:
        """Returns the number of numeric columns."""
        return self.count + sum(width for _, width in self.named)

    @property
    def features(self) -> tuple[tuple[str, int], ...]:
        """Returns each numeric feature's name and width, in the order of the columns."""
        indices = range(self.first_index, self.first_index + self.count)
        return tuple((f"{self.prefix}{index}", 1) for index in indices) + self.named

    @property
    def spans(self) -> dict[str, range]:
        """Returns each numeric feature's columns."""
        spans, start = {}, 0
        for name, width in self.features:
            spans[name], start = range(start, start + width), start + width
        return spans

    @property
    def strings(self) -> tuple[str, ...]:
        """Returns the features that are kept as text."""
        return self.categorical_columns + self.text_columns + self.tag_columns

    @property
    def roles(self) -> list[tuple[str, str]]:
        """Returns each of `ROLES` with each column that it names."""
        values = ((role, getattr(self, role) or ()) for role in ROLES)
        return [(r, n) for r, v in values for n in ([v] if isinstance(v, str) else v)]

    def key(self, name: str) -> str:
        """Returns what all spellings of one column share. Letter case tells only `twins` apart."""
        return name.strip() if fold_name(name) in self.twins else fold_name(name)

    def check_roles(self, key: Callable[[str], str] = str.strip) -> None:
        """Refuses a column with two roles that exclude each other. `key` identifies a column."""
        seen: dict[str, str] = {}
        for role, name in self.roles:
            earlier = seen.get(key(name))
            if earlier and not (earlier in _KEYS and role in _ALSO_FOR_KEYS):
                raise UsageError(
                    f"The column {name!r} is named by --{earlier} and again by "
                    f"--{role}. Give it one role."
                )
            seen[key(name)] = role

    def without(self, *roles: str) -> "Schema":
        """Returns a schema that ignores the columns with these roles, which may then be absent."""
        names = tuple(name for role, name in self.roles if role in roles)
        unset: Json = dict.fromkeys(roles)
        return dataclasses.replace(self, ignore_columns=self.ignore_columns + names, **unset)

    def to_json(self) -> Json:
        """Returns plain values, equal to themselves after a trip through JSON."""
        return {name: _nested(value, list) for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, fields: Json) -> "Schema":
        return cls(**{name: _nested(value, tuple) for name, value in fields.items()})


def _nested(value: Any, kind: type) -> Any:
    is_sequence = isinstance(value, (list, tuple))
    return kind(_nested(item, kind) for item in value) if is_sequence else value


def join_first(names: Sequence[str], most: int) -> str:
    """Joins at most `most` of `names` with commas, for a message."""
    return ", ".join(names if len(names) <= most else [*names[:most], "..."])
