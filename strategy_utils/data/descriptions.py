"""Hashes of what a `tf.data` pipeline holds, by which workers and runs compare their data."""

import functools
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import graph_contents
from strategy_utils._compat.dataset_functions import PYTHON_OPS
from strategy_utils._compat.datasets import Stage, data_arguments, kind_of, seeds_of
from strategy_utils.data import batches, hashes, pipelines
from strategy_utils.data.fingerprints import Fingerprint

_READS_FILES = PYTHON_OPS | {
    "ReadFile",
    "TFRecordDataset",
    "TFRecordDatasetV2",
    "TextLineDataset",
    "FixedLengthRecordDataset",
    "FixedLengthRecordDatasetV2",
    "CSVDataset",
    "CSVDatasetV2",
}
_KEEPS_EXAMPLES = {"Shuffle", "ShuffleAndRepeat", "Repeat", "Cache", "Unbatch", "Rebatch"}
_KEEPS_EXAMPLES |= pipelines.BATCHES | pipelines.PASSING | {"DenseToSparseBatch"}
_KEEPS_PLACES = pipelines.MAPS | pipelines.PASSING | {"Cache"}

# What stands for the seeds of an unseeded shuffle, which TensorFlow does not show.
_tokens: "weakref.WeakKeyDictionary[tf.data.Dataset, int]" = weakref.WeakKeyDictionary()


