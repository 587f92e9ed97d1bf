"""Runs `fit`, `evaluate` and `predict` under every strategy."""
