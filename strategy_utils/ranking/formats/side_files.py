"""Reads LightGBM's and XGBoost's side files of list sizes, weights and positions."""

import array
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from strategy_utils.errors import InputError
from strategy_utils.ranking.formats import input_files
from strategy_utils.ranking.formats.blocks import QueryKey, checked_positions, checked_weights
from strategy_utils.ranking.formats.letor_pairs import quote_token
from strategy_utils.ranking.formats.lines import read_lines
from strategy_utils.ranking.limits import MAX_LIST_SIZE


class SideFile:
    """Hands out the query of each document of a data file."""

    def __init__(self, path: str, data_path: str) -> None:
        self.path = path
        self._data_path = data_path
        self.sizes = list(_read_sizes(path))
        self._documents = 0
        self._queries = itertools.chain.from_iterable(
            itertools.repeat((data_path, number), size) for number, size in enumerate(self.sizes)
        )

    @classmethod
    def beside(cls, data_path: str) -> "SideFile | None":
        """Opens the `.query` or `.group` file of `data_path`, if it has one."""
        path = input_files.side_file(data_path, ".query", ".group")
        return cls(path, data_path) if path else None

    def take(self, count: int) -> list[QueryKey]:
        """Returns the queries of the next `count` documents, or fewer if the sizes run out."""
        self._documents += count
        return list(itertools.islice(self._queries, count))

    def check_total(self) -> None:
        """Refuses sizes that do not add up to the number of documents taken."""
        if sum(self.sizes) != self._documents:
            raise InputError(
                f"{self.path}: the list sizes add up to {sum(self.sizes)}, but {self._data_path} "
                f"has {self._documents} documents. Is one of them cut short, or out of date?"
            )


def read_weights(path: str, owners: np.ndarray) -> np.ndarray:
    """Reads a weight for each document, whose queries are `owners`.

    The file has one for each document, as LightGBM's do, or for each list, as XGBoost's do.
    """
    values, lines = read_numbers(path)
    weights = checked_weights(values, lambda row: f"{path}, line {lines[row]}")
    if len(weights) == len(owners):
        return weights
    _, firsts, lists = np.unique(owners, return_index=True, return_inverse=True)
    if len(weights) != len(firsts):
        raise InputError(
            f"{path} has {len(weights)} weights, for {len(owners)} documents in {len(firsts)} "
            "lists. Give one for each document, or one for each list."
        )
    return weights[firsts.argsort().argsort()][lists]


def read_positions(path: str, documents: int) -> np.ndarray:
    """Reads the position at which each of a file's `documents` was shown."""
    values, lines = read_numbers(path)
    if len(values) != documents:
        raise InputError(
            f"{path} has {len(values)} positions, for {documents} documents. Give one for each."
        )
    return checked_positions(values, lambda row: f"{path}, line {lines[row]}")


def read_numbers(path: str) -> tuple[np.ndarray, Sequence[int]]:
    """Reads one number a line. Returns the numbers, NaN for other text, and their line numbers."""
    values, lines = array.array("d"), array.array("i")
    for number, token in _tokens(path):
        lines.append(number)
        try:
            values.append(float(token))
        except ValueError:
            values.append(math.nan)
    return np.asarray(values), lines


def _tokens(path: str) -> Iterator[tuple[int, bytes]]:
    with input_files.open_input(path) as file:
        for first, lines in read_lines(file):
            for number, line in enumerate(lines, first):
                if token := line.partition(b"#")[0].strip():
                    yield number, token


def _read_sizes(path: str) -> Iterator[int]:
    for number, token in _tokens(path):
        digits, _, decimals = token.partition(b".")
        size = int(digits) if digits.isdigit() and len(digits) < 19 else 0
        # "1.000" may mean a thousand, so only the "12.0" of a float column is whole.
        if decimals not in (b"", b"0") or not 0 < size <= MAX_LIST_SIZE:
            raise InputError(
                f"{path}, line {number}: {quote_token(token)} is not a list size. Each line "
                f"holds one whole number, from 1 to the limit of {MAX_LIST_SIZE:,}."
            )
        yield size
