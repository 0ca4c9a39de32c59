"""What is known of drivers that they do not say. Nothing else in Pumice asks which driver it runs on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

from pumice.spirv import Capabilities


class Driver(IntEnum):
    """Vulkan's `VkDriverId`."""

    AMD_PROPRIETARY = 1
    AMDVLK = 2
    RADV = 3
    NVIDIA = 4
    INTEL_WINDOWS = 5
    INTEL_MESA = 6
    SWIFTSHADER = 10
    LAVAPIPE = 13
    MOLTENVK = 14
    TURNIP = 18
    NVK = 24


class Chip(NamedTuple):
    """What tells drivers and generations apart."""

    driver: int
    major_version: int
    narrowest_subgroup: int = 0
    has_rdna3_arithmetic: bool = False
    """Fast dot products of mixed signs, or 8-bit floats. No earlier chip of AMD's has either."""


class Quirk(NamedTuple):
    drivers: tuple[Driver, ...]
    changes: Mapping[str, Any]
    """To the capabilities."""
    applies: Callable[[Chip], bool] = lambda _: True


def _before_mesa_26(chip: Chip) -> bool:
    return chip.major_version < 26


def _before_xe2(chip: Chip) -> bool:
    return chip.narrowest_subgroup == 8


_INTEL = Driver.INTEL_MESA, Driver.INTEL_WINDOWS
_AMDS_OWN = Driver.AMD_PROPRIETARY, Driver.AMDVLK
QUIRKS = (
    # Once a thread's loops have run this many iterations in all, each ends after one. Seen in 22.3.
    Quirk((Driver.LAVAPIPE,), {"loop_iterations": 65_535}, _before_mesa_26),
    # It compares an int32 that was widened to int64 wrongly with a constant: 0 < 2 is false. Seen in 22.3.
    Quirk((Driver.LAVAPIPE,), {"int64": False, "atomics64": False}, _before_mesa_26),
    # After a loop's last iteration it runs the body again with every lane off, but still loads from addresses
    # that all lanes share. Seen in 26.
    Quirk((Driver.LAVAPIPE,), {"loads_past_loop_end": True}),
    # Its exp and exp2 of NaN are infinity.
    Quirk((Driver.SWIFTSHADER,), {"exp_keeps_nan": False}),
    # Vulkan lets Fma round its product first, as lavapipe 22 does. This driver does not.
    # Its statistics count no spills, so asking for them would only keep pipelines from building in parallel.
    Quirk((Driver.NVIDIA,), {"fuses_fma": True, "reports_spills": False}),
    # On an H100 a copy from the host and an unrelated matmul take as long together as one after the other.
    Quirk((Driver.NVIDIA,), {"copies_wait": True}),
    # Their threads may have 255 registers.
    Quirk((Driver.NVIDIA, Driver.NVK), {"many_registers": True}),
    # GCN has as many, but a wave that takes over half of them is alone in its SIMD.
    Quirk((Driver.RADV, *_AMDS_OWN), {"many_registers": True}, lambda chip: chip.narrowest_subgroup == 32),
    # A subgroup has a register file of one size, however many lanes share it. The fewest get 128 words each.
    Quirk(_INTEL, {"subgroup_size": 16}),
    Quirk(_INTEL, {"subgroup_size": 8}, _before_xe2),
    # It emulates cooperative matrices on chips that have none, in 55,000 instructions a matmul. Seen in 25.0.
    Quirk((Driver.INTEL_MESA,), {"matrix_shapes": ()}, lambda x: _before_mesa_26(x) and _before_xe2(x)),
    # They report cooperative matrices on chips that have none. From llama.cpp.
    Quirk(_AMDS_OWN, {"matrix_shapes": ()}, lambda chip: not chip.has_rdna3_arithmetic),
    # SPIRV-Cross turns each NoContraction into a call that is not optimised.
    # Its import of host memory is faulty: see MoltenVK's pull request 2622.
    Quirk((Driver.MOLTENVK,), {"exact_is_slow": True, "imports_host_memory": False}),
    # Linux's DRM_MSM_HANGCHECK_DEFAULT_PERIOD.
    Quirk((Driver.TURNIP,), {"watchdog_seconds": 0.5}),
)


def corrected(offered: Capabilities, chip: Chip) -> Capabilities:
    """What a device can be relied on for."""
    for quirk in QUIRKS:
        if chip.driver in quirk.drivers and quirk.applies(chip):
            # A subgroup size is only changed, never given to a device that cannot keep to one.
            changes = {
                x: to for x, to in quirk.changes.items() if x != "subgroup_size" or offered.subgroup_size
            }
            offered = replace(offered, **changes)
    return offered
