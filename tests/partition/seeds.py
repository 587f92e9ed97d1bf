"""Choosing how many generated programs each run of the suite has."""

import pytest


def fuzzer_seeds(quick, in_ci, exhaustive):
    """Returns the seeds as parameters, of which each kind of run has the first so many."""
    return [
        *range(quick),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, in_ci)),
        *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(in_ci, exhaustive)),
    ]
