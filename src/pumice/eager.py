"""Importing this adds the PyTorch device "vk": `tensor.to("vk")`, `model.to("vk")` and `torch.vk`."""

from pumice.pytorch.device import registration

registration.register()
