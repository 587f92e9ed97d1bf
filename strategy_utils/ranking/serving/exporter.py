"""Saves the ranker as a SavedModel of core TensorFlow ops, with its preprocessing inside."""

import collections
import functools
import io
import json
import keyword
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Nest, Spec
from strategy_utils.ranking.features.encoder import Encoder, FeatureSet
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.model import network
from strategy_utils.ranking.model.lookups import mean_pool
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.serving import requests
from strategy_utils.ranking.serving.stored_export import DESCRIPTION, STATE
from strategy_utils.ranking.settings import FORMAT_VERSION


class ExportWeights(NamedTuple):
    layers: list[tuple[np.ndarray, np.ndarray]]
    table: np.ndarray | None  # The embeddings of all vocabularies.
    state: dict[str, np.ndarray]  # What `--init_from` needs, and serving does not.


class Exporter:
    """Traces the signatures once, for any number of sets of weights. It uses no strategy."""

    def __init__(
        self, weights: ExportWeights, scaling: Scaling, features: FeatureSet, notes: Json
    ) -> None:
        """Builds the module and its signatures. `notes` go into ranker.json."""
        layers, table, _ = weights
        self._schema = schema = features.schema
        self._features, self._scaling = features, scaling
        self.columns = features.columns
        column_specs = self._column_specs()
        self._description = notes | {
            "format_version": FORMAT_VERSION,
            "schema": schema.to_json(),
            "columns": features.columns.tolist(),
            "matches": features.matches,
            "tokenizers": [vocabulary.tokenizer for vocabulary in features.vocabularies],
            "scaling": scaling.to_json(),
        }
        self._module = module = tf.Module()
        module.layers = [[tf.Variable(array, trainable=False) for array in pair] for pair in layers]
        module.encoder = Encoder(features)
        if table is not None:
            module.table = tf.Variable(table, trainable=False)
        numbers = tf.TensorSpec([None, len(features.columns)], tf.float64)
        cells = [tf.TensorSpec([None], tf.string)] * len(schema.strings)
        module.score = _traced_once(self._score, numbers, cells)
        if cells:
            module.unseen = _traced_once(module.encoder.unseen, cells)

        serialized = _inputs([None], tf.string)
        self._score_examples = _concrete(self._examples, serialized)
        examples = _signature(self._score_examples, serialized)
        self._signatures = {
            "serving_default": examples,
            "tensorflow/serving/regress": examples,
            "tensorflow/serving/predict": _signature(self._example_lists, serialized),
        }
        if not schema.strings:
            dtype = tf.float64 if scaling.wide else tf.float32
            self._signatures["dense"] = _signature(
                self._dense, _inputs([None, None, schema.width], dtype)
            )
            order = [name for name, span in schema.spans.items() for _ in span]
            self._description["dense_inputs"] = order
        if schema.strings or schema.named:
            self._signatures["columns"] = _signature(self._columns, *column_specs.values())
            self._description["columns_inputs"] = {
                column: {"name": spec.name, "dtype": spec.dtype.name}
                for column, spec in column_specs.items()
            }

    def save(self, weights: ExportWeights, path: str) -> None:
        layers, table, state = weights
        for variables, arrays in zip(self._module.layers, layers, strict=True):
            for variable, array in zip(variables, arrays, strict=True):
                variable.assign(array)
        if table is not None:
            self._module.table.assign(table)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(self._module, path, self._signatures, options)
        tf.io.gfile.makedirs(os.path.dirname(os.path.join(path, DESCRIPTION)))
        with tf.io.gfile.GFile(os.path.join(path, DESCRIPTION), "w") as file:
            file.write(json.dumps(self._description))
        np.savez(archive := io.BytesIO(), **state)  # type: ignore[arg-type]
        with tf.io.gfile.GFile(os.path.join(path, STATE), "wb") as file:
            file.write(archive.getvalue())

    def score(self, numbers: np.ndarray, cells: list[tf.Tensor]) -> tf.Tensor:
        """Returns the scores that an export of the present weights would give."""
        return self._module.score(numbers, cells)

    def _score(self, numbers: tf.Tensor, cells: list[tf.Tensor]) -> tf.Tensor:
        module, embedded = self._module, []
        if cells:
            numbers, ids, owners = module.encoder(numbers, cells)
            columns = tf.searchsorted(self._features.offsets[1:].astype(np.int32), ids, "right")
            bags = owners * len(cells) + tf.cast(columns, tf.int64)
            embedded = [
                mean_pool(tf.gather(module.table, ids), bags, tf.shape(numbers)[0], len(cells))
            ]
        # Rounding depends on a row's place in the batch, so equal documents are scored as one.
        seen = self._scaling.as_seen(numbers)
        used = tf.where(self._scaling.factor != 0, seen, tf.zeros_like(seen))
        parts = [used, self._scaling.indicators(numbers), *embedded]
        inputs = tf.concat([tf.cast(part, tf.float64) for part in parts], 1)
        distinct, twins = tf.unique(tf.bitcast(tf.fingerprint(inputs), tf.int64))
        firsts = tf.math.unsorted_segment_min(tf.range(tf.size(twins)), twins, tf.size(distinct))
        rows = tf.concat([self._scaling(numbers), *embedded], 1)
        layers = [functools.partial(network.dense, *pair) for pair in module.layers]
        return tf.gather(network.feed_forward(rows, layers), tf.gather(firsts, twins))

    def _examples(self, inputs: tf.Tensor) -> tf.Tensor:
        documents = requests.parse_documents(inputs, self._schema, self.columns)
        return self._module.score(*documents)

    def _example_lists(self, inputs: tf.Tensor) -> tf.Tensor:
        examples, places, valid = requests.split_lists(inputs)
        scores = tf.scatter_nd(places, self._score_examples(examples), tf.shape(valid, tf.int64))
        return tf.where(valid, scores, tf.float32.min)

    def _dense(self, inputs: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(inputs, [-1, self._schema.width])
        if len(self.columns) < self._schema.width:
            rows = tf.gather(rows, self.columns, axis=1)
        scores = self._module.score(requests.check_finite(rows), [])
        return tf.reshape(scores, tf.shape(inputs)[:-1])

    def _columns(self, *inputs: tf.Tensor) -> tf.Tensor:
        cells = [part for part in inputs if part.dtype == tf.string]
        numbers = [tf.cast(part, tf.float64) for part in inputs if part.dtype != tf.string]
        numbers = [part if part.shape.rank == 2 else part[:, None] for part in numbers]
        sizes = tf.stack([tf.shape(part)[0] for part in inputs])
        message = "The columns must have one value for each document"
        with tf.control_dependencies([tf.debugging.assert_equal(sizes, sizes[0], message)]):
            rows = tf.concat([tf.zeros([tf.identity(sizes[0]), 0], tf.float64), *numbers], 1)
        return self._module.score(requests.check_finite(rows), cells)

    def _column_specs(self) -> dict[str, tf.TensorSpec]:
        wide, spans = set(self.columns[list(self._scaling.wide)].tolist()), self._schema.spans
        kinds = {}
        for name, width in requests.features_in(self._schema, self.columns).items():
            dtype = tf.float32 if wide.isdisjoint(spans[name]) else tf.float64
            kinds[name] = [None] if width == 1 else [None, width], dtype
        kinds |= dict.fromkeys(self._schema.strings, ([None], tf.string))
        names = zip(kinds, input_names(list(kinds)), strict=True)
        return {column: tf.TensorSpec(*kinds[column], name) for column, name in names}


def input_names(columns: list[str]) -> list[str]:
    """Returns a signature input's name for each column: its own, made an ASCII identifier.

    Where underscores would leave nothing of a name, or the same of two, code points stand in.
    TensorFlow cannot save two inputs that differ only in letter case, so the later gets a `_`.
    """
    plain = [re.sub(r"\W", "_", column, flags=re.ASCII) for column in columns]
    uses, originals = collections.Counter(plain), set(map(str.lower, columns))
    names: dict[str, str] = {}
    for column, name in zip(columns, plain, strict=True):
        if uses[name] > 1 or not re.search("[A-Za-z]", name):
            spelled = "".join(c if c.isascii() else f"u{ord(c):04x}" for c in column)
            name = re.sub(r"\W", "_", spelled)
        if not name[0].isalpha() or keyword.iskeyword(name) or name == "self":
            name = f"arg_{name}"
        while name.lower() in names or (name != column and name.lower() in originals):
            name += "_"
        names[name.lower()] = name
    return list(names.values())


def _inputs(shape: list[int | None], dtype: tf.DType) -> tf.TensorSpec:
    return tf.TensorSpec(shape, dtype, name="inputs")


def _concrete(function: Callable[..., Nest], *specs: Spec) -> Callable[..., Nest]:
    traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
    return traced.get_concrete_function(*specs)


def _traced_once(function: Callable[..., tf.Tensor], *specs: Spec) -> Callable[..., tf.Tensor]:
    """Wraps a concrete function, or saving would trace it anew and export its graph twice."""
    concrete = _concrete(function, *specs)
    return tf.function(lambda *inputs: concrete(*inputs), specs, autograph=False)


def _signature(function: Callable[..., tf.Tensor], *specs: tf.TensorSpec) -> Callable[..., Json]:
    return _concrete(lambda *inputs: {"outputs": function(*inputs)}, *specs)
