"""From the data arguments to batches, and the place in them."""
