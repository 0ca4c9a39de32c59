"""Text from files and models, made safe to print."""

import warnings

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}

PYTHONS_WARNING_FORMAT = warnings.formatwarning
"""The commands set a shorter one."""


def printable(text: str) -> str:
    """Control characters are spelled out, so that a terminal shows them instead of obeying them."""
    return text.translate(_ESCAPES)


def one_line(message: object) -> str:
    return printable(" ".join(str(message).split()))
