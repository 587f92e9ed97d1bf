"""Describes the cluster, finds it, and probes its tasks, without importing TensorFlow."""
