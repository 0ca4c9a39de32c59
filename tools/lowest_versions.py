"""Print a constraints file for pip that pins each dependency to the lowest version in pyproject.toml."""

import sys
import tomllib
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"


def pins(pyproject: dict[str, Any]) -> list[str]:
    project = pyproject["project"]
    groups = [pyproject["build-system"]["requires"], project["dependencies"]]
    groups += project["optional-dependencies"].values()
    return [pin(Requirement(line)) for group in groups for line in group]


def pin(requirement: Requirement) -> str:
    floors = [part.version for part in requirement.specifier if part.operator in (">=", "==", "~=")]
    if len(floors) != 1:
        sys.exit(f"{requirement} must name one lowest version, so that it can be tested")
    return f"{requirement.name}=={floors[0]}"


if __name__ == "__main__":
    print("\n".join(pins(tomllib.loads(PYPROJECT.read_text(encoding="utf-8")))))
