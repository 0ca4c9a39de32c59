"""The archives that `torch.export.save` writes. They may hold pickles, so reading one can run code."""

import logging
import re
import sys
import zipfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from torch.export import ExportedProgram

from pumice.errors import FormatError
from pumice.pytorch.capture.export import register_caches
from pumice.pytorch.compat.workarounds import tracing


def load_exported(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise FormatError(f"{path} is not a torch.export archive; make one with torch.export.save")
        _register_output_classes(zipfile.ZipFile(file))
        file.seek(0)
        logging.disable(logging.WARNING)  # PyTorch logs a traceback for each reader that it tries
        try:
            with tracing():
                return torch.export.load(file)
        except Exception as error:
            cause = " ".join(str(error.__context__ or error).split())[:300]
            raise FormatError(
                f"{path} is not a torch.export archive that this PyTorch reads: {cause}"
            ) from error
        finally:
            logging.disable(logging.NOTSET)


def _register_output_classes(archive: zipfile.ZipFile) -> None:
    """An archive names the classes of transformers' results, and loads only once they are imported."""
    text = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("model.json"))
    for name in set(re.findall(r"(transformers(?:\.\w+)+)\.\w+", text.decode(errors="replace"))):
        with suppress(ImportError):
            import_module(name)
    if "transformers.cache_utils" in sys.modules:
        register_caches(torch.nn.Module())
