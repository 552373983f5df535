"""Keeps text from a job or a model from acting on the terminal that shows it."""

import re

# Controls other than tab and newline, direction overrides, and what UTF-8 cannot encode.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Escapes the characters that a terminal would act on."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
