"""Runs the `pumice` command in this process."""

import io
import json
import sys
from contextlib import redirect_stdout

import pytest

from pumice import cli


def command(*args, is_terminal=False):
    """What it prints, and its exit status or complaint."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        printed.isatty = lambda: is_terminal
        patch.setattr(sys, "argv", ["pumice", *map(str, args)])
        patch.setattr(cli.warnings, "formatwarning", cli.warnings.formatwarning)
        with pytest.raises(SystemExit) as stop:
            cli.main()
    return printed.getvalue(), stop.value.code


def succeeds(*args):
    printed, status = command(*args)
    assert not status
    return json.loads(printed) if "--json" in args else printed


def fails(cause, *args):
    complaint = command(*args)[1]
    assert complaint.startswith("pumice: ") and cause in complaint and "\n" not in complaint, complaint
