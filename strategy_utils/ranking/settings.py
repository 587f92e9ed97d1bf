"""Defines the settings of `train`, and their record in `model_dir`, without TensorFlow."""

import dataclasses
import math
from typing import Any

import numpy as np

from strategy_utils.errors import CheckpointError, UsageError, unknown_choice
from strategy_utils.ranking.schema import QUERY_SCOPES, ROLES, Json

FORMAT_VERSION = 4  # Of settings.json, metrics.json and an export's ranker.json.
METRICS = ("ndcg_1", "ndcg_5", "ndcg_10", "mrr", "map")
OPTIMIZERS = ("adam", "adamw", "adagrad", "adadelta", "adamax", "nadam", "ftrl", "rmsprop", "sgd")
# What earlier formats did, in the flags that they lacked or whose default was another.
SETTINGS_BEFORE_FORMAT_3: Json = {"patience": 0, "valid_fraction": 0.0, "query_scope": "all"}
SETTINGS_BEFORE_FORMAT_4: Json = {"decay_learning_rate": False, "train_batch_size": 16}
_LONGEST_PASS = 1000  # Beyond this many steps in a pass, larger batches are faster and no worse.


def _setting(default: Any, text: str, fixed: bool = True) -> Any:
    """Declares a setting. A `fixed` one changes the model, so a resumed run must keep it."""
    return dataclasses.field(default=default, metadata={"help": text, "fixed": fixed})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds the flags of `strategy-utils train`, one in each field."""

    model_dir: str | None = _setting(
        None, "Where results go. Unset: a new temporary folder.", False
    )
    train_input_pattern: str | None = _setting(
        None, "Globs, separated by commas. Unset: synthetic data.", False
    )
    valid_input_pattern: str | None = _setting(None, "Validation data.", False)
    test_input_pattern: str | None = _setting(None, "Test data.", False)
    num_features: int | None = _setting(None, "Use features 1 to N. Unset: all that occur.")
    label_feature: str = _setting("utility", "The label's name in ELWC files.")
    feature_prefix: str = _setting("custom_features_", "ELWC features are this and a number.")
    convert_labels_to_binary: bool = _setting(False, "Labels above 0 become 1.")
    list_size: int = _setting(200, "Longer lists are sampled in training, never in evaluation.")
    use_log1p: bool = _setting(True, "Features become sign(x) log(1 + |x|) before standardising.")
    hidden_layer_dims: tuple[int, ...] = _setting((256, 64), "Sizes of the hidden layers.")
    dropout: float = _setting(0.5, "Dropout rate after each hidden layer.")
    use_batch_norm: bool = _setting(False, "Normalise each hidden layer over the global batch.")
    batch_norm_moment: float = _setting(0.9, "Momentum of its moving statistics.")
    loss: str = _setting("softmax_loss", "One of TF-Ranking's loss keys.")
    optimizer: str = _setting("adam", f"One of {', '.join(OPTIMIZERS)}.")
    learning_rate: float = _setting(0.003, "The optimizer's first learning rate.")
    decay_learning_rate: bool = _setting(
        True, "Lower it to 1/2, 1/3 and so on as training goes on."
    )
    mixed_precision: str = _setting(
        "off", "float16 or bfloat16. Alone: float16 on a GPU, else bfloat16."
    )
    train_batch_size: int | None = _setting(
        None, "Lists in a step, over all replicas. Unset: 16, 32 or 64, by their number."
    )
    valid_batch_size: int = _setting(32, "Lists in a validation step.", False)
    num_epochs: int = _setting(30, "Validation and a checkpoint follow each.", False)
    num_train_steps: int | None = _setting(
        None, "Steps over all epochs. Unset: a pass each.", False
    )
    num_valid_steps: int | None = _setting(None, "Validation steps after an epoch. Unset: all.")
    steps_per_execution: int | None = _setting(None, "Steps in a call. Unset: by timing.", False)
    checkpoint_steps: int | None = _setting(None, "Steps between checkpoints in an epoch.", False)
    export_best_model: bool = _setting(True, "Export the best epoch by validation too.", False)
    best_metric: str = _setting("ndcg_10", f"One of {', '.join(METRICS)} and loss.")
    eval_device: str | None = _setting(None, "Where validation runs, such as CPU.", False)
    seed: int = _setting(0, "Decides the first weights, the order, sampling and dropout.")
    query_column: str = _setting("qid", "In a table, rows with one value here form a list.")
    label_column: str = _setting("label", "A table's label.")
    id_column: str | None = _setting(None, "Names the document in a TREC run.", False)
    weight_column: str | None = _setting(None, "A weight for each row in training.")
    position_column: str | None = _setting(None, "Where the row was shown: its bias is removed.")
    categorical_columns: tuple[str, ...] = _setting((), "Ids and categories, strings or numbers.")
    text_columns: tuple[str, ...] = _setting((), "Free text.")
    tag_columns: tuple[str, ...] = _setting((), "A list in a cell, or values divided at , ; or |.")
    query_text_column: str | None = _setting(None, "The query's text column. Unset: inferred.")
    query_scope: str | None = _setting(None, "A query's id holds in all files, or in its file.")
    ignore_columns: tuple[str, ...] = _setting((), "Left out.", False)
    init_from: str | None = _setting(
        None, "Another model_dir, whose model this starts from.", False
    )
    serving_dir: str | None = _setting(None, "Also export as the next version in this.", False)
    force_serving: bool = _setting(False, "Publish even if the newest version is better.", False)
    patience: int = _setting(5, "Stop after this many epochs with no better one. 0: never.", False)
    valid_fraction: float = _setting(0.1, "Queries to hold out, if there is no validation data.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            lowest = 0 if field.name in ("seed", "patience") else 1
            numbers = value if isinstance(value, tuple) else [value]
            if field.type is not float and any(
                type(number) is int and number < lowest for number in numbers
            ):
                raise UsageError(f"--{field.name} must be {lowest} or more, not {value}.")
        for name in ("dropout", "batch_norm_moment", "valid_fraction"):
            if not 0 <= getattr(self, name) < 1:
                raise UsageError(f"--{name} must be from 0 to below 1, not {getattr(self, name)}.")
        if not 0 < self.learning_rate < math.inf:
            raise UsageError(f"--learning_rate must be above 0, not {self.learning_rate}.")
        for name, choices in (
            ("optimizer", OPTIMIZERS),
            ("best_metric", (*METRICS, "loss")),
            ("mixed_precision", ("off", "on", "float16", "bfloat16")),
        ):
            if getattr(self, name) not in choices:
                raise unknown_choice(f"--{name}", getattr(self, name), choices)
        if self.query_scope and self.query_scope not in QUERY_SCOPES:
            raise unknown_choice("--query_scope", self.query_scope, QUERY_SCOPES)
        for name in ("query_column", "label_column"):
            if not getattr(self, name).strip():
                raise UsageError(f"--{name} is empty. Give the name of a column.")
        for name in ("valid_input_pattern", "test_input_pattern", "init_from", *ROLES):
            if not self.train_input_pattern and getattr(self, name) not in (
                "",
                getattr(Settings, name),
            ):
                raise UsageError(f"--{name} was given, but no --train_input_pattern.")

    @property
    def epochs(self) -> int:
        """Returns the number of epochs, limited so that each has at least one step."""
        return min(self.num_epochs, self.num_train_steps or self.num_epochs)

    @property
    def roles(self) -> Json:
        """Returns the arguments that `Schema` takes from the flags.

        An empty flag gives no column.
        """
        names = (*ROLES, "query_scope")
        return {name: getattr(self, name) or getattr(Settings, name) for name in names}

    def batch_size(self, queries: int) -> int:
        """Returns the number of lists in a step, for training on `queries` lists."""
        enough = (size for size in (16, 32) if queries <= size * _LONGEST_PASS)
        return self.train_batch_size or next(enough, 64)

    def labels(self, given: np.ndarray) -> np.ndarray:
        """Returns the data's labels, as the model is trained and judged on them."""
        return np.sign(given) if self.convert_labels_to_binary else given

    def to_json(self) -> Json:
        """Returns plain values, equal to themselves after a trip through JSON."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}

    def of_model(self) -> Json:
        """Returns the settings that an export records: no paths, nor how the job was run."""
        fixed = [field.name for field in dataclasses.fields(self) if field.metadata["fixed"]]
        return {name: value for name, value in self.to_json().items() if name in (*fixed, *ROLES)}

    def record(self, data: dict[str, str | None], schema: Json) -> Json:
        """Returns the contents of settings.json. `data` is a digest for each input flag."""
        return {
            "format_version": FORMAT_VERSION,
            "settings": self.to_json(),
            "data": data,
            "schema": schema,
        }


def as_flag(name: str, value: Any) -> str:
    """Returns a setting as it is typed on the command line."""
    return f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"


def check_unchanged(stored: Json, current: Json, path: str) -> None:
    """Refuses to resume, naming each flag that would change the model or the data."""
    check_version(stored, path)
    old, new = Settings().to_json() | stored["settings"], current["settings"]
    changes = [
        f"--{field.name} was {old[field.name]} and is {new[field.name]}"
        for field in dataclasses.fields(Settings)
        if field.metadata["fixed"] and old[field.name] != new[field.name]
    ]
    if _steps_per_epoch(old) != _steps_per_epoch(new):
        changes.append(
            f"--num_train_steps / --num_epochs was {old['num_train_steps']} / {old['num_epochs']} "
            f"and is {new['num_train_steps']} / {new['num_epochs']} (to go on, raise both in step)"
        )
    changes += [
        f"--{name} gives other data than it did"
        for name, digest in current["data"].items()
        if stored["data"].get(name) != digest
    ]
    if changes:
        raise CheckpointError(
            f"Cannot resume the run recorded in {path}: {'; '.join(changes)}. Nothing was "
            "changed. Restore the settings, or use another --model_dir."
        )


def _steps_per_epoch(values: Json) -> float | None:
    steps = values["num_train_steps"]
    return steps and steps / min(values["num_epochs"], steps)


def check_version(stored: Json, path: str) -> None:
    if stored.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {stored.get('format_version')}, and this release reads "
            f"1 to {FORMAT_VERSION}. Upgrade strategy_utils."
        )
