"""Reads the private names of TensorFlow and Keras, and hides how their releases differ."""
