"""Describing the cluster, finding it, and probing its tasks. No TensorFlow here."""
