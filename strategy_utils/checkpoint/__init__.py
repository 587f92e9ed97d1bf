"""The contents of a checkpoint, its files, and the rules for which call of `fit` may resume it."""
