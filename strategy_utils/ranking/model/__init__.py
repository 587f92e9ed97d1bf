"""The network, with its batches, losses and metrics."""
