"""The `pumice` command."""

import io
import sys
import warnings

import typer

from pumice.cli.caching import show_cache
from pumice.cli.chatting import chat
from pumice.cli.converting import export, verify
from pumice.cli.devices import list_devices
from pumice.cli.doctor import doctor
from pumice.cli.inspecting import inspect
from pumice.cli.running import bench, profile, run
from pumice.errors import PumiceError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in export, inspect, run, bench, profile, verify, chat, doctor:
    app.command()(command)
app.command("devices")(list_devices)
app.command("cache")(show_cache)


@app.callback()
def describe() -> None:
    """Run PyTorch models on any GPU through Vulkan.

    \b
    Example:
      pumice export model.pt2 -o model.pumice
      pumice run model.pumice input.npy -o output.npy
    """


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"pumice: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe takes only the local code page
    try:
        app(prog_name="pumice")
    except OSError as error:
        sys.exit(f"pumice: {error.filename}: {error.strerror}" if error.filename else f"pumice: {error}")
    except (PumiceError, IndexError, ZeroDivisionError, RuntimeError, MemoryError) as error:
        sys.exit(f"pumice: {' '.join(str(error).split()) or type(error).__name__}")
