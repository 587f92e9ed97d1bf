"""With BENCHMARKS_TINY=1 every benchmark runs at a tiny size, as a test has it do."""

import os

IS_TINY = bool(os.environ.get("BENCHMARKS_TINY"))


def or_tiny(usual, tiny):
    """Returns the second setting in a tiny run, and otherwise the first."""
    return tiny if IS_TINY else usual
