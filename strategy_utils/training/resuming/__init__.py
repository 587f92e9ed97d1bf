"""What a checkpoint holds of a model and its call, and where a `fit` starts."""