class Description:
    """Hashes one pipeline, in ways that do not depend on the folder that holds its files."""

    def __init__(self, pipeline: Stage) -> None:
        self.pipeline = pipeline
        op_types, kinds = pipelines.op_types_in(pipeline), pipelines.kinds_in(pipeline)
        self.may_read_files = bool(op_types & _READS_FILES) or "Csv" in kinds
        self._files: dict[Any, hashes.Files] = {}
        self.rows = functools.cache(self._rows)
        self._of_stage = functools.cache(self._hash_of_stage)

    def stages(self) -> dict[str, str]:
        """Returns a hash for each stage, whatever its seeds and the order of its arrays' rows."""
        numbered = enumerate(self.pipeline.walk(), 1)
        return {f"stage {number} ({x.kind})": self._of_stage(x) for number, x in numbered}

    def layout(self, last: Stage) -> str:
        """Returns a hash of the stages up to `last` that decide which examples come, and where."""
        return hashes.short([self._of_stage(x) for x in last.walk() if x.kind not in _KEEPS_PLACES])

    def splits(self) -> dict[str, str]:
        """Returns a hash of each lasting order of which `take` or `skip` keeps a part.

        Such an order decides which examples are held out. Its key is a hash of what is ordered.
        """
        orders = {}
        for stage, later in pipelines.with_later_kinds(self.pipeline):
            if not pipelines.is_split_by(later):
                continue
            if (rows := self.rows(stage)) is not None:
                orders[self.layout(stage)] = hashes.short(hashes.in_order(rows))
            elif stage.kind == "Shuffle" and ("Cache" in later or not pipelines.reshuffles(stage)):
                token = _tokens.setdefault(stage.dataset, secrets.randbits(62))
                seeds = seeds_of(stage.dataset)
                orders[self.layout(stage)] = hashes.short(token if seeds == [0, 0] else seeds)
        return orders

    def tables(self) -> list[int]:
        """Returns a hash of the entries of each lookup table in the pipeline's functions."""
        tables = (
            graph_contents.table_entries(handle, function.nodes)
            for function in pipelines.functions_in(self.pipeline)
            for handle in function.captured
            if handle.dtype == tf.resource
        )
        return sorted({hashes.in_any_order(hashes.of_rows(table)) for table in tables if table})

    def files(self) -> list[hashes.Files]:
        """Returns the lists of files that the pipeline's arrays and constants name."""
        self.stages()
        return [files for files in self._files.values() if files.sample]

    def fingerprint(
        self, scope: str, older_code: Callable[[Stage], list[Any]] | None = None
    ) -> Fingerprint | None:
        """Returns a hash of the data, without the stages that only order, group or buffer it.

        With `older_code`, which hashes a stage's functions, it is the one that format 3 stored.
        """
        rows, samples, stages = [], list[int](), list[Any]()
        for stage in self.pipeline.walk():
            if pipelines.is_opaque(stage):
                return None
            if stage.kind == "TensorSlice" and (hashed := self.rows(stage)) is not None:
                rows.append(hashed)
                samples += [self.named(part)[1] for part in _tensors(stage)]
            elif code := (older_code or self._code)(stage):
                stages += code
            elif stage.kind not in _KEEPS_EXAMPLES and not pipelines.is_count(stage):
                stages += [kind_of(stage.dataset), *self._arguments(stage, bool(older_code))]
        stages += [] if older_code else self.splits().values()
        fingerprint = Fingerprint.of(
            "dataset", rows, scope, hashes.short(samples), hashes.short(stages)
        )
        sample = {name: held for each in self.files() for name, held in each.sample.items()}
        return fingerprint.of_files(sample, self._read_file)

    def _read_file(self, name: str) -> list[int] | None:
        return hashes.of_file(self._paths[name]) if name in self._paths else None

    @functools.cached_property
    def _paths(self) -> dict[str, bytes]:
        return {name: path for each in self.files() for name, path in each.by_hash().items()}

    def _rows(self, stage: Stage) -> np.ndarray | None:
        """Returns a hash of each row of a stage that holds dense arrays.

        A permutation held as one tensor, as by Keras's time series, counts as such an array.
        """
        parts = _tensors(stage)
        if stage.kind == "Tensor" and len(parts) == 1 and parts[0].dtype.is_integer:
            is_permutation = parts[0].shape.rank == 1 and _are_distinct(parts[0].numpy())
            return hashes.of_rows(parts) if is_permutation else None
        if stage.kind != "TensorSlice" or any(part.dtype == tf.variant for part in parts):
            return None
        return hashes.of_rows([self.named(part)[0] for part in parts])

    def _hash_of_stage(self, stage: Stage) -> str:
        return hashes.short([stage.kind, *self._arguments(stage), *self._code(stage)])

    def _arguments(self, stage: Stage, is_format_3: bool = False) -> Iterator[Any]:
        if any(isinstance(spec, tf.data.DatasetSpec) for spec in batches.leaves(stage.spec)):
            return
        for name, parts in sorted(data_arguments(stage.dataset).items()):
            if name == "tensors" and not is_format_3 and (rows := self.rows(stage)) is not None:
                yield name, [self.named(part)[1] for part in parts], hashes.in_any_order(rows)
            else:
                yield name, [self.of_tensor(x) if tf.is_tensor(x) else x for x in parts]

    def _code(self, stage: Stage) -> list[Any]:
        """Returns the ops of the stage's functions, and the values that those compute with."""
        code: list[Any] = []
        for function in stage.functions.values():
            values = [*map(graph_contents.value_of, function.constants())]
            values += [x for x in function.captured if x.dtype not in (tf.resource, tf.variant)]
            code += [sorted(node.op for node in function.nodes), self.of_tensors(values)]
        return code

    def of_tensors(self, values: list[Any]) -> list[int]:
        """Returns the sorted hashes of those values that are not None."""
        with tf.device("/device:CPU:0"):
            return sorted(self.of_tensor(tf.convert_to_tensor(x)) for x in values if x is not None)

    def of_tensor(self, tensor: tf.Tensor) -> int:
        if tensor.dtype == tf.variant:
            return hashes.of_values(tf.io.serialize_tensor(tensor))
        names, sample = self.named(tensor)
        return hash((hashes.of_values(names), sample))

    def named(self, tensor: tf.Tensor) -> tuple[tf.Tensor, int]:
        """Returns the tensor with paths made relative, and a hash of a sample of those files."""
        if not self.may_read_files or tensor.dtype != tf.string or not tensor.shape.num_elements():
            return tensor, 0
        if tensor.ref() not in self._files:
            paths = np.ravel(np.asarray(tensor.numpy(), object)).tolist()
            self._files[tensor.ref()] = hashes.Files.of(paths)
        files = self._files[tensor.ref()]
        return tf.constant(files.names, shape=tensor.shape), files.digest()


def _tensors(stage: Stage) -> list[tf.Tensor]:
    return data_arguments(stage.dataset).get("tensors", [])


def _are_distinct(values: np.ndarray) -> bool:
    return len(np.unique(values)) == len(values)
