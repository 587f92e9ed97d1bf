"""Programs that the tests run as processes."""
