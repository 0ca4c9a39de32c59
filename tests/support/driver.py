"""Stands between Pumice and the driver: counts what is made and destroyed, and makes calls go wrong."""

import re
from collections import Counter

from pumice.vulkan.binding import vk

_MAKES = re.compile(r"vk(?:Create|Allocate)(?:Compute)?(?!CommandBuffers)(\w+?)s?$")
_ENDS = re.compile(r"vk(?:Destroy|Free)(\w+)$")


class Driver:
    """`hooks[name]` is called in place of the function, with it and its arguments. "*" stands for all."""

    def __init__(self):
        self.real, self.hooks, self.calls, self._live = vk.lib, {}, Counter(), {}

    @property
    def live(self):
        return Counter(kind for kind, _ in list(self._live))

    def __getattr__(self, name):
        found = getattr(self.real, name)
        if not callable(found):
            return found
        makes, ends = _MAKES.match(name), _ENDS.match(name)

        def counted(*arguments):
            self.calls[name] += 1
            if ends:
                self._live.pop((ends[1], number(arguments[-2])), None)
            result = found(*arguments)
            if makes and result == 0:
                self._live[makes[1], number(arguments[-1][0])] = True
            return result

        counted.__name__ = name

        def call(*arguments):
            hook = self.hooks.get(name) or self.hooks.get("*")
            return hook(counted, *arguments) if hook else counted(*arguments)

        setattr(self, name, call)
        return call


def number(handle):
    return int(vk.ffi.cast("uintptr_t", handle))
