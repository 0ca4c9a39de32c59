"""What is worth keeping on disk between runs: kernels, the driver's pipelines and tuning results.

Each entry is one file, written under another name and then renamed, so any number of processes may share the
cache. An entry that is damaged, or cannot be written, costs only time.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path

import platformdirs

KINDS = ("kernels", "pipelines", "tuning")
_DIGEST_BYTES = 32


def folder() -> Path | None:
    chosen = os.environ.get("PUMICE_CACHE")
    return None if chosen == "off" else Path(chosen) if chosen else platformdirs.user_cache_path("pumice")


def load(kind: str, key: object) -> bytes | None:
    with suppress(OSError):
        if (path := _path(kind, key)) is not None:
            content = path.read_bytes()
            data = content[_DIGEST_BYTES:]
            return data if hashlib.sha256(data).digest() == content[:_DIGEST_BYTES] else None
    return None


def store(kind: str, key: object, data: bytes) -> None:
    with suppress(OSError):
        if (path := _path(kind, key)) is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                unfinished = Path(scratch) / path.name
                unfinished.write_bytes(hashlib.sha256(data).digest() + data)
                unfinished.replace(path)


def sizes(kind: str) -> list[int]:
    found = []
    for path in _entries(kind):
        with suppress(FileNotFoundError):
            found.append(path.stat().st_size)
    return found


def clear() -> None:
    for path in (path for kind in KINDS for path in _entries(kind)):
        path.unlink(missing_ok=True)


def _entries(kind: str) -> list[Path]:
    """Known by their names, since the folder may be one that holds the user's own files too."""
    root = folder()
    return [] if root is None else list((root / kind).glob("[0-9a-f]" * 2 * _DIGEST_BYTES))


@cache
def source_version() -> str:
    """Changes with any of Pumice's code, for entries that the code decides."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _path(kind: str, key: object) -> Path | None:
    root = folder()
    return None if root is None else root / kind / hashlib.sha256(_text(key).encode()).hexdigest()


def _text(key: object) -> str:
    """The same for equal keys in every process, unlike `hash`, and complete, unlike `repr`."""
    if isinstance(key, tuple | frozenset):
        parts = [_text(item) for item in key]
        return f"({','.join(parts if isinstance(key, tuple) else sorted(parts))})"
    if is_dataclass(key):
        return type(key).__name__ + _text(tuple(getattr(key, field.name) for field in fields(key)))
    return key.hex() if isinstance(key, bytes) else str(getattr(key, "key", None) or repr(key))
