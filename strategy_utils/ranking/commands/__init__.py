"""The code of `train` (pipeline.py), `evaluate` (comparison.py) and `predict` (prediction.py)."""
