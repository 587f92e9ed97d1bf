"""Making each kind of strategy, and joining its cluster."""
