"""How much a trainer may print. Its agent enforces these limits, and the coordinator again."""

MAX_LINE_CHARS = 8192
LINES_PER_SECOND = 1000
BURST_LINES = 10_000
CHARS_PER_COUNTED_LINE = 200


def counted_lines(line: str) -> int:
    """Returns how many lines this one counts as against the limit: a long one is several."""
    return 1 + len(line) // CHARS_PER_COUNTED_LINE
