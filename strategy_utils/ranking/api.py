"""The three commands as functions. An input is a pattern, or a DataFrame of polars or pandas."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import flags as absl_flags

from strategy_utils.errors import UsageError, unknown_choice
from strategy_utils.flags import define_flags, get_strategy_from_flags
from strategy_utils.ranking.flags import define_settings, given_in, settings_from

Path = str | os.PathLike[str]


def train(**flags: Any) -> dict[str, Any]:
    """Trains and exports a ranker. Returns the contents of metrics.json.

    The keywords are the flags of `strategy-utils train`, with lists for those that take several
    items. `strategy` may also be a `tf.distribute.Strategy`. In a cluster, every task calls it.
    """
    import tensorflow as tf

    from strategy_utils.ranking import pipeline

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
    input_pattern: Any,
    *,
    scores: Any = None,
    baseline_feature: str | int | None = None,
    per_query: Path | None = None,
    importance: bool = False,
    query_column: str | None = None,
    label_column: str | None = None,
) -> dict[str, Any]:
    """Returns what `strategy-utils evaluate --json` prints.

    Args:
      model_dir: One or several. Labels, queries and `importance` are those of the first.
      input_pattern: The judged data.
      scores: Another system's, in input order: a file with one a line, or an array.
      baseline_feature: Also ranks by this feature, highest first.
      per_query: A CSV file to write, with each query's metrics.
      importance: Also measures what shuffling each column costs.
      query_column, label_column: For a table that names them otherwise than the training data.
    """
    from strategy_utils.ranking.evaluation import compare

    if isinstance(model_dir, str) and not os.path.isdir(model_dir):
        model_dir = [name.strip() for name in model_dir.split(",") if name.strip()]
    folders = [model_dir] if isinstance(model_dir, (str, os.PathLike)) else model_dir
    if not folders:
        raise UsageError("--model_dir is empty. Give that of a finished `train`.")
    roles = {"query_column": query_column, "label_column": label_column}
    return compare(
        [os.fspath(folder) for folder in folders],
        input_pattern,
        scores,
        None if baseline_feature is None else str(baseline_feature),
        os.fspath(per_query) if per_query else None,
        importance,
        **{role: name for role, name in roles.items() if name},
    )


def predict(
    model_dir: Path,
    input_pattern: Any,
    *,
    output: Path | None = None,
    output_format: str = "scores",
) -> np.ndarray:
    """Returns each row's score, in input order. `output` also gets them, or a "trec" run."""
    from strategy_utils.ranking.scoring import score_files

    if output_format not in ("scores", "trec"):
        raise unknown_choice("--output_format", output_format, ("scores", "trec"))
    target = None if output is None else os.fspath(output)
    return score_files(os.fspath(model_dir), input_pattern, target, output_format)
