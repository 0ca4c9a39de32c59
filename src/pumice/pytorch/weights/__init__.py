"""Detects writes to the weights that `torch.compile` has copied to a device."""
