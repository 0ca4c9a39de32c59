"""Importing this adds the PyTorch device "vk": `tensor.to("vk")`, `model.to("vk")` and `torch.vk`."""

from pumice.eager import registration

registration.register()
