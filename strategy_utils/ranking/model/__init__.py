"""Defines the network, with its batches, losses and metrics."""
