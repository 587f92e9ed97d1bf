"""Summarises a model's lookup tables. A checkpoint does not hold them, but must fit them."""

import zlib

import numpy as np
import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Model
from strategy_utils.data import hashes
from strategy_utils.training.consistency.settings import described_layers

_FIXED_TABLES = (tf.lookup.StaticHashTable, tf.lookup.StaticVocabularyTable)


def summaries(model: Model) -> dict[str, str]:
    """Returns the size and checksum of the filled tables of each layer that has one."""
    found = {}
    for number, layer in enumerate([model, *described_layers(model)]):
        tables = [x for x in keras_compat.own_attributes(layer) if isinstance(x, _FIXED_TABLES)]
        entries = [_entry_hashes(table) for table in tables if table.size()]
        if entries:
            joined = np.concatenate(entries)
            name = f"layer {number} ({type(layer).__name__})"
            found[name] = f"{len(joined)} entries with the checksum {zlib.crc32(joined.data):08x}"
    return found


def difference(there: dict[str, str], here: dict[str, str]) -> str | None:
    """Names a layer whose tables differ in two results of `summaries`."""
    for name, summary in there.items():
        if here.get(name, summary) != summary:
            return (
                f"the vocabulary of {name} differs ({summary} there, {here[name]} here). A "
                "checkpoint holds no vocabulary, so give the layer the one that it was trained with"
            )
    return None


def _entry_hashes(table: tf.lookup.StaticHashTable) -> np.ndarray:
    with tf.device("/device:CPU:0"):
        entries = tf.raw_ops.LookupTableExportV2(
            table_handle=table.resource_handle, Tkeys=table.key_dtype, Tvalues=table.value_dtype
        )
    return np.sort(hashes.of_rows(entries))
