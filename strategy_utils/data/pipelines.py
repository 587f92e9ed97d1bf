"""What a `tf.data` pipeline shows of itself without being read."""

import functools
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import datasets as dataset_compat
from strategy_utils._compat import graph_contents
from strategy_utils._compat.datasets import functions_of, kind_of
from strategy_utils._compat.graph_contents import Node
from strategy_utils.data import batches, hashes
from strategy_utils.data.sources import Examples

_DRAWS = re.compile(
    r"(?!Stateless).*(Random|Rng|Multinomial|TruncatedNormal|Sample|Shuffle)|Assign.*Variable"
)
_READS_FILES = re.compile(r"ReadFile|(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset|.*PyFunc")
_KEEPS_EXAMPLES = re.compile(r"[Bb]atch|Shuffle|Repeat|Prefetch|Cache|Options|AssertCardinality")
_READABLE_SOURCES = ("TensorSlice", "Tensor", "SparseTensorSlice", "Range", "Random", "List", "Csv")


class Pipeline:
    """A dataset, as its stages."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.stages = list(dataset_compat.stages(dataset))

    @functools.cached_property
    def op_types(self) -> set[str]:
        """Those in its functions."""
        return {node.op for nodes in self._nodes for node in nodes}

    @property
    def runs_python(self) -> bool:
        return any("PyFunc" in kind for kind in self.op_types)

    @property
    def reads_variables(self) -> bool:
        return not self.op_types.isdisjoint({"ReadVariableOp", "ResourceGather"})

    @property
    def shuffle_seeds(self) -> list[list[int]]:
        """[0, 0] for an unseeded shuffle."""
        return list(filter(None, map(dataset_compat.shuffle_seeds, self.stages)))

    @property
    def shuffles(self) -> bool:
        """Whether the order of a pass may depend on how often it has been read."""
        return any(kind_of(stage).startswith(("Shuffle", "Random")) for stage in self.stages)

    @property
    def is_random(self) -> bool:
        """Whether two processes may get other batches, even if its stages have the same seeds."""
        draws = any(map(_DRAWS.match, self.op_types))
        reorders = any(map(dataset_compat.may_reorder, self.stages))
        return draws or reorders or self.runs_python or self.is_opaque

    @functools.cached_property
    def is_opaque(self) -> bool:
        """Whether examples come from, or are chosen by, something that `describe` cannot see."""
        return any(map(_is_opaque, self.stages, self._nodes))

    def describe(self) -> dict[str, str]:
        """A hash for each stage. They are equal for the same program on the same examples,
        whatever its seeds, the order of its arrays' rows, and the folder that holds its files."""
        found, has_files = {}, self._has_files
        for number, (stage, nodes) in enumerate(zip(self.stages, self._nodes, strict=True), 1):
            values = [*_arguments(stage, has_files), *_code(stage, nodes, has_files)]
            found[f"stage {number} ({kind_of(stage)})"] = f"{zlib.crc32(repr(values).encode()):08x}"
        return found

    def examples(self) -> Examples | None:
        """Like `describe`, without the stages that only order, group or buffer examples."""
        rows, files, stages = [np.zeros(0, np.uint64)], list[int](), list[Any]()
        for stage, nodes in zip(self.stages, self._nodes, strict=True):
            if kind_of(stage) == "Variant" and stage.element_spec == tf.TensorSpec([], tf.int64):
                continue  # The count that `enumerate` adds.
            if _is_opaque(stage, nodes):
                return None
            parts = dataset_compat.arguments_of(stage).get("tensors", [])
            is_plain = parts and all(part.dtype != tf.variant for part in parts)
            if kind_of(stage) == "TensorSlice" and is_plain:
                columns, samples = zip(*(_named(x, self._has_files) for x in parts), strict=True)
                rows.append(hashes.of_rows(columns))
                files += samples
            elif nodes:
                stages += _code(stage, nodes, self._has_files)
            elif not _KEEPS_EXAMPLES.search(kind_of(stage)):
                stages += [kind_of(stage), *_arguments(stage, self._has_files)]
        hashed = (f"{zlib.crc32(repr(values).encode()):08x}" for values in (files, stages))
        return Examples("dataset", np.concatenate(rows), *hashed)

    def opaque_examples_hash(self) -> int | None:
        """Of all that its last opaque stage gives, in any order. That stage is read once more.

        The pipeline must end. None if that does not show that the stage does.
        """
        last = max(
            i
            for i, pair in enumerate(zip(self.stages, self._nodes, strict=True))
            if _is_opaque(*pair)
        )
        stage, later = self.stages[last], " ".join(map(kind_of, self.stages[last + 1 :]))
        if re.search("Take|Zip|Concatenate|Directed", later):
            return None
        if isinstance(stage.element_spec, tf.data.DatasetSpec):
            return None
        if "Batch" in later and "Unbatch" not in later:
            return sum(map(hashes.of_values, stage)) % 2**64
        return hashes.of_examples(stage)

    def tables(self) -> dict[int, int]:
        """For each lookup table in its functions, from a hash of the keys to one of the entries."""
        found = {}
        for stage, nodes in zip(self.stages, self._nodes, strict=True):
            for handle in _captured(stage):
                if handle.dtype == tf.resource and (
                    entries := graph_contents.table_entries(handle, nodes)
                ):
                    keys = hashes.in_any_order(hashes.of_rows(entries[:1]))
                    found[keys] = hashes.in_any_order(hashes.of_rows(entries))
        return found

    def seed_generators(self) -> list[tf.Variable]:
        """The state of the Keras 3 random layers in its functions."""
        graphs = (graph for stage in self.stages for graph in functions_of(stage))
        found = {id(v): v for g in graphs for v in g.variables if "seed_generator_state" in v.name}
        return list(found.values())

    @functools.cached_property
    def _has_files(self) -> bool:
        kinds = [*self.op_types, *(f"{kind_of(stage).upper()}Dataset" for stage in self.stages)]
        return any(map(_READS_FILES.match, kinds))

    @functools.cached_property
    def _nodes(self) -> list[list[Node]]:
        """For each stage."""
        return [
            [
                node
                for g in functions_of(stage)
                for node in graph_contents.nodes_of(g.as_graph_def())
            ]
            for stage in self.stages
        ]


