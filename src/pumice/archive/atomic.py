"""Writing a file so that nobody ever finds half of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """What the block writes takes the place of `path`, once all of it is on the disk."""
    target = Path(path).resolve()  # a link stays a link
    if target.exists() and not target.is_file():  # such as a pipe, which must not be replaced
        with target.open("wb") as file:
            yield file
        return
    unfinished = target.with_name(f".{target.name[:32]}.{os.urandom(6).hex()}.unfinished")
    try:
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, unfinished)
        unfinished.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            unfinished.unlink()
