"""`pumice devices`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pumice.program.report import readable_bytes
from pumice.vulkan import devices


def list_devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List the Vulkan devices that Pumice can use, best first.

    Choose one by its index or by part of its name, for example: PUMICE_DEVICE=radeon python app.py
    """
    found = devices()
    if as_json:
        print(json.dumps([asdict(device) for device in found], indent=2))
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
