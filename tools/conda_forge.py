"""conda-forge's packages, installed into a folder."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def program() -> str | None:
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def create(prefix: Path, packages: Sequence[str]) -> bool:
    """False if there is no program to install them with, or it fails."""
    if (conda := program()) is None:
        return False
    shutil.rmtree(prefix, ignore_errors=True)
    options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "-c", "conda-forge"]
    return subprocess.run([conda, "create", *options, *packages], stdout=sys.stderr).returncode == 0
