"""Every use of PyTorch's private API, and the workarounds for its faults."""
