"""Reads a text file as blocks of lines, whatever its byte-order mark and line ends."""

import io
import json
from collections.abc import Iterator

from strategy_utils.errors import InputError
from strategy_utils.ranking.formats.input_files import InputFile
from strategy_utils.ranking.limits import MAX_LINE_BYTES

BLOCK_BYTES = 2 << 20

LineBlocks = Iterator[tuple[int, list[bytes]]]


def read_lines(file: InputFile) -> LineBlocks:
    """Yields a line number and the lines from there on, in UTF-8.

    A block that ends with a newline ends with an empty line, which the next block counts again.
    Bytes that are not UTF-8 pass through, so that comments may be in any encoding.
    """
    number = 1
    with io.TextIOWrapper(file.stream, json.detect_encoding(file.head), "surrogateescape") as text:
        while block := text.read(BLOCK_BYTES):
            if not block.endswith("\n"):
                block += text.readline(MAX_LINE_BYTES + 1)
            # Joined files have a byte-order mark at the start of each.
            block = block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
            lines = block.encode(errors="surrogateescape").split(b"\n")
            for offset, line in enumerate(lines):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(
                        f"{file.path}, line {number + offset}: the line is longer than the limit "
                        f"of {MAX_LINE_BYTES >> 20} MiB. Is this a text file of a document a line?"
                    )
            yield number, lines
            number += len(lines) - 1
