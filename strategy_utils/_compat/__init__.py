"""Reading the private names of TensorFlow and Keras, and hiding how their releases differ."""
