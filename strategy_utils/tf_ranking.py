"""Makes TF-Ranking's own pipeline use this package."""

import sys

import strategy_utils


def patch_tensorflow_ranking() -> None:
    """Makes `tfr.keras.pipeline`, which binds its own copy of these helpers, use ours."""
    try:
        import tensorflow_ranking as tfr
    except ImportError as error:
        raise ImportError(
            f"tensorflow-ranking does not import ({error}). It needs TensorFlow 2.15: in a "
            'checkout of strategy_utils, on Python 3.11, run pip install ".[ranking]"'
        ) from error
    pipeline = sys.modules[tfr.keras.pipeline.ModelFitPipeline.__module__]
    vars(pipeline)["strategy_utils"] = strategy_utils
