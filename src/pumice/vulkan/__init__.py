"""Devices, memory, pipelines and commands: all that talks to the driver."""

from pumice.vulkan.commands import Barrier, Command, CommandBuffer, Dispatch, Transfer, Update
from pumice.vulkan.device import Device
from pumice.vulkan.memory import Allocation, Span
from pumice.vulkan.opening import open_device
from pumice.vulkan.physical import DeviceInfo, devices
from pumice.vulkan.pipeline import Pipeline

__all__ = [
    "Allocation",
    "Barrier",
    "Command",
    "CommandBuffer",
    "Device",
    "DeviceInfo",
    "Dispatch",
    "Pipeline",
    "Span",
    "Transfer",
    "Update",
    "devices",
    "open_device",
]
