"""sentence-transformers takes "vk" where it would otherwise take the CPU for want of a GPU."""

from typing import Any

from pumice.pytorch.compat import hooks
from pumice.pytorch.device import vk
from pumice.pytorch.integrations.on_import import adapts, rebind


@adapts("sentence_transformers.util")
def _choose_the_device(module: Any) -> None:
    original = module.get_device_name

    def get_device_name() -> Any:
        return hooks.NAME if (name := original()) == "cpu" and vk.is_available() else name

    rebind(original, get_device_name)
