"""Comparing a case's results with those of stock Keras on one device."""

import math

import numpy as np


def assert_same(ours, stock, tolerance, where="result"):
    if isinstance(stock, dict):
        assert set(ours) == set(stock), where
        for key in stock:
            assert_same(ours[key], stock[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(stock, list):
        assert len(ours) == len(stock), where
        for index, pair in enumerate(zip(ours, stock, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{index}]")
    else:
        assert np.all(np.isfinite(stock)), where
        np.testing.assert_allclose(ours, stock, rtol=tolerance, atol=tolerance, err_msg=where)


def assert_agrees(cases, setting, case):
    """For a case that is marked `same_as_stock`, which says what to expect."""
    (stock,), tasks = cases("stock", case), cases(setting, case)
    assert stock["result"] is not None and len(stock["result"])
    for task in tasks:
        assert_same(task["result"], stock["result"], task["expected"]["tolerance"])
        assert task["warnings"] == []
        if task["replicas"] > 1:
            assert_shared(task)


def assert_shared(task):
    """A step that is not divided would agree too."""
    expected, replicas, lines = task["expected"], task["replicas"], task["lines"]
    assert lines
    for line in lines:
        assert line.startswith(f"Each step is split over {replicas} replicas"), line
    assert any("per_example declares" in line for line in lines) == expected["declared"], lines
    if not expected["gathers"]:
        assert not any("They gather" in line for line in lines), lines
    most = math.ceil(expected["rows"] * (expected["share"] or 1 / replicas))
    assert 0 < max(task["rows"]) <= most, task["rows"]
