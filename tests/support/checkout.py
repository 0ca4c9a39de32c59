"""A copy of the project, in which the docs' commands run as they are typed and may write what they like."""

import os
import shlex
import shutil
import subprocess
import sys

from support.pages import ROOT


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "shared"))
        (folder / ".venv").symlink_to(sys.prefix)

    def run(self, line, *more):
        """What it prints. It must succeed."""
        command = [*shlex.split(line), *map(str, more)]
        if command[0] == "make":
            command.append("--old-file=.venv/.installed")
        # The tests' watchers would slow a benchmark, and a calling make's ARGS would reach this one.
        unwanted = ("PUMICE_VALIDATE", "PUMICE_CHECK_BOUNDS", "MAKEFLAGS", "ARGS")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout
