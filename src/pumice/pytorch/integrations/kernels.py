"""Hugging Face's `kernels` package leaves a model on "vk" as it is. Its hub has no kernels for it."""

from functools import wraps
from typing import Any

from pumice.pytorch.device.accelerator import is_this_device
from pumice.pytorch.integrations.on_import import adapts, rebind


@adapts("kernels")
def _keep_the_layers(module: Any) -> None:
    original = module.kernelize

    @wraps(original)
    def kernelize(model: Any, *args: Any, **named: Any) -> Any:
        device = named.get("device") or next((weight.device for weight in model.parameters()), None)
        return model if is_this_device(device) else original(model, *args, **named)

    rebind(original, kernelize)
