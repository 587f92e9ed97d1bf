"""Implements `strategy-utils evaluate`, which judges and compares rankings of the same lists."""

import csv
import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from strategy_utils.errors import InputError, UsageError
from strategy_utils.logs import log
from strategy_utils.ranking.commands import prediction
from strategy_utils.ranking.commands.importance import importances
from strategy_utils.ranking.commands.intervals import CONFIDENCE, mean_with_interval
from strategy_utils.ranking.data import Lists, read_lists
from strategy_utils.ranking.formats.input_files import Input, Path, is_pattern
from strategy_utils.ranking.formats.side_files import read_numbers
from strategy_utils.ranking.limits import MAX_FEATURES
from strategy_utils.ranking.model.metrics import (
    data_counts,
    list_weights,
    measure_lists,
    metrics_for,
)
from strategy_utils.ranking.schema import Json, Schema
from strategy_utils.ranking.serving.stored_export import StoredExport
from strategy_utils.ranking.settings import FORMAT_VERSION, METRICS

_TIE = 1e-6  # Metrics are float32.
_FORMULA_MARKS = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")

PerQuery = dict[str, np.ndarray]


def compare(
    model_dirs: Sequence[str],
    source: Input,
    scores: Path | ArrayLike | None = None,
    baseline_feature: str | None = None,
    per_query: str | None = None,
    importance: bool = False,
    query_scope: str | None = None,
    **roles: str,
) -> Json:
    """Returns the report of `evaluate`. `roles` name columns in place of the models' own."""
    if per_query:
        prediction.check_output("--per_query", per_query, source, scores)
    first, *others = exports = [StoredExport(model_dir) for model_dir in model_dirs]
    schemas = [_evaluation_schema(export.schema, roles) for export in exports]
    scope = query_scope or first.schema.query_scope
    schemas = [dataclasses.replace(schema, query_scope=scope) for schema in schemas]
    read = functools.partial(
        read_lists, source, allow_counts=first.has_binary_labels, side_files=()
    )
    lists = read(schema=schemas[0])
    if lists.weights is not None and not lists.weights.any():
        raise InputError(f"Every weight in --weight_column={roles['weight_column']} is 0.")
    labels = np.sign(lists.labels) if first.has_binary_labels else lists.labels
    if any(other.has_binary_labels != first.has_binary_labels for other in others):
        log.warning("Only some models had binary labels. All are judged as %s was.", model_dirs[0])
    systems: dict[str, PerQuery] = {}

    def judge(name: str, system_scores: np.ndarray) -> None:
        name = name if name not in systems else f"{name} ({len(systems) + 1})"
        systems[name] = measure_lists(labels, system_scores, lists.sizes, lists.weights)

    def reread(schema: Schema) -> Lists:
        """Returns the same lists, read into the columns of `schema`."""
        unread = schema.without("query_column", "label_column").ignore_columns
        shared = {role: getattr(lists.schema, role) for role in ("query_column", "label_column")}
        schema = dataclasses.replace(schema, label=lists.schema.label, **shared)
        if schema == lists.schema:
            return lists
        schema = dataclasses.replace(schema, ignore_columns=unread)
        return read(schema=schema)

    other_scores = None if scores is None else _given_scores(scores, lists)
    for model_dir, export, schema in zip(model_dirs, exports, schemas, strict=True):
        model_lists = reread(schema)
        export.check(model_lists, f"the input of {model_dir}" if others else "the input")
        judge(model_dir, prediction.score_lists(export, model_lists))
    if other_scores is not None:
        judge(os.fspath(scores) if is_pattern(scores) else "scores", other_scores)
    if baseline_feature is not None:
        name, schema = _with_feature(lists, baseline_feature)
        judge(f"feature {baseline_feature}", _feature(reread(schema), name))

    report = _report(systems, lists, labels)
    if importance:
        report["importance"] = importances(first, lists, labels)
    if per_query:
        _write_per_query(per_query, systems, lists)
    return report


def _evaluation_schema(schema: Schema, roles: Json) -> Schema:
    schema = schema.without("id_column", "weight_column", "position_column", *roles)
    return dataclasses.replace(schema, **roles)