def _is_opaque(stage: tf.data.Dataset, nodes: list[Node]) -> bool:
    inputs = dataset_compat.inputs_of(stage)
    if not inputs:
        specs = batches.leaves(stage.element_spec)
        holds_datasets = any(isinstance(spec, tf.data.DatasetSpec) for spec in specs)
        return holds_datasets or kind_of(stage) not in _READABLE_SOURCES
    if any(outer.dtype == tf.variant for outer in _captured(stage)):
        return True
    if not any("PyFunc" in node.op for node in nodes):
        return False
    # Python that maps an example changes it. Given only numbers, it looks one up.
    given = batches.leaves(inputs[0].element_spec)
    are_indices = all(isinstance(spec, tf.TensorSpec) and spec.dtype.is_integer for spec in given)
    are_indices = are_indices and all(spec.shape.rank in (0, 1) for spec in given)
    return are_indices or not kind_of(stage).endswith("Map") or kind_of(stage) == "FlatMap"


def _captured(stage: tf.data.Dataset) -> list[tf.Tensor]:
    return [outer for g in functions_of(stage) for outer, _ in graph_contents.eager_captures(g)]


def _arguments(stage: tf.data.Dataset, has_files: bool) -> Iterator[Any]:
    specs = batches.leaves(stage.element_spec)
    if any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
        return
    for name, parts in sorted(dataset_compat.arguments_of(stage).items()):
        if (kind_of(stage), name) != ("TensorSlice", "tensors"):
            yield name, [_hash(x, has_files) if tf.is_tensor(x) else x for x in parts]
        elif any(part.dtype == tf.variant for part in parts):  # Ragged or sparse rows.
            yield name, [_hash(part, has_files) for part in parts]
        else:
            columns, samples = zip(*(_named(part, has_files) for part in parts), strict=True)
            yield name, samples, hashes.in_any_order(hashes.of_rows(columns))


def _code(stage: tf.data.Dataset, nodes: list[Node], has_files: bool) -> Iterator[Any]:
    """The ops of its functions, and the values that they hold."""
    yield sorted(node.op for node in nodes)
    kept = (node for node in nodes if not re.search("assert|seed", node.name, re.IGNORECASE))
    values = [value for value in map(graph_contents.value_of, kept) if value is not None]
    values += [x for x in _captured(stage) if x.dtype not in (tf.resource, tf.variant)]
    with tf.device("/device:CPU:0"):
        yield sorted(_hash(tf.convert_to_tensor(value), has_files) for value in values)


def _hash(tensor: tf.Tensor, has_files: bool) -> int:
    if tensor.dtype == tf.variant:
        return hashes.of_values(tf.io.serialize_tensor(tensor))
    names, sample = _named(tensor, has_files)
    return hash((hashes.of_values(names), sample))


def _named(tensor: tf.Tensor, has_files: bool) -> tuple[tf.Tensor, int]:
    """The tensor, with paths made relative, and a hash of the files at those paths."""
    if not has_files or tensor.dtype != tf.string or not tensor.shape.num_elements():
        return tensor, 0
    names, sample = hashes.of_files(np.ravel(np.asarray(tensor.numpy(), object)).tolist())
    return tf.constant(names, shape=tensor.shape), sample
