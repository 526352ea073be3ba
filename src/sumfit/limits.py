"""The limits on input, all in one place. docs/limits.md gives the reason for each."""

MAX_CLASSES = 10_000
MAX_LABEL_CHARS = 256
MAX_TEXT_CHARS = 100_000
MAX_IMAGE_PIXELS = 64_000_000
MAX_COLUMNS = 2**24
MAX_WIDTH = 20_000
MAX_ROWS = 10**13
MAX_PARETO_FEATURES = 10_000
MAX_TASKS = 10_000
