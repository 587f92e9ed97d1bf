"""Holds all that changes how TensorFlow or Keras behaves. Each file opens with why it must."""
