"""Implements `strategy-utils train`, from input files to metrics and exports."""

import os
import tempfile
import uuid
from collections.abc import Collection, Mapping

import tensorflow as tf

from strategy_utils._compat.types import Strategy
from strategy_utils.errors import CheckpointError, InputError
from strategy_utils.ranking.commands import publishing, refusals, run_record
from strategy_utils.ranking.commands.fitting import fit_ranker
from strategy_utils.ranking.commands.inputs import TrainingInputs
from strategy_utils.ranking.commands.migration import recipe_of
from strategy_utils.ranking.commands.recipe import Recipe
from strategy_utils.ranking.commands.results import Results
from strategy_utils.ranking.commands.warm_start import WarmStart
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.encoder import Encoder, FeatureSet
from strategy_utils.ranking.features.profile import Profile, check_against, training_profile
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.formats.input_files import DataFrame
from strategy_utils.ranking.model import losses
from strategy_utils.ranking.model.compiling import build_model
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.serving.stored_export import BEST, LATEST
from strategy_utils.ranking.settings import Settings
from strategy_utils.runtime import devices
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu

_LONGEST_WITHOUT_BLOCKS = 10_000


def train(
    settings: Settings,
    strategy: Strategy,
    frames: Mapping[str, DataFrame] | None = None,
    given: Collection[str] = (),
) -> Json:
    """Trains and exports a ranker, and returns the contents of metrics.json. Every task calls it.

    `frames` are DataFrames that stand in for the input patterns of the same names. `given` names
    the settings that `init_from` must not replace, even if they have their default values.
    """
    job, static = job_of(strategy), is_tpu(strategy)
    on_chief = job.communicator.on_chief
    losses.get_loss(settings.loss)
    if settings.eval_device:
        devices.local_device(settings.eval_device)
    model_dir = settings.model_dir or on_chief("choosing model_dir", _unused_path)
    recipe = recipe_of(on_chief("reading settings", lambda: run_record.read_record(model_dir)))
    on_chief("checking model_dir", lambda: run_record.check_folders(model_dir))
    settings = recipe.settings(settings, given)
    if settings.serving_dir:
        on_chief("preparing serving_dir", lambda: publishing.prepare(settings))
    start = WarmStart(settings, given) if settings.init_from else None
    settings = start.settings if start else settings

    inputs = TrainingInputs(settings, frames, start.schema if start else None, recipe)
    if start:
        start.check(inputs.lists["train"])
    recipe.check(inputs.lists, settings)
    recorder = run_record.RunRecorder(_record(settings, inputs, start, recipe), model_dir, job)
    if inputs.hold_out():
        refusals.check_validation_data(inputs.lists["valid"], settings)
    raw = inputs.lists
    in_blocks = _needs_blocks(settings, raw.get("valid"), static)
    features = (
        start.features.extend_to(raw["train"]) if start else recipe.features(raw["train"], settings)
    )
    encoder = Encoder(features)
    profile = _profile(raw, features, encoder, is_printed=job.context.is_chief)
    data, scaling = _model_inputs(raw, encoder, settings, start, recipe)
    if "valid" in raw or not settings.serving_dir:
        del raw["train"]  # Frees its temporary files.

    metrics = recipe.metrics(settings.labels(data.get("valid", data["train"]).labels))
    model = build_model(settings, data["train"], strategy, static, in_blocks, metrics)
    if start:
        start.apply(model, features)
    callbacks = [recorder, tf.keras.callbacks.TensorBoard(model_dir, write_graph=False)]
    try:
        watched = settings.model_dir if job.context.is_evaluator else model_dir
        best = fit_ranker(model, data, settings, callbacks, watched)
    except CheckpointError:
        on_chief("checking settings", recorder.check)  # It names the flags.
        raise

    results = Results(settings, features, scaling, profile)
    results.add(LATEST, model)
    if settings.export_best_model and best:
        model.restore(best)
        results.add(BEST, model)
    return results.write(inputs, model_dir, strategy)


def _record(
    settings: Settings, inputs: TrainingInputs, start: WarmStart | None, recipe: Recipe
) -> Json:
    """Returns the contents of settings.json."""
    raw = inputs.lists
    digests = {
        f"{name}_input_pattern": recipe.digest(raw[name]) if name in raw else None
        for name in ("train", "valid")
    }
    digests["init_from"] = start.digest if start else None
    record = settings.record(digests, raw["train"].schema.to_json())
    return record | {"first_format_version": recipe.format_version}


def _profile(
    raw: dict[str, Lists], features: FeatureSet, encoder: Encoder, is_printed: bool
) -> Profile:
    """Profiles the training data, and checks the validation and test data against it."""
    profile = training_profile(raw, features, encoder.unseen)
    if is_printed:
        shares = ", ".join(f"{name} {column['missing']:.1%}" for name, column in profile.items())
        print(f"Missing values: {shares or 'none'}")
    for name, what in (("valid", "the validation data"), ("test", "the test data")):
        if name in raw:
            check_against(profile, raw[name], encoder.unseen, what)
    return profile


def _model_inputs(
    raw: dict[str, Lists],
    encoder: Encoder,
    settings: Settings,
    start: WarmStart | None,
    recipe: Recipe,
) -> tuple[dict[str, Lists], Scaling]:
    """Encodes and scales the data once, rather than in every step."""
    encoded = {name: encoder.encode(lists) for name, lists in raw.items() if name != "test"}
    scaling = recipe.scaling(encoded["train"], settings)
    if start:
        scaling = start.scaling(encoded["train"], scaling.gaps)
    return {name: lists.map_features(scaling) for name, lists in encoded.items()}, scaling


def _needs_blocks(settings: Settings, lists: Lists | None, static: bool) -> bool:
    """Returns whether the loss has too many pairs in validation, where lists are whole."""
    if lists is None or settings.loss not in losses.QUADRATIC:
        return False
    longest = int(lists.sizes.max())
    if not static and settings.loss in losses.LOSSES:
        return settings.valid_batch_size * longest**2 > losses.PAIRS_AT_ONCE
    if longest > _LONGEST_WITHOUT_BLOCKS:
        raise InputError(
            f"The validation query {lists.query_ids[lists.sizes.argmax()]!r} has {longest:,} "
            f"documents. --loss={settings.loss} compares every pair, and here takes at most "
            f"{_LONGEST_WITHOUT_BLOCKS:,}. Shorten the list, or use softmax_loss."
        )
    return False


def _unused_path() -> str:
    return os.path.join(tempfile.gettempdir(), f"ranker-{uuid.uuid4().hex[:12]}")
