"""Runs the ranker's commands. An input is a pattern, or a DataFrame of polars or pandas."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import flags as absl_flags
from numpy.typing import ArrayLike

from strategy_utils.errors import UsageError, unknown_choice
from strategy_utils.flags import define_flags, get_strategy_from_flags
from strategy_utils.ranking.formats.input_files import Input, Path
from strategy_utils.ranking.schema import QUERY_SCOPES, Json
from strategy_utils.ranking.train_flags import define_settings, given_in, settings_from


def train(**flags: Any) -> Json:
    """Trains and exports a ranker. Returns the contents of metrics.json.

    In a cluster, every task calls it.

    Args:
      **flags: The flags of `strategy-utils train`, with a list where one takes several items. An
        input pattern may also be a DataFrame, and `strategy` a `tf.distribute.Strategy`.

    Example:
      >>> import polars as pl
      >>> table = pl.DataFrame({"qid": [1, 1, 2, 2], "label": [1, 0, 0, 1], "stars": [5, 2, 1, 4]})
      >>> report = train(model_dir="stars", train_input_pattern=table, test_input_pattern=table)
      Missing values: stars 0.0%
      Epoch 1/30...
      >>> report["test"]["ndcg_10"]
      1.0
    """
    import tensorflow as tf

    from strategy_utils.ranking.commands import pipeline

    values, frames, strategy = absl_flags.FlagValues(), {}, None
    define_settings(values)
    define_flags(values)
    if isinstance(flags.get("strategy"), tf.distribute.Strategy):
        strategy = flags.pop("strategy")
    elif "strategy" in flags and flags["strategy"] is None:
        flags["strategy"] = "off"  # As for `get_strategy`.
    for name, value in flags.items():
        if name not in values:
            raise unknown_choice("argument", name, values)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif name.endswith("input_pattern") and not isinstance(value, str | None):
            frames[name], value = value, "(a DataFrame)"
        try:
            if value is not None:
                values[name].parse(value.item() if isinstance(value, np.generic) else value)
        except absl_flags.Error as error:
            raise UsageError(str(error)) from None
    values.mark_as_parsed()
    settings = settings_from(values)
    strategy = strategy or get_strategy_from_flags(values)
    return pipeline.train(settings, strategy, frames, given_in(values))


def evaluate(
    model_dir: Path | Sequence[Path],
    input_pattern: Input,
    *,
    scores: Path | ArrayLike | None = None,
    baseline_feature: str | int | None = None,
    per_query: Path | None = None,
    importance: bool = False,
    query_column: str | None = None,
    label_column: str | None = None,
    weight_column: str | None = None,
    query_scope: str | None = None,
) -> Json:
    """Returns what `strategy-utils evaluate --json` prints.

    Args:
      model_dir: One finished run, or several. The first decides labels, queries and `importance`.
      input_pattern: The judged data.
      scores: Another system's scores, in input order: a file with one a line, or an array.
      baseline_feature: Also ranks by this feature, highest first.
      per_query: A CSV file to write, with each query's metrics.
      importance: Also measures what shuffling each column costs.
      query_column: The table's query column, if its name differs from the training data's.
      label_column: The table's label column, if its name differs from the training data's.
      weight_column: Weighs each document's gain, as an inverse propensity does.
      query_scope: Whether a query's id holds across "all" files, or within its "file".

    Example, after that of `train`:
      >>> report = evaluate("stars", table, baseline_feature="stars")
      >>> report["ndcg_10"], report["differences"][0]["ndcg_10"]["tied"]
      (1.0, 2)
    """
    from strategy_utils.ranking.commands.comparison import compare

    if isinstance(model_dir, str) and not os.path.isdir(model_dir):
        model_dir = [name.strip() for name in model_dir.split(",") if name.strip()]
    folders = [model_dir] if isinstance(model_dir, (str, os.PathLike)) else model_dir
    if not folders:
        raise UsageError("--model_dir is empty. Give that of a finished `train`.")
    roles = {"query_column": query_column, "label_column": label_column}
    roles["weight_column"] = weight_column
    if query_scope and query_scope not in QUERY_SCOPES:
        raise unknown_choice("--query_scope", query_scope, QUERY_SCOPES)
    return compare(
        [os.fspath(folder) for folder in folders],
        input_pattern,
        scores,
        None if baseline_feature is None else str(baseline_feature),
        os.fspath(per_query) if per_query else None,
        importance,
        query_scope,
        **{role: name for role, name in roles.items() if name},
    )


def predict(
    model_dir: Path,
    input_pattern: Input,
    *,
    output: Path | None = None,
    output_format: str = "scores",
) -> np.ndarray:
    """Returns each row's score, in input order.

    Args:
      model_dir: A finished run, or one of its exports.
      input_pattern: The rows to score. They need only the model's features.
      output: A file to write the scores to as well.
      output_format: "scores" for one a line, or "trec" for a TREC run.

    Example, after that of `train`:
      >>> scores = predict("stars", pl.DataFrame({"stars": [1, 5]}))
      >>> int(scores.argmax())
      1
    """
    from strategy_utils.ranking.commands.prediction import score_files

    if output_format not in ("scores", "trec"):
        raise unknown_choice("--output_format", output_format, ("scores", "trec"))
    target = None if output is None else os.fspath(output)
    return score_files(os.fspath(model_dir), input_pattern, target, output_format)
