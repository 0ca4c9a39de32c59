"""`pumice devices`."""

from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pumice.cli import options
from pumice.units import readable_bytes
from pumice.vulkan import devices


def list_devices(
    as_json: options.AsJson = False,
) -> None:
    """List the Vulkan devices that Pumice can use, best first.

    Choose one by its index or by part of its name, with --device or PUMICE_DEVICE.

    \b
    Example:
      pumice devices --json
    """
    found = devices()
    if as_json:
        options.print_json([asdict(device) for device in found])
        return
    table = Table("#", "Name", "Kind", "Memory", "Tensor cores", "Driver", box=None)
    for x in found:
        cells = (
            str(x.index),
            x.name,
            x.kind,
            readable_bytes(x.memory_bytes),
            "yes" if x.tensor_cores else "no",
            x.driver,
        )
        table.add_row(*map(Text, cells))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)
