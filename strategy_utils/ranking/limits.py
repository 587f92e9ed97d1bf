"""Sets limits far above real data, so that a broken file is refused before it fills memory."""

MAX_LINE_BYTES = 4 << 20
MAX_RECORD_BYTES = 256 << 20
MAX_FEATURES = 20_000  # The highest index, and the most columns of named features.
MAX_LIST_SIZE = 100_000
LAST_POSITION = 1000  # Lower places on a page share its bias.
LABEL_BOUND = 128  # From here on, the gain 2^label overflows float32.
