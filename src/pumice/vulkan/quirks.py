"""What is known of drivers that they do not say. Nothing else in Pumice asks which driver it runs on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from pumice.spirv import Capabilities

_NVIDIA, _SWIFTSHADER, _LAVAPIPE = 4, 10, 13  # VkDriverId


@dataclass(frozen=True)
class Quirk:
    driver: int
    correct: Callable[[Capabilities], Capabilities]
    absent_from: float = math.inf
    """The first major version that is known not to have it."""


QUIRKS = (
    # Once a thread's loops have run this many iterations in all, each ends after one. Seen in 22.3.
    Quirk(_LAVAPIPE, lambda offered: replace(offered, loop_iterations=65_535), absent_from=26),
    # It compares an int32 that was widened to int64 wrongly with a constant: 0 < 2 is false. Seen in 22.3.
    Quirk(_LAVAPIPE, lambda offered: replace(offered, int64=False, atomics64=False), absent_from=26),
    # After a loop's last iteration it runs the body again with every lane off, but still loads from addresses
    # that all lanes share. Seen in 26.
    Quirk(_LAVAPIPE, lambda offered: replace(offered, loads_past_loop_end=True)),
    # Its exp and exp2 of NaN are infinity.
    Quirk(_SWIFTSHADER, lambda offered: replace(offered, exp_keeps_nan=False)),
    # Vulkan lets Fma round its product first, as lavapipe 22 does. This driver does not.
    Quirk(_NVIDIA, lambda offered: replace(offered, fuses_fma=True)),
)


def corrected(offered: Capabilities, driver: int, driver_version: int) -> Capabilities:
    """What a device can be relied on for. The other two are Vulkan's `driverID` and `driverVersion`."""
    for quirk in QUIRKS:
        if quirk.driver == driver and driver_version >> 22 < quirk.absent_from:
            offered = quirk.correct(offered)
    return offered
