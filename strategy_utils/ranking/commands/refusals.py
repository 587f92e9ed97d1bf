"""Refuses training data from which the model would be useless or misjudged."""

import numpy as np

from strategy_utils.errors import InputError, UsageError
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.model.metrics import metrics_for
from strategy_utils.ranking.settings import Settings

_POINTWISE = ("sigmoid_cross_entropy_loss", "mean_squared_loss")
_FEWEST_NUMBERED_ROWS = 30  # In fewer, an ordinary column may look like row numbers.


def has_order(labels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns, for each list, whether its labels differ, so that one ranking beats another."""
    return np.maximum.reduceat(labels, starts) > np.minimum.reduceat(labels, starts)


def check_training_data(lists: Lists, settings: Settings) -> None:
    """Refuses data with nothing to learn, and a column that only numbers the rows."""
    labels = settings.labels(lists.labels)
    if (labels == labels[0]).all():
        binary = ", with --convert_labels_to_binary" if settings.convert_labels_to_binary else ""
        raise InputError(
            f"Every label of the training data is {labels[0]:g}{binary}, so nothing can be "
            "learned. Check --label_column, and how the labels were logged."
        )
    if settings.loss not in _POINTWISE:
        is_useful = has_order(labels, lists.starts)
        if not is_useful.any():
            raise InputError(
                "No training list has two documents with different labels, so nothing can be "
                "learned. Name the column that rows which compete share, in --query_column."
            )
        if (
            lists.weights is not None
            and not (lists.weights * labels)[is_useful.repeat(lists.sizes)].any()
        ):
            raise InputError(
                "Every relevant training document has the weight 0, so nothing can be learned. "
                "Check --weight_column."
            )
    if not _has_varying_feature(lists):
        raise InputError(
            "Every feature is the same in all training documents, so nothing can be learned. Check "
            "--ignore_columns, and how the features were logged."
        )
    if not settings.init_from and (name := _row_numbers(lists)):
        raise InputError(
            f"The column {name!r} only numbers the rows, so a model would learn the order of the "
            f"file from it. Add --ignore_columns={name}, or --id_column={name}."
        )


def check_validation_data(lists: Lists, settings: Settings) -> None:
    """Refuses data, or a metric, that cannot tell a better epoch from a worse."""
    labels, metric = settings.labels(lists.labels), settings.best_metric
    if metric != "loss" and metric not in metrics_for(labels):
        raise UsageError(
            f"--best_metric={metric} needs whole grades, and the validation data has fractional "
            "labels. Use --best_metric=ndcg_10, or --convert_labels_to_binary."
        )
    is_pointwise = metric == "loss" and settings.loss in _POINTWISE
    if not (is_pointwise or has_order(labels, lists.starts).any()):
        raise InputError(
            "No validation list has two documents with different labels, so no model can be told "
            "from another. Check --valid_input_pattern, or leave it out to hold out queries."
        )


def _has_varying_feature(lists: Lists) -> bool:
    stats = lists.statistics
    if ((stats.low < stats.high) | ((stats.missing > 0) & (stats.missing < stats.rows))).any():
        return True
    firsts = [(cells, cells.strings(0, 1)[0]) for cells in lists.strings.values()]
    return any(cell != first for cells, first in firsts for cell in cells)


def _row_numbers(lists: Lists) -> str | None:
    """Returns the name of a column of distinct, mostly consecutive whole numbers, or None."""
    stats, spans = lists.statistics, lists.schema.spans
    if stats.rows < _FEWEST_NUMBERED_ROWS:
        return None
    candidates = lists.stored[stats.is_whole & (stats.high - stats.low >= stats.rows - 1)]
    for name, width in lists.schema.named:
        if width == 1 and spans[name][0] in candidates:
            values = np.concatenate(list(lists.chunks(np.array(spans[name]))))
            steps = np.diff(np.sort(values[:, 0]))
            if steps.all() and (steps == 1).mean() > 0.5:
                return name
    return None
