"""Implements `train` (pipeline.py), `evaluate` (comparison.py) and `predict` (prediction.py)."""
