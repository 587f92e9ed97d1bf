"""What users call to train: `fit`, `evaluate` and `predict`, as functions and as methods."""
