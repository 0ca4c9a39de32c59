"""The `pumice` command."""

import io
import sys
import warnings
from typing import Annotated

import typer

from pumice import __version__
from pumice.cli.caching import show_cache
from pumice.cli.chatting import chat
from pumice.cli.converting import export, verify
from pumice.cli.devices import list_devices
from pumice.cli.doctor import doctor
from pumice.cli.executing import execute
from pumice.cli.inspecting import inspect
from pumice.cli.running import bench, profile, run
from pumice.cli.serving import serve
from pumice.cli.terminal import one_line, printable
from pumice.errors import PumiceError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in export, inspect, run, bench, profile, verify, chat, serve, doctor:
    app.command()(command)
app.command("devices")(list_devices)
app.command("cache")(show_cache)
app.command("exec", context_settings={"allow_interspersed_args": False})(execute)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"pumice {__version__}")
        raise typer.Exit


@app.callback()
def describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run PyTorch models on any GPU through Vulkan.

    \b
    Example:
      pumice export model.pt2 -o model.pumice
      pumice run model.pumice input.npy -o output.npy
    """


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"pumice: warning: {printable(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe takes only the local code page
    try:
        app(prog_name="pumice")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        sys.exit(f"pumice: {printable(cause)}")
    except (PumiceError, IndexError, ZeroDivisionError, RuntimeError, MemoryError, UnicodeError) as error:
        sys.exit(f"pumice: {one_line(error) or type(error).__name__}")
