"""The `vulkan` package, imported at first use because the import fails without a loader."""

from collections.abc import Callable
from typing import Any

from pumice.errors import DeviceError, OutOfMemoryError
from pumice.vulkan.loader import import_binding

_OUT_OF_MEMORY = (
    "VK_ERROR_OUT_OF_HOST_MEMORY",
    "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    "VK_ERROR_MEMORY_MAP_FAILED",
    "VK_ERROR_TOO_MANY_OBJECTS",
)


class _Binding:
    """Constants, structure constructors, `ffi`, and the raw functions in `lib`."""

    def __getattr__(self, name: str) -> Any:
        vulkan = import_binding()
        # The package's own constants stop at Vulkan 1.1; its header has them all.
        found = getattr(vulkan if hasattr(vulkan, name) else vulkan.lib, name)
        setattr(self, name, found)
        return found


vk = _Binding()


def check(result: int, action: str) -> None:
    if result < 0:
        name = vk.ffi.typeof("VkResult").elements.get(result, str(result))
        error = OutOfMemoryError if name in _OUT_OF_MEMORY else DeviceError
        raise error(f"Vulkan could not {action}: {name}")


def ref(structure: Any) -> Any:
    """A pointer that is valid while `structure` is."""
    return vk.ffi.addressof(structure)


def create(kind: str, parent: Any, info: Any) -> Any:
    """Call `vkCreate<kind>`, for the many that take a parent and one description."""
    handle = vk.ffi.new(f"Vk{kind}*")
    check(getattr(vk.lib, f"vkCreate{kind}")(parent, ref(info), vk.ffi.NULL, handle), f"create a {kind}")
    return handle[0]


def listed(function: Callable[..., int | None], element: str, *arguments: Any, tag: int | None = None) -> Any:
    """The array that an enumerating function fills, asked for its length first."""
    count = vk.ffi.new("uint32_t*")
    check(function(*arguments, count, vk.ffi.NULL) or 0, f"list {element}")
    items = vk.ffi.new(f"{element}[]", count[0])
    if tag is not None:
        for item in items:
            item.sType = tag
    check(function(*arguments, count, items) or 0, f"list {element}")
    return items


def chain(head: Any, *rest: Any) -> None:
    """Link structures through `pNext`. The caller keeps them alive."""
    for earlier, later in zip([head, *rest], rest, strict=False):
        earlier.pNext = ref(later)


def text(characters: Any) -> str:
    return str(vk.ffi.string(characters).decode(errors="replace"))
