"""Compares strategies on a training script. Only the script's process imports TensorFlow."""
