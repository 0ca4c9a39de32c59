"""The saved file, as docs/format.md describes it."""

from pumice.archive.atomic import replacing
from pumice.archive.file import MAIN, VERSION, Contents, LanguageModel, read, write
from pumice.archive.graphs import Entry

__all__ = ["MAIN", "VERSION", "Contents", "Entry", "LanguageModel", "read", "replacing", "write"]
