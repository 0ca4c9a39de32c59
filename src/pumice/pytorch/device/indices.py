"""Which GPU `vk:N` is. PyTorch lets a device that is written in Python have one GPU in each process."""

import multiprocessing
import os
from typing import Any

import torch

from pumice.pytorch.compat import hooks
from pumice.vulkan import DeviceInfo, devices
from pumice.vulkan.physical import select, set_default

_is_settled = False


def current() -> int:
    return hooks.index()


def count() -> int:
    """One, unless a launcher started this process: a lone one would try to use all that it is told of."""
    if "LOCAL_RANK" not in os.environ:
        return current() + 1
    if not _is_shared():
        return len(_gpus())
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1
    return max(int(ranks), current() + 1)


def index_of(device: Any) -> int:
    """Takes whatever names a device. One without an index is the current one."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current() if index is None or index < 0 else index


def gpu(index: int) -> DeviceInfo:
    if _is_shared():
        if index == 0 or _may_be_a_rank():
            return select(None)[0]
        raise RuntimeError(f"there is no vk:{index}: PUMICE_DEVICE chooses the GPU that is vk:0")
    if index < len(gpus := _gpus()):
        return gpus[index]
    names = "; ".join(f"vk:{at} is {x.name}" for at, x in enumerate(gpus))
    raise RuntimeError(f"there is no vk:{index}: {names}. Set PUMICE_DEVICE to have all ranks share one GPU")


def choose(index: int) -> None:
    if index == current():
        return
    chosen = gpu(index)
    if _is_settled:
        raise RuntimeError(
            f"there is no vk:{index} in this process, which already uses vk:{current()}. A process has one "
            "GPU: call torch.vk.set_device before anything uses it"
        )
    set_default(chosen)  # for compiled programs
    hooks.move_to(index)


def admit(device: Any) -> None:
    """For a new tensor. vk:0 means this process's GPU, because PyTorch turns a plain "vk" into it."""
    if device is not None and device.index:
        choose(device.index)


def settle() -> DeviceInfo:
    """This process's GPU, which can no longer be changed."""
    global _is_settled
    chosen, _is_settled = gpu(current()), True
    return chosen


def _gpus() -> list[DeviceInfo]:
    """Most machines with Mesa also list its software device, which no rank should get by accident."""
    return [x for x in devices() if x.kind != "software"] or devices()


def _is_shared() -> bool:
    return bool(os.environ.get("PUMICE_DEVICE"))


def _may_be_a_rank() -> bool:
    return "LOCAL_RANK" in os.environ or "RANK" in os.environ or multiprocessing.parent_process() is not None
