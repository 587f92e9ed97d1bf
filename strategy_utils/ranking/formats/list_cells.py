"""Describes, as regular expressions, the ways in which programs write a list into one cell.

An export matches them with TensorFlow and the readers with polars, so they use only what both have.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from strategy_utils.ranking.schema import TAG_SEPARATORS

_GAP = r"[ \t\r\n\xa0]"
_COMMA = f"{_GAP}*,{_GAP}*"
_DOUBLE_QUOTED = r'"((?:[^"\\]|\\.)*)"'
_QUOTED = rf"[ub]?(?:{_DOUBLE_QUOTED}|'((?:[^'\\]|\\.)*)')"
_SCALAR = r"(-?[0-9]+)\.?|(-?[0-9]*\.?[0-9]*e[-+]?[0-9]+|-?[0-9]*\.[0-9]+|[Tt]rue|[Ff]alse)"
_NUMPY_TYPE = r"(?:np\.[a-z0-9_]+\()?"
_LITERAL = rf"{_NUMPY_TYPE}(?:null|NULL|None|nan|NaN|<NA>|{_QUOTED}|{_SCALAR})\)?"


class Notation(NamedTuple):
    """Describes one way to write a list.

    Attributes:
      opening: What comes before the first item.
      item: An item, whose text is in one of its groups. A null is in none.
      separator: What comes between two items.
      closing: What comes after the last item.
      has_escapes: Whether a backslash starts an escape.
      needs_comma: Whether a cell without a comma is no such list.
    """

    opening: str
    item: str
    separator: str
    closing: str
    has_escapes: bool = True
    needs_comma: bool = False

    @property
    def cell(self) -> str:
        """Returns the pattern of a whole cell. Its first group holds the items."""
        first, further = f"(?:{self.item})", f"(?:(?:{self.separator})(?:{self.item}))"
        items = f"{first}(?:{further}+,?|,)" if self.needs_comma else f"(?:{first}{further}*,?)?"
        return f"(?s)^(?:{self.opening}){_GAP}*({items}){_GAP}*(?:{self.closing})$"


# A cell is read in the first of these that matches it.
NOTATIONS = (
    # JSON, Python and NumPy: ["a", "b"], ['a' 'b'] and array(['a', 'b'], dtype=object).
    Notation(r"(?:array\()?\[", _LITERAL, f"{_COMMA}|{_GAP}+", r"\](?:(?:,[^\]]*)?\))?"),
    # Python's tuples and sets: ('a', 'b') and (1,), and then {'a'} and set().
    Notation(r"[({]", _LITERAL, ", ", r"[)}]", needs_comma=True),
    Notation(r"(?:set)?\(|\{", rf"{_NUMPY_TYPE}{_QUOTED}\)?", ", ", r"[)}]"),
    # PostgreSQL: {a,"b c",NULL}.
    Notation(
        r"\{", rf"""NULL|{_DOUBLE_QUOTED}|([^ '",{{}}][^",{{}}]*|'[^ ",{{}}]*)""", _COMMA, r"\}"
    ),
    # Spark and DuckDB, which quote little or nothing: [a, b c].
    Notation(r"\[", rf"""null|NULL|{_QUOTED}|([^ '",\[\]{{(][^,\[\]]*)""", _COMMA, r"\]"),
    # polars escapes nothing. A Series has an item a line, and a cell is ["27" screen", "b"].
    Notation(
        r"shape: .*?\nSeries: [^\n]*\n\[", rf'null|"([^\n]*)"|{_SCALAR}', r"\n\t", r"\]", False
    ),
    Notation(r"\[", r'null|"([^"]*)"|"([^,]*)"', ", ", r"\]", False),
)
# NumPy, pandas and polars leave out the middle or the end of a long list.
SHORTENED = (
    rf"""(?s)^(?:array\()?\[(?:{_QUOTED}|[^'"])*{_GAP}(?:\.\.\.|…)(?:(?:{_GAP}|,).*)?\].*$"""
)
# A cell like this is meant as a list, so it is an error if no notation matches it.
MEANT_AS_LIST = (
    r"""(?s)^(?:array\(\[|shape: \(|\(['"].*,|[\[{][^\]}]*$|"""
    rf"""[\[{{]{_GAP}*(?:['"\[{{]|\(['"0-9]|np\.|array\()).*$"""
)
UNREADABLE = (
    "is a list that is cut short, shortened with dots, or not flat. Write all its tags, as JSON "
    'does: ["a", "b"].'
)
# How a list in any notation starts.
OPENING = r"^\s*(?:[\[({]|array\(|set\(|shape: )"


def join_tags(tags: Sequence[bytes], is_verbatim: bool) -> bytes:
    """Joins `tags` with bars, into a cell that no notation takes for a list."""
    cell = b"|".join(re.sub(TAG_SEPARATORS.encode(), b" ", tag) for tag in tags)
    return b"|" + cell if not is_verbatim and re.match(OPENING.encode(), cell) else cell


def classify(cells: Sequence[bytes]) -> pl.DataFrame:
    """Tabulates "is_list", "is_empty" and "is_broken" of each distinct cell that opens a list."""
    distinct = list(filter(re.compile(OPENING.encode()).match, dict.fromkeys(cells)))
    columns = {"cell": distinct, "text": [cell.decode(errors="replace") for cell in distinct]}
    text = pl.col("text").str.strip_chars()
    is_list = text.str.contains("|".join(f"(?:{notation.cell})" for notation in NOTATIONS))
    return pl.DataFrame(columns, {"cell": pl.Binary, "text": pl.String}).with_columns(
        is_list=is_list,
        is_empty=text.is_in(["[]", "{}", "()", "set()"]),
        is_broken=text.str.contains(SHORTENED) | (text.str.contains(MEANT_AS_LIST) & ~is_list),
    )
