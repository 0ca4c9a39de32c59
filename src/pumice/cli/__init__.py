"""The `pumice` command."""

import sys

import typer

from pumice.cli.devices import list_devices
from pumice.errors import PumiceError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("devices")(list_devices)


@app.callback()
def describe() -> None:
    """Run PyTorch models on any GPU through Vulkan."""


def main() -> None:
    try:
        app(prog_name="pumice")
    except PumiceError as error:
        sys.exit(f"pumice: {error}")
