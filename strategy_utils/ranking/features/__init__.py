"""From raw columns to the model's inputs, by the same operations in training and in an export."""
