"""Turns raw columns into the model's inputs, by the same operations in training and export."""
