"""The errors that Pumice raises."""


class PumiceError(Exception):
    """The base of every error that Pumice raises, `IndexError` aside."""


class UnsupportedError(PumiceError):
    """The model uses something that Pumice cannot run on this device."""


class InputError(PumiceError):
    """An argument has the wrong shape, type, structure or value."""


class FormatError(PumiceError):
    """A file is damaged, is not one that Pumice saved, or is from a newer Pumice."""


class DeviceError(PumiceError):
    """There is no usable Vulkan device, or the device failed."""


class OutOfMemoryError(DeviceError):
    """The device cannot hold what was asked for."""
