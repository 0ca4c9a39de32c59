"""Keeps the user's name out of a report that is meant to be published."""

import getpass
import re
from contextlib import suppress
from pathlib import Path

_ANY_DEVICE = re.compile(r"(?:/home|/Users|[A-Z]:[\\/]+Users)[\\/]+[^\\/:;'\"]+", re.IGNORECASE)


def anonymous(text: str) -> str:
    with suppress(RuntimeError):  # an account may have no home, and no name
        if (home := Path.home()).name:
            text = re.sub(rf"{re.escape(str(home))}(?![\w-])", "~", text)
    text = _ANY_DEVICE.sub("~", text)
    with suppress(KeyError, OSError, ImportError):
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
    return text
