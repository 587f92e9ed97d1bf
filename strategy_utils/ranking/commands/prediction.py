"""Implements `strategy-utils predict`, which scores files with an export."""

import contextlib
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import TextIO

import numpy as np
import tensorflow as tf

from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.outputs import output_path
from strategy_utils.ranking.data import Lists, read_lists
from strategy_utils.ranking.formats import input_files
from strategy_utils.ranking.formats.input_files import Input, is_pattern
from strategy_utils.ranking.serving.exporter import Exporter
from strategy_utils.ranking.serving.stored_export import StoredExport


def score_lists(model: StoredExport | Exporter, lists: Lists) -> np.ndarray:
    """Returns each document's score, in the order of `lists`. No list is split between calls."""
    scores = np.empty(len(lists.labels), np.float32)
    starts = [start for start, _ in lists.ranges(max(len(model.columns), 64))]
    starts = np.unique(lists.starts[np.searchsorted(lists.starts, starts, "right") - 1]).tolist()
    for start, stop in itertools.pairwise([*starts, len(scores)]):
        cells = list(map(tf.constant, lists.cells(start, stop - start).values()))
        scores[start:stop] = model.score(lists.rows(start, stop - start, model.columns), cells)
    return scores


def score_files(
    model_dir: str, input_pattern: Input, output: str | None, output_format: str
) -> np.ndarray:
    """Returns the scores in input order, and writes them one a line or as a "trec" run."""
    export = StoredExport(model_dir)
    if output is not None:
        check_output("--output", output, input_pattern)
    unneeded = ["weight_column", "position_column"]
    if output_format != "trec":
        unneeded += ["query_column", "id_column"]
    schema = export.schema.without(*unneeded)
    lists = read_lists(
        input_pattern, schema=schema, require_labels=False, allow_counts=True, side_files=()
    )
    export.check(lists, "the input")
    scores = score_lists(export, lists)
    in_order = scores if lists.order is None else scores[np.argsort(lists.order)]
    if output is not None:
        is_run = output_format == "trec"
        lines = trec_lines(lists, scores) if is_run else (f"{s:.9g}\n" for s in in_order)
        with open_output("--output", output) as file:
            while block := "".join(itertools.islice(lines, 10_000)):
                file.write(block)
        log.info("Scored %d documents into %s.", len(scores), output)
    return in_order


def check_output(flag: str, output: str, *inputs: Input) -> None:
    """Refuses to write over a folder, or over a file among the patterns of `inputs`."""
    try:
        if tf.io.gfile.isdir(output):
            raise UsageError(f"{flag}={output} is a folder. Give a file name.")
    except tf.errors.OpError as error:
        raise UsageError(f"{flag}={output} cannot be opened: {error.message}") from None
    for pattern in filter(is_pattern, inputs):
        for path in input_files.find_files(os.fspath(pattern)):
            names = [path, *input_files.side_file_names(path)]
            if os.path.realpath(output) in map(os.path.realpath, names):
                raise UsageError(f"{flag}={output} is one of the input files. Give another name.")


@contextlib.contextmanager
def open_output(flag: str, output: str) -> Iterator[TextIO]:
    """Opens a file, to replace it whole. A link, pipe or device like /dev/stdout is written to."""
    try:
        if os.path.islink(output) or (os.path.exists(output) and not os.path.isfile(output)):
            with open(output, "w", encoding="utf-8") as stream:
                yield stream
        else:
            with output_path(output, None) as path, tf.io.gfile.GFile(path, "w") as file:
                yield file
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "message", error)
        raise UsageError(f"{flag}={output} cannot be written: {cause}") from None


def trec_lines(lists: Lists, scores: np.ndarray) -> Iterator[str]:
    """Yields `query Q0 document rank score tag`, best first, with spaces in ids percent-encoded.

    Evaluators ignore the rank and break ties by document name. So a tied score is lowered by the
    smallest float32 step, which makes them see the ranks as written. A run may name a document
    once for each query, so one that a list repeats is written at its best rank alone.
    """
    names, repeats = map(_one_word, lists.document_ids()), 0
    for query, start, size in zip(lists.query_ids, lists.starts, lists.sizes, strict=True):
        list_scores, documents = scores[start : start + size], list(itertools.islice(names, size))
        query, score = _one_word(query), np.float32(np.inf)
        best: dict[str, np.float32] = {}
        for place in np.argsort(-list_scores, kind="stable"):
            best.setdefault(documents[place], list_scores[place])
        repeats += size - len(best)
        for rank, (document, highest) in enumerate(best.items(), 1):
            score = min(highest, np.nextafter(score, np.float32(-np.inf)))
            yield f"{query} Q0 {document} {rank} {score:.9g} strategy_utils\n"
    if repeats:
        log.warning(
            "%d rows repeat a document of their query. A TREC run may hold each pair once, so it "
            "has only the one with the best score. To keep all, give each row an id of its own.",
            repeats,
        )


def _one_word(name: str) -> str:
    return re.sub(r"\s", lambda space: urllib.parse.quote(space[0]), name)
