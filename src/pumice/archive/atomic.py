"""Writing a file so that nobody ever finds half of it."""

import os
import platform
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PAUSES = (0.01, 0.05, 0.1, 0.25, 0.5, 1.0)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """What the block writes takes the place of `path`, once all of it is on the disk."""
    target = Path(path).resolve()  # a link stays a link
    if target.exists() and not target.is_file():  # such as a pipe, which must not be replaced
        with target.open("wb") as file:
            yield file
        return
    unfinished = target.with_name(f".{os.urandom(4).hex()}.tmp")  # short: a Windows path has 260 characters
    try:
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, unfinished)
        _rename(unfinished, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            unfinished.chmod(stat.S_IWRITE)  # Windows deletes no read-only file
        with suppress(OSError):
            unfinished.unlink()


def _rename(source: Path, target: Path) -> None:
    """Renames, with retries: Windows refuses while a virus scanner or a reader has either file open."""
    for pause in _PAUSES if platform.system() == "Windows" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)
