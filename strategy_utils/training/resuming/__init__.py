"""Describes a model and its call for a checkpoint, and decides where a `fit` starts."""
