"""Support for libraries that are built on PyTorch."""
