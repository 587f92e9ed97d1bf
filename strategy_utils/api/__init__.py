"""The entry points for training, evaluating and predicting, as functions and as methods."""