def _report(systems: dict[str, PerQuery], lists: Lists, labels: np.ndarray) -> Json:
    metrics = metrics_for(labels)
    weights = {name: list_weights(name, labels, lists.sizes, lists.weights) for name in metrics}

    def difference(a: str, b: str, metric: str) -> Json:
        changes = systems[a][metric] - systems[b][metric]
        won, lost = int((changes > _TIE).sum()), int((changes < -_TIE).sum())
        tally = {"won": won, "lost": lost, "tied": len(changes) - won - lost}
        return {**mean_with_interval(changes, -1.0, weights[metric]), **tally}

    summaries: list[Json] = [
        {"name": name, **{m: mean_with_interval(values[m], 0.0, weights[m]) for m in metrics}}
        for name, values in systems.items()
    ]
    return {
        "format_version": FORMAT_VERSION,
        **{metric: summaries[0][metric]["mean"] for metric in metrics},
        **data_counts(lists),
        "confidence": CONFIDENCE,
        "systems": summaries,
        "differences": [
            {"name": a, "against": b} | {metric: difference(a, b, metric) for metric in metrics}
            for a, b in itertools.combinations(systems, 2)
        ],
    }


def _given_scores(scores: Path | ArrayLike, lists: Lists) -> np.ndarray:
    """Reads another system's scores, and reorders them from input order to that of `lists`."""
    if is_pattern(scores):
        name, place = f"--scores={os.fspath(scores)}", "line"
        values, lines = read_numbers(os.path.expanduser(scores))
    else:
        name, place, values = "scores", "item", np.asarray(scores, np.float64).reshape(-1)
        lines = range(len(values))
    if (bad := np.flatnonzero(np.isnan(values))).size:
        raise InputError(
            f"{name}, {place} {lines[bad[0]]}: this is not a number. Give one score for each "
            "document, with a decimal point, and no header."
        )
    if len(values) != len(lists.labels):
        raise InputError(
            f"{name} has {len(values)} scores, and the input has {len(lists.labels)} documents. "
            "Give one for each, in input order."
        )
    return values if lists.order is None else values[lists.order]


def _with_feature(lists: Lists, given: str) -> tuple[str, Schema]:
    """Returns the baseline feature's name, and the model's schema, extended to it if need be."""
    schema = lists.schema
    names_by_key = {schema.key(name): name for name, _ in schema.features}
    for spelling in (given, schema.prefix + given):
        if schema.key(spelling) in names_by_key:
            return names_by_key[schema.key(spelling)], schema
    if schema.key(given) in map(schema.key, schema.strings):
        raise UsageError(f"--baseline_feature={given} is categorical or text. Name a number.")
    number = given.removeprefix(schema.prefix)
    if number.isdecimal() and (schema.count or lists.is_unnamed):
        if not schema.first_index <= int(number) <= MAX_FEATURES:
            raise UsageError(f"--baseline_feature={given} is not the number of a feature.")
        count = max(schema.count, int(number) + 1 - schema.first_index)
        return f"{schema.prefix}{int(number)}", dataclasses.replace(
            schema, count=count, selected=True
        )
    if lists.is_unnamed:
        raise UsageError(f"--baseline_feature={given}: LETOR text has no names. Give a number.")
    ignored = tuple(name for name in schema.ignore_columns if schema.key(name) != schema.key(given))
    return given, dataclasses.replace(
        schema, named=(*schema.named, (given, 1)), ignore_columns=ignored
    )


def _feature(lists: Lists, name: str) -> np.ndarray:
    if len(columns := np.array(lists.schema.spans[name])) > 1:
        raise UsageError(f"--baseline_feature={name} is a list of {len(columns)} numbers, not one.")
    values = np.concatenate(list(lists.chunks(columns)))[:, 0]
    if not np.nan_to_num(values).any():
        raise InputError(f"--baseline_feature={name} is absent, or 0 in every document.")
    return np.where(np.isnan(values), -np.inf, values)  # A document without it comes last.


def _write_per_query(path: str, systems: dict[str, PerQuery], lists: Lists) -> None:
    columns = {
        metric if len(systems) == 1 else f"{metric} {name}": by_metric[metric]
        for metric in METRICS
        for name, by_metric in systems.items()
        if metric in by_metric
    }
    with prediction.open_output("--per_query", path) as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        table.writerow(["query", "documents", *columns])
        for query, size, *values in zip(
            lists.query_ids, lists.sizes, *columns.values(), strict=True
        ):
            text = "'" + query if query.lstrip(" ").startswith(_FORMULA_MARKS) else query
            table.writerow([text, int(size), *(round(float(value), 7) for value in values)])
