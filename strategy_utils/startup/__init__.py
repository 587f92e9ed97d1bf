"""Creates each kind of strategy, and joins its cluster."""
