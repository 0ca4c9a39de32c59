"""Memory for a graph's activations or staging, in pieces if one allocation cannot be so large."""

from pumice.errors import OutOfMemoryError
from pumice.vulkan import Device, Span
from pumice.vulkan.block import ALIGNMENT


def within_page(offset: int, size: int, page: int) -> int:
    """The first offset from `offset` on at which `size` bytes lie in one piece."""
    return offset + -offset % page if offset % page + size > page else offset


def page_of(device: Device) -> int:
    return device.largest_allocation // ALIGNMENT * ALIGNMENT


class Arena:
    def __init__(self, device: Device, size: int, on_host: bool = False) -> None:
        self.size, self._page, self._name = size, page_of(device), device.info.name
        self._pieces = [
            device.allocate(min(self._page, size - at), on_host) for at in range(0, size, self._page)
        ]

    def span(self, offset: int, size: int) -> Span:
        if size > self._page:
            raise OutOfMemoryError(
                f"{size:,} bytes are needed in one piece; {self._name} allows {self._page:,}"
            )
        return self._pieces[offset // self._page].span(offset % self._page, size)
