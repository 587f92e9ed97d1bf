"""Reads the records of a TFRecord file with TensorFlow's reader."""

import inspect
import io
import itertools
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils.errors import InputError
from strategy_utils.ranking.formats.input_files import InputFile
from strategy_utils.ranking.limits import MAX_RECORD_BYTES

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4  # One follows the length, and one the record.


def read_records(file: InputFile) -> Iterator[tuple[int, bytes]]:
    """Yields each record with its number, from 1.

    TensorFlow's reader takes whatever memory a length asks for, and takes a file that is cut in a
    length for whole. So each length is looked at first. `TFRecordDataset` would start TensorFlow's
    runtime, after which devices and multi-worker strategies can no longer be set up.
    """
    iterate = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)  # Without its deprecation notice.
    records = iterate(file.path, "GZIP" if file.gzipped else None)
    for number in itertools.count(1):
        if not (length := file.stream.read(_LENGTH_BYTES)):
            return
        where = f"{file.path}, record {number}"
        if (size := int.from_bytes(length, "little")) > MAX_RECORD_BYTES:
            raise InputError(
                f"{where}: the record is corrupt or too large: its {size:,} bytes are above the "
                f"limit of {MAX_RECORD_BYTES >> 20} MiB."
            )
        try:
            record = next(records)
        except (tf.errors.DataLossError, StopIteration) as error:
            cause = "the file is cut short in this record"
            if "corrupted" in str(error):
                cause = "the record is corrupt: it fails its checksum"
            raise InputError(f"{where}: {cause}. Copy or write the file again.") from None
        except tf.errors.OpError as error:
            raise InputError(f"{where} cannot be read: {error.message}.") from None
        file.stream.seek(size + 2 * _CHECKSUM_BYTES, io.SEEK_CUR)
        yield number, record
