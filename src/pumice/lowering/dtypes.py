"""Which types a device can compute with."""

from pumice.ir import DType
from pumice.vulkan import Device


def supported_dtypes(*devices: Device) -> set[DType]:
    """Every type but a missing float64: kernels emulate the others."""
    has_float64 = all(device.capabilities.float64 for device in devices)
    return {dtype for dtype in DType if has_float64 or dtype is not DType.FLOAT64}
