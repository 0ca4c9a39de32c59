"""Print the path of the Python from which the Makefile's virtual environments are made.

That is conda-forge's build of this version if it can be installed, and otherwise this one. The tests spend
over half of their time in the interpreter, and builds such as pyenv's lack profile-guided optimisation.
"""

import sys
from pathlib import Path

import conda_forge

VERSION = "{}.{}".format(*sys.version_info)
PREFIX = Path(__file__).resolve().parent.parent / ".cache" / f"python{VERSION}"


def main() -> None:
    if not (stamp := PREFIX / ".installed").exists() and conda_forge.create(PREFIX, [f"python={VERSION}"]):
        stamp.touch()
    print(PREFIX / "bin" / "python" if stamp.exists() else sys.executable)


if __name__ == "__main__":
    main()
